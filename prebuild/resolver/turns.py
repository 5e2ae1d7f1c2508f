"""Letting one of a node's ranks fetch an op while the others wait."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..cache.locks import best_effort_lock
from ..errors import CorruptError, DiskError, UnreachableError
from ..messages import say
from .stores import WritableStore

_WAIT_SECONDS = 600
_SHARED_FAULTS = {kind.__name__: kind for kind in (UnreachableError, CorruptError)}


@contextmanager
def turn_to_fetch(store: WritableStore, stack: str, op: str, cache: str) -> Iterator[None]:
    """A fault that strikes one process is raised at once in those that were waiting, which would only repeat it."""
    arrived = time.time_ns()
    waiting = f"Waiting for another process to fetch {op} into {store.root}, for at most {_WAIT_SECONDS} s."
    lock = store.make_folder(stack, op) / ".lock"
    with best_effort_lock(lock, wait=_WAIT_SECONDS, on_wait=lambda: say(waiting)):
        noted = store.note("fault", stack, op) or []
        when, location, kind, message = noted if len(noted) == 4 else [""] * 4
        is_new = when.isdecimal() and arrived < int(when) <= time.time_ns()
        if is_new and location == cache and kind in _SHARED_FAULTS:
            raise _SHARED_FAULTS[kind](message)
        try:
            yield
        except (UnreachableError, CorruptError) as error:
            with suppress(DiskError):
                words = [str(time.time_ns()), cache, type(error).__name__, str(error)]
                store.keep_note("fault", words, stack, op)
            raise
