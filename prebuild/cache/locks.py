"""Take locks that only save work. Nothing may rely on one: Lustre can lack `flock`, and on NFS it can do nothing."""

from __future__ import annotations

import fcntl
import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PATIENCE = 3  # seconds before a waiter says what it waits for
_open_files: set[io.FileIO] = set()


@contextmanager
def best_effort_lock(
    path: Path, *, wait: float, mode: int = 0o600, on_wait: Callable[[], None] = lambda: None
) -> Iterator[bool]:
    """Hold the lock, or go on without it if it can't be had. Yield False if the wait ran out."""
    with ExitStack() as held:
        in_time = True
        with suppress(OSError):  # Any failure but "another process holds it" means that there is nobody to wait for.
            file = _open(path, mode)
            held.callback(_release, file)
            if not _acquire(file, min(wait, _PATIENCE), pause=0.01):
                on_wait()
                in_time = _acquire(file, wait - _PATIENCE, pause=0.05)
        yield in_time


def _acquire(file: io.FileIO, wait: float, pause: float) -> bool:
    """Lock the file. Return False if another process held it all the time."""
    deadline = time.monotonic() + wait
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)


def _open(path: Path, mode: int) -> io.FileIO:
    """The file is never removed, since that would let two processes lock two files of one name."""
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags)  # Linux can refuse O_CREAT for another user's file in a sticky folder.
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, flags | os.O_CREAT, mode)
        with suppress(OSError):
            os.fchmod(descriptor, mode)  # The umask must not keep other users from locking it.
    file = io.FileIO(descriptor, "r+")
    _open_files.add(file)
    return file


def _release(file: io.FileIO) -> None:
    _open_files.discard(file)
    if not file.closed:
        # Closing alone would leave the lock with a child that was forked outside Python.
        with suppress(OSError), file:
            fcntl.flock(file, fcntl.LOCK_UN)


def _leave_locks_to_the_parent() -> None:
    """A forked child shares its parent's locks, and would keep them held if the parent were killed."""
    while _open_files:
        with suppress(OSError):
            _open_files.pop().close()


os.register_at_fork(after_in_child=_leave_locks_to_the_parent)
