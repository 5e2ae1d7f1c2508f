"""This module waits for the tasks of a job array, and says what it is waiting for.

submitit's own wait asks `sacct`, and so would never end for a killed job on a cluster without accounting.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..backports import cache
from ..messages import say
from .commands import SlurmError, ask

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


def wait_for_tasks(array: str, results: Mapping[str, Path], hours: int) -> Iterator[tuple[str, str]]:
    """Yield each array task's ID and last state, once its file in `results` exists or can no longer be expected."""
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
