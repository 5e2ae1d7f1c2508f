"""This module calls a function on the cluster, as one job array with an array task for each item."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import submitit

from ..errors import DsprebuildError
from ..messages import say
from ..text import count
from .commands import SlurmError, ask
from .variables import variables_for_slurm
from .waiting import wait_for_tasks

_SUBMIT_SECONDS = 300
_TIMED_OUT = 124  # the exit status of `timeout`
_HOURS = 24
_HOURS_WITH_OWN_DEADLINE = 30 * 24
_DEFAULTS = {"time": "240", "deadline": f"now+{_HOURS}hours", "export": "ALL"}
# Without a minimum, a partition whose limit is under `time` accepts the job and never starts it.
_LEAST_TIME = {"time-min": "30"}
_SET_BY_SUBMITIT = ("array", "error", "job-name", "open-mode", "output", "signal")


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
) -> Iterator[Ended]:
    """Yield each item as its array task ends. `options` are sbatch's. An interrupt cancels what is left."""
    ask("sbatch", "--version")
    folder.mkdir(0o700, parents=True, exist_ok=True)  # Results are pickles, which run code when they are read.
    hours = _HOURS_WITH_OWN_DEADLINE if "deadline" in options else _HOURS
    # Python imports from the folder that it starts in, and the user's may hold an `inspect.py` of their own.
    options = {**_DEFAULTS, **({} if "time" in options else _LEAST_TIME), "chdir": str(folder), **options}
    executor = submitit.SlurmExecutor(folder, max_num_timeout=0)
    executor.update_parameters(
        job_name="dsprebuild",
        stderr_to_stdout=True,
        use_srun=False,
        wckey=None,
        additional_parameters={name: value or True for name, value in options.items()},
    )
    variables = {**variables_for_slurm(os.environ, [*options, *_SET_BY_SUBMITIT]), **variables}
    try:
        # submitit gives sbatch this process's variables. A job gets its secrets that way, so none is written to a file.
        with patch.dict(os.environ, variables, clear=True), patch.object(
            submitit.SlurmExecutor, "_make_submission_command", _sbatch_with_time_limit
        ):
            jobs = executor.map_array(partial(_attempt, function, Path.cwd()), items)
    except submitit.core.utils.FailedJobError as error:
        if getattr(error.__cause__, "returncode", None) == _TIMED_OUT:
            fix = "See with `squeue --name dsprebuild` whether Slurm took the job, before you try again."
            raise SlurmError(f"sbatch gave no answer within {_SUBMIT_SECONDS} s.", fix=fix) from None
        fix = "Set what it asks for with --sbatch NAME=VALUE."
        raise SlurmError(f"Slurm refused the job: {error}", fix=fix) from None
    array = jobs[0].job_id.partition("_")[0]
    try:
        tasks = count(len(jobs), "array task")
        say(f"Submitted {tasks} as job {array}; waiting at most {hours} hours for Slurm to run them. Logs: {folder}")
        items_by_id = {job.job_id: item for item, job in enumerate(jobs)}
        for job_id, state in wait_for_tasks(array, {job.job_id: job.paths.result_pickle for job in jobs}, hours):
            item = items_by_id[job_id]
            yield Ended(item, *_result(jobs[item], state), jobs[item].paths.stdout)
    except BaseException:
        with suppress(SlurmError):
            ask("scancel", array)
        raise


def _sbatch_with_time_limit(_executor: object, script: Path) -> list[str]:
    """submitit would wait for `sbatch` forever. It makes its own executor for an array, so a subclass won't do."""
    return ["timeout", "--foreground", str(_SUBMIT_SECONDS), "sbatch", str(script)]


def _attempt(function: Callable[[Any], object], submitted_from: Path, item: object) -> tuple[object, str]:
    """Return the function's result and its error. This runs on the compute node."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # submitit would ignore `scancel`.
    with suppress(OSError):  # Variables may hold relative paths.
        os.chdir(submitted_from)
    try:
        return function(item), ""
    except (DsprebuildError, OSError) as error:
        return None, str(error)


def _result(job: submitit.Job[tuple[object, str]], state: str) -> tuple[object, str]:
    name = f"job {job.job_id} ({state})" if state else f"job {job.job_id}"
    if not job.paths.stdout.exists():
        return None, (
            f"{name} left no log. Either it never started, or its node does not share {job.paths.folder}: "
            "set DSPREBUILD_BUILD_DIR to a folder that all nodes share."
        )
    if job.paths.result_pickle.exists() and not job.exception():
        return job.result()
    last = job.paths.stdout.read_text(errors="replace").strip().rpartition("\n")[2]
    return None, f"{name} ended without a result. Its last line: {last[:300]}"
