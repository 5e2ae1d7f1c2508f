"""This module holds the command `dsprebuild worker`."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import UsageError, needing_extra
from ..messages import say
from . import options
from .json_output import print_json, reporting_failure

if TYPE_CHECKING:
    from ..worker.worker import Result
from .misses import report_json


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
            built=[report_json(each.task.report) for each in results if not each.error],
            failed=[
                {**report_json(task.report), "error": error, "log": log or None}
                for task, error, log in results
                if error
            ],
            passed_over=[{**report_json(report), "reason": why} for report, why in running.queue.passed_over.values()],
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
