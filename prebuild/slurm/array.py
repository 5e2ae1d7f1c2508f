"""This module calls a function on the cluster, as one job array with an array task for each item."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import submitit

from ..backports import cache
from ..errors import DsprebuildError
from ..messages import say
from ..text import count
from .commands import SlurmError, ask, variables_for_slurm

_SUBMIT_SECONDS = 300
_TIMED_OUT = 124  # the exit status of `timeout`
_HOURS = 24
_HOURS_WITH_OWN_DEADLINE = 30 * 24
_DEFAULTS = {"time": "240", "deadline": f"now+{_HOURS}hours", "export": "ALL"}
# Without a minimum, a partition whose limit is under `time` accepts the job and never starts it.
_LEAST_TIME = {"time-min": "30"}
_SET_BY_SUBMITIT = ("array", "error", "job-name", "open-mode", "output", "signal")
_QUIET_SECONDS = 10  # A shorter wait needs no explanation.
_RESULT_SECONDS = 90  # NFS can go on denying for 60 s that a new file exists.
_REQUEUE_SECONDS = 15  # Slurm may put an array task that it ended back into the queue.
_SILENT_SECONDS = 300  # A controller may be restarting.
_SLOWEST_POLL_SECONDS = 15

_FAILED = ("BOOT_FAIL", "CANCELLED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")
_TOO_LONG = ("PartitionTimeLimit", "QOSMaxWallDurationPerJobLimit", "AssocMaxWallDurationPerJobLimit")
# Slurm lowers a job's time towards `time-min` only in a backfill pass, so these reasons may pass by themselves.
_ASK_FOR_LESS = " If that lasts for minutes, interrupt this and ask for less with --sbatch time=MINUTES."
_FORGOTTEN = ""  # Slurm lists a job for only a few minutes after its end.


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


def wait_for_tasks(array: str, results: Mapping[str, Path], hours: int) -> Iterator[tuple[str, str]]:
    """Yield each array task's ID and last state, once its file in `results` exists or can no longer be expected.

    submitit's own wait asks `sacct`, and so would never end for a killed job on a cluster without accounting.
    """
    say_once, started = cache(say), time.monotonic()
    last_active = dict.fromkeys(results, started)
    while last_active:
        if (waited := time.monotonic() - started) > hours * 3600:
            raise SlurmError(
                f"Job {array} has not ended within {hours} hours.",
                fix="Run the same command again to build what is left, perhaps with another --sbatch partition=NAME.",
            )
        time.sleep(min(0.5 + waited / 20, _SLOWEST_POLL_SECONDS))
        statuses, now = _statuses(array, say_once), time.monotonic()
        for folder in {results[job].parent for job in last_active}:
            _refresh(folder)
        for job in list(last_active):
            state, reason = statuses.get(job, (_FORGOTTEN, "None"))
            if state not in (*_FAILED, "COMPLETED", _FORGOTTEN):
                last_active[job] = now
            since_end = now - last_active[job]
            if results[job].exists() or since_end > (_REQUEUE_SECONDS if state in _FAILED else _RESULT_SECONDS):
                del last_active[job]
                yield job, state
            elif state == "PENDING" and reason != "None" and waited >= _QUIET_SECONDS:
                fix = _ASK_FOR_LESS if reason in _TOO_LONG else ""
                say_once(f"Job {array} is waiting in the queue. Slurm's reason: {reason}.{fix}")
            elif state not in _FAILED and since_end > _QUIET_SECONDS:
                say_once(f"Job {job} has ended. Waiting at most {_RESULT_SECONDS} s for {results[job]} to appear.")


def _refresh(folder: Path) -> None:
    """An NFS client forgets which files a folder lacked when the folder's attributes are set."""
    with suppress(OSError):
        folder.chmod(folder.stat().st_mode)


def _statuses(array: str, say_once: Callable[[str], None]) -> dict[str, tuple[str, str]]:
    """Return the state of each array task, and the reason why it is pending."""
    deadline = time.monotonic() + _SILENT_SECONDS
    while True:
        try:
            listing = ask("squeue", "--noheader", "--array", "--states=all", "--format=%i|%T|%r", f"--jobs={array}")
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return {}
            if time.monotonic() > deadline:
                raise
            say_once(f"Waiting at most {_SILENT_SECONDS} s for Slurm to answer again: {error}")
            time.sleep(_SLOWEST_POLL_SECONDS)
        else:
            rows = (line.split("|", 2) for line in listing.splitlines() if line.count("|") >= 2)
            return {job: (state, reason) for job, state, reason in rows}
