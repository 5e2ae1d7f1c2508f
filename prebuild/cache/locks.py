"""Locks that save work. Nothing may rely on one: Lustre can lack `flock`, and on NFS it can do nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PATIENCE = 3  # seconds before a waiter says what it waits for


@contextmanager
def best_effort_lock(
    path: Path, *, wait: float, mode: int = 0o600, on_wait: Callable[[], None] = lambda: None
) -> Iterator[bool]:
    """Hold the lock, or go on without it if it can't be had. Yields False if the wait ran out."""
    import filelock

    lock = filelock.UnixFileLock(path, mode=mode)
    in_time = True
    with suppress(OSError, NotImplementedError):
        try:
            try:
                lock.acquire(min(wait, _PATIENCE), poll_interval=0.01)
            except filelock.Timeout:
                on_wait()
                lock.acquire(max(wait - _PATIENCE, 0))
        except filelock.Timeout:
            in_time = False
    try:
        yield in_time
    finally:
        lock.release()
