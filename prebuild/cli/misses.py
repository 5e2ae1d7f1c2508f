"""`dsprebuild misses`."""

from __future__ import annotations

from textwrap import indent

import click

from ..cache.reader import Cache
from ..messages import say
from ..misses.inbox import open_inbox
from ..misses.progress import Progress, progress_of_all
from ..text import table
from . import options
from .json_output import print_json, progress_json, utc
from .scope import default_python, settings_of


@click.command()
@options.cache
@click.option("--python", type=options.LOCATION, help="Take the cache from this environment's settings.")
@options.as_json
def misses(cache: str | None, python: str | None, as_json: bool) -> None:
    """Show what nodes have missed in the last 14 days, whether it is built by now, and the command that builds it.

    \b
    Examples:
      dsprebuild misses --cache /shared/ops
      dsprebuild misses --cache https://ops.example.org --json
    """
    settings = settings_of(python or default_python(), cache=cache)
    opened = Cache.open(settings)
    inbox = open_inbox(opened.storage)
    found = progress_of_all(opened, inbox.reports(), settings.read_keys())
    if advice := inbox.how_to_open():
        say(advice)
    if as_json:
        print_json(cache=str(opened), misses=[progress_json(each, str(opened)) for each in found])
    elif not found:
        absent = "" if opened.exists() else ", which is empty or does not exist"
        say(f"No node has reported a miss to {opened}{absent}.")
    else:
        click.echo(table([("OP", "ENVIRONMENT", "HARDWARE", "COUNT", "LAST", "STATE"), *map(_row, found)]))
        for each in found:
            if not each.artifacts:
                click.echo("\n" + "\n".join(_details(each, str(opened))))


def _row(progress: Progress) -> tuple[object, ...]:
    report = progress.report
    return report.op, report.software, report.hardware, report.times, utc(report.last), progress.state


def _details(progress: Progress, cache: str) -> list[str]:
    report, failure, command = progress.report, progress.failure, progress.command(cache)
    lines = [
        f"{report.op} ({report.hardware}) for {report.software}:",
        f'  The node {report.host} says: "{report.reason}"',
    ]
    if failure:
        lines.append(f"  Its build by {failure.holder} failed. The next is due at {utc(progress.next_attempt)}.")
        lines.append(indent(failure.error, "    "))
        if failure.log:
            lines.append(f"  The log is {failure.log}.")
    if progress.passed_over:
        lines.append(f"  {progress.passed_over}")
    if not command:
        return [*lines, "  No build can cure this."]
    return [*lines, f"  {progress.advice}:", f"    {command}"]
