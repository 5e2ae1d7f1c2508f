"""`dsprebuild worker`."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import UsageError, needing_extra
from ..messages import say
from . import options
from .json_output import print_json, reporting_failure, worker_json

if TYPE_CHECKING:
    from ..worker.worker import Result


@click.command()
@click.option("--once", is_flag=True, help="Stop when nothing is left to build. Exits with 1 if a build failed.")
@click.option("--python", "pythons", type=options.LOCATION, multiple=True, help="An environment to build for.")
@click.option(
    "--fleet", "fleets", metavar="FILE", type=options.PATH, multiple=True, help="A dsprebuild.toml's environments."
)
@click.option(
    "--allow", metavar="FILE", type=options.PATH, help="Also make environments, for the versions that this file allows."
)
@options.cache
@click.option("--only-missed", is_flag=True, help="Do not add the training set when a job's first op was missed.")
@options.toolchain
@options.executor
@options.as_json
@reporting_failure
def worker(
    once: bool,
    pythons: tuple[str, ...],
    fleets: tuple[Path, ...],
    allow: Path | None,
    cache: str | None,
    only_missed: bool,
    toolchain: str,
    jobs: int | None,
    executor: str,
    sbatch: tuple[str, ...],
    as_json: bool,
) -> None:
    """Build, check, sign and publish what nodes have missed, the most wanted first.

    It builds for the environments that --python and --fleet name, and both may be repeated. With --allow it also
    installs the torch and DeepSpeed of other jobs, from the index that pip uses here. Without --once it runs until
    it is stopped. Several workers can share a cache.

    \b
    Examples:
      dsprebuild worker --python /opt/train/bin/python --cache /shared/ops
      dsprebuild worker --allow allow.toml --cache /shared/ops
      dsprebuild worker --once --fleet dsprebuild.toml --executor slurm --sbatch partition=cpu
    """
    array = options.sbatch_options_of(executor, sbatch)
    if as_json and not once:
        raise UsageError("--json reports on a finished run.", fix="Add --once, or use `dsprebuild misses --json`.")
    with needing_extra("build", "`dsprebuild worker`"):
        from ..misses.inbox import open_inbox
        from ..worker.environments import Environments
        from ..worker.worker import BuildOptions, Worker

    if executor == "slurm":
        with needing_extra("build,slurm", "--executor slurm"):
            import_module("submitit")  # Without it, every miss would be marked as failed.
    environments = Environments.given(pythons, fleets, allow, cache)
    running = Worker(environments, BuildOptions(toolchain, jobs, array), only_missed=only_missed)
    say(f"Building what nodes miss in {running.cache}, for {', '.join(environments.names)}.")
    if advice := open_inbox(running.cache.storage).how_to_open():
        say(advice)
    if not once:
        with suppress(KeyboardInterrupt):
            for result in running.serve():
                _tell(result)
        return
    results = [_tell(result) for result in running.drain()]
    if as_json:
        print_json(**worker_json(results, running.queue.passed_over.values()))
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
