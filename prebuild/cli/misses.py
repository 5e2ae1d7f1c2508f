"""`dsprebuild misses` shows what nodes have missed, and `dsprebuild worker` builds it."""

from __future__ import annotations

import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

import click

from ..errors import UsageError, needing_extra
from ..messages import say
from ..model.words import table
from . import options
from .json_output import print_json, reporting_failure

if TYPE_CHECKING:
    from ..cache.misses.progress import Progress
    from ..cache.misses.report import MissReport
    from ..worker.worker import Result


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
    from ..cache.misses.inbox import open_inbox
    from ..cache.misses.progress import progress_of_all
    from ..cache.reader import Cache
    from ..settings.keys import read_trusted_keys

    settings = options.settings_of(python or options.default_python(), cache=cache)
    opened = Cache.open(settings)
    found = progress_of_all(opened, open_inbox(opened.storage).reports(), read_trusted_keys(settings.trusted_keys))
    if as_json:
        print_json(cache=str(opened), misses=[_progress_json(each, str(opened)) for each in found])
    elif not found:
        say(
            f"No node has reported a miss to {opened}{'' if opened.exists() else ', which is empty or does not exist'}."
        )
    else:
        click.echo(table([("OP", "ENVIRONMENT", "HARDWARE", "COUNT", "LAST", "STATE"), *map(_row, found)]))
        for each in found:
            if not each.artifacts:
                click.echo("\n" + "\n".join(_details(each, str(opened))))


def _row(progress: Progress) -> tuple[object, ...]:
    report = progress.report
    return report.op, report.software, report.hardware, report.times, _utc(report.last), progress.state


def _details(progress: Progress, cache: str) -> list[str]:
    report, failure, command = progress.report, progress.failure, progress.command(cache)
    lines = [
        f"{report.op} ({report.hardware}) for {report.software}:",
        f'  The node {report.host} says: "{report.reason}"',
    ]
    if failure:
        lines.append(f"  Its build by {failure.holder} failed. The next is due at {_utc(progress.next_attempt)}.")
        lines += [indent(failure.error, "    "), *[f"  The log is {failure.log}."] * bool(failure.log)]
    if not command:
        return [*lines, "  No build can cure this."]
    return [*lines, f"  {progress.advice}:", f"    {command}"]


def _progress_json(progress: Progress, cache: str) -> dict[str, Any]:
    report, failure = progress.report, progress.failure
    return {
        **_report_json(report),
        "count": report.times,
        "last_seen": _utc(report.last),
        "host": report.host,
        "reason": report.reason,
        "state": progress.state,
        "built": bool(progress.artifacts),
        "artifacts": [each.id for each in progress.artifacts],
        "command": progress.command(cache) or None,
        "failure": failure
        and {
            "worker": failure.holder,
            "error": failure.error,
            "log": failure.log or None,
            "next_attempt": _utc(progress.next_attempt),
        },
    }


def _report_json(report: MissReport) -> dict[str, Any]:
    return {
        "op": report.op,
        "accelerator": report.accelerator,
        "environment": report.environment.to_json(),
        "provider": report.environment.provider,
        "version": report.version,
        "hardware": report.hardware,
        "cpu_level": report.cpu,
        "archs": report.gpus,
    }


def _utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


@click.command()
@click.option("--once", is_flag=True, help="Stop when nothing is left to build. Exits with 1 if a build failed.")
@click.option("--python", "pythons", type=options.LOCATION, multiple=True, help="An environment to build for.")
@click.option(
    "--fleet", "fleets", metavar="FILE", type=options.PATH, multiple=True, help="A dsprebuild.toml's environments."
)
@options.cache
@click.option("--only-missed", is_flag=True, help="Do not add the training set when a job's first op was missed.")
@options.toolchain
@click.option("-j", "--jobs", type=click.IntRange(1), help="Compilers at once. Default: by cores and memory.")
@click.option(
    "--executor",
    type=click.Choice(["local", "slurm"], case_sensitive=False),
    default="local",
    help="slurm compiles in job arrays, with an array task for each op.",
)
@click.option("--sbatch", metavar="NAME=VALUE", multiple=True, help="An option for them, such as partition=cpu.")
@options.as_json
@reporting_failure
def worker(
    once: bool,
    pythons: tuple[str, ...],
    fleets: tuple[Path, ...],
    cache: str | None,
    only_missed: bool,
    toolchain: str,
    jobs: int | None,
    executor: str,
    sbatch: tuple[str, ...],
    as_json: bool,
) -> None:
    """Build, check, sign and publish what nodes have missed, the most wanted first.

    It builds only for the environments that --python and --fleet name, and both may be repeated. Without --once
    it runs until it is stopped. Several workers can share a cache.

    \b
    Examples:
      dsprebuild worker --python /opt/train/bin/python --cache /shared/ops
      dsprebuild worker --once --fleet dsprebuild.toml --executor slurm --sbatch partition=cpu
    """
    from ..slurm.commands import parse_options

    if sbatch and executor != "slurm":
        raise UsageError("--sbatch is for builds on the cluster.", fix="Add --executor slurm.")
    if as_json and not once:
        raise UsageError("--json reports on a finished run.", fix="Add --once, or use `dsprebuild misses --json`.")
    with needing_extra("build", "`dsprebuild worker`"):
        from ..worker.environments import Environments
        from ..worker.worker import Tools, Worker

    if executor == "slurm":
        with needing_extra("build,slurm", "--executor slurm"):
            import_module("submitit")  # Without it, every miss would be marked as failed.
    tools = Tools(toolchain, jobs, parse_options(sbatch) if executor == "slurm" else None)
    environments = Environments.given(pythons, fleets, cache)
    running = Worker(environments, tools, only_missed=only_missed)
    say(f"Building what nodes miss in {running.cache}, for {', '.join(environments.names)}.")
    if not once:
        with suppress(KeyboardInterrupt):
            for result in running.serve():
                _tell(result)
        return
    results = [_tell(result) for result in running.drain()]
    if as_json:
        print_json(
            built=[_report_json(each.task.report) for each in results if not each.error],
            failed=[
                {**_report_json(task.report), "error": error, "log": log or None}
                for task, error, log in results
                if error
            ],
            passed_over=[{**_report_json(report), "reason": why} for report, why in running.queue.passed_over.values()],
        )
    elif not results:
        say("There is nothing to build.")
    raise SystemExit(any(each.error and each.task.is_missed for each in results))


def _tell(result: Result) -> Result:
    if result.error:
        log = f"\nThe log is {result.log}." if result.log else ""
        say(f"{'Error' if result.task.is_missed else 'Warning'}: could not build {result.task}.\n{result.error}{log}")
    else:
        say(f"Built {result.task}.")
    return result
