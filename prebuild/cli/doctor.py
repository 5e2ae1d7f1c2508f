"""`dsprebuild doctor`."""

from __future__ import annotations

import os
import stat
import textwrap
from typing import TYPE_CHECKING, BinaryIO

import click

from ..doctor.log.diagnosis import diagnose
from ..doctor.log.report import render, to_json
from ..messages import say
from ..text import table
from . import options
from .json_output import fields, print_json
from .scope import default_python

if TYPE_CHECKING:
    from ..doctor.checkup import Checkup


@click.command()
@options.log
@click.argument("more", metavar="[FILE]...", type=click.File("rb"), nargs=-1)
@options.python
@options.cache
@options.store
@options.as_json
def doctor(
    log: tuple[BinaryIO, ...], more: tuple[BinaryIO, ...], python: str | None, as_json: bool, **flags: str | None
) -> None:
    """Diagnose this node, or a failed job's log. It changes nothing.

    FILEs are more logs of the same job. The check of the node exits with 1 if it finds what would fail a job.

    \b
    Examples:
      dsprebuild doctor
      dsprebuild doctor --log slurm-1234.out
      dsprebuild doctor --log job.out job.err
      zcat job.out.gz | dsprebuild doctor --log -
    """
    if not (logs := log + more):
        _check_up(python or default_python(), flags, as_json)
    elif as_json:
        print_json(**to_json(diagnose(*logs, python=python)))
    else:
        click.echo(render(diagnose(*logs, python=python)))


def _check_up(python: str | None, flags: dict[str, str | None], as_json: bool) -> None:
    from ..doctor.checkup import check_up

    checkup = check_up(python, **flags)
    if as_json:
        settings = {name: {"value": value, "origin": origin} for name, value, origin in checkup.settings}
        print_json(
            settings=settings, findings=[fields(finding, "topic level text fix") for finding in checkup.findings]
        )
    else:
        _print_checkup(checkup)
        if stat.S_ISFIFO(os.fstat(0).st_mode):
            say("Standard input was not read. To diagnose a log that is piped in, add `--log -`.")
    raise SystemExit(not checkup.is_healthy)


def _print_checkup(checkup: Checkup) -> None:
    """Print the findings and the settings. A fix that findings share comes once, after the last of them."""
    for number, finding in enumerate(checkup.findings, 1):
        click.echo(f"{finding.level.value:<9}{finding.topic}: {finding.text}")
        if finding.fix and all(later.fix != finding.fix for later in checkup.findings[number:]):
            click.echo(textwrap.indent(finding.fix, " " * 11))
    if chosen := [row for row in checkup.settings if row[2] != "default"]:
        click.echo("\n" + table([("SETTING", "VALUE", "FROM"), *chosen]))
