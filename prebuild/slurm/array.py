"""Calling a function on the cluster, once for each of some items, as one job array."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import submitit

from ..errors import DsprebuildError
from ..model.words import count
from .commands import SlurmError, ask

# `deadline` is the limit on waiting in the queue.
_DEFAULTS = {"time": "240", "deadline": "now+24hours", "export": "ALL"}
_SETTLING_SECONDS = 15  # for a network filesystem to show the result of a job that has ended
_SILENT_SECONDS = 300  # a controller may be restarting
_SLOWEST_POLL_SECONDS = 15


class Ended(NamedTuple):
    item: int
    value: Any  # what the function returned
    error: str  # or why it did not
    log: Path


def run_array(
    function: Callable[[Any], object],
    items: Sequence[object],
    folder: Path,
    options: Mapping[str, str],
    variables: Mapping[str, str],
    say: Callable[[str], None],
) -> Iterator[Ended]:
    """Yields the items as they end. `options` are sbatch's. An interrupt cancels what is left."""
    ask("sbatch", "--version")
    folder.mkdir(0o700, parents=True, exist_ok=True)  # results are pickles, which run code when they are read
    # Python imports from the folder that it starts in, and the user's may hold an `inspect.py` of their own.
    options = {**_DEFAULTS, "chdir": str(folder), **options}
    executor = submitit.SlurmExecutor(folder, max_num_timeout=0)
    executor.update_parameters(
        job_name="dsprebuild",
        stderr_to_stdout=True,
        use_srun=False,
        wckey=None,
        additional_parameters={name: value or True for name, value in options.items()},
    )
    try:
        with _exporting(variables):
            jobs = executor.map_array(partial(_attempt, function, Path.cwd()), items)
    except submitit.core.utils.FailedJobError as error:
        raise SlurmError(f"Slurm refused the job: {error} Set what it asks for with --sbatch NAME=VALUE.") from None
    array = jobs[0].job_id.partition("_")[0]
    try:
        say(f"Submitted {count(len(jobs), 'part')} as job {array}; waiting for Slurm to run them. Logs: {folder}")
        yield from _as_they_end(array, dict(enumerate(jobs)))
    except BaseException:
        with suppress(SlurmError):
            ask("scancel", array)
        raise


def _attempt(function: Callable[[Any], object], submitted_from: Path, item: object) -> tuple[object, str]:
    """Runs on the node."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # submitit would ignore `scancel`
    with suppress(OSError):  # variables may hold relative paths
        os.chdir(submitted_from)
    try:
        return function(item), ""
    except (DsprebuildError, OSError) as error:
        return None, str(error)


@contextmanager
def _exporting(variables: Mapping[str, str]) -> Iterator[None]:
    """A job gets secrets through sbatch's environment, and so none is written to a file."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _as_they_end(array: str, jobs: dict[int, "submitit.Job[Any]"]) -> Iterator[Ended]:
    """submitit asks `sacct`, and so would wait for ever for a killed job on a cluster without accounting."""
    started = time.monotonic()
    last_queued = dict.fromkeys(jobs, started)
    while jobs:
        time.sleep(min(0.5 + (time.monotonic() - started) / 20, _SLOWEST_POLL_SECONDS))
        queued = _queued(array)
        for item, job in list(jobs.items()):
            if job.job_id in queued:
                last_queued[item] = time.monotonic()
            if job.paths.result_pickle.exists() or time.monotonic() - last_queued[item] > _SETTLING_SECONDS:
                yield Ended(item, *_result(jobs.pop(item)), job.paths.stdout)


def _queued(array: str) -> list[str]:
    deadline = time.monotonic() + _SILENT_SECONDS
    while True:
        try:
            return ask("squeue", "--noheader", "--array", "--format=%i", f"--jobs={array}").split()
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return []
            if time.monotonic() > deadline:
                raise
        time.sleep(_SLOWEST_POLL_SECONDS)


def _result(job: "submitit.Job[Any]") -> tuple[object, str]:
    if not job.paths.stdout.exists():
        return None, (
            f"job {job.job_id} left no log. Either it never started, or its node does not share {job.paths.folder}: "
            "set DSPREBUILD_BUILD_DIR to a folder that all nodes share."
        )
    if job.paths.result_pickle.exists() and not job.exception():
        value, error = job.result()
        return value, error
    last = job.paths.stdout.read_text(errors="replace").strip().rpartition("\n")[2]
    return None, f"job {job.job_id} ended without a result. Its last line: {last[:300]}"
