"""The cache's list of one provider's ops, for a job that may compile instead, and so must not wait long for it."""

from __future__ import annotations

import time
from contextlib import closing, suppress
from functools import partial

from ..cache.locks import best_effort_lock
from ..cache.storage.watch import Silence, Watch
from ..errors import DsprebuildError, UnreachableError
from ..load.local import is_recent
from ..load.store import readable_stores
from ..messages import say
from ..model.document import fingerprint
from .resolver import Resolver
from .stores import writable_store

_LIST_SECONDS = 60  # how long a process goes by the list
_ANSWER_SECONDS = 3
_PAUSE_SECONDS = 300  # how long a node leaves a cache alone that has not answered


class Listing:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._ops: list[str] = []
        self._until = 0.0
        self.is_silent = False  # The cache has not answered, and this process does not ask for the list again.

    def has(self, op: str) -> bool:
        if not self.is_silent and time.monotonic() >= self._until:
            try:
                self._ops = self._ask(self._resolver.environment.key_of(op))
            except UnreachableError:
                self.is_silent, self._ops = True, []
                raise
            finally:
                self._until = time.monotonic() + _LIST_SECONDS
        return op in self._ops

    def shared(self, key: str, since: float) -> list[str]:
        """Return a stack's ops. One of the node's processes asks for all that have been running since then."""
        store, cache = self._resolver.writable_store(), str(self._resolver.cache)
        topic = f"asked-{fingerprint(cache, 8)}"
        waiting = f"Waiting for another process to ask {cache} for its ops, for at most {_LIST_SECONDS} s."
        with best_effort_lock(store.make_folder(key) / ".lock", wait=_LIST_SECONDS, on_wait=lambda: say(waiting)):
            when, *ops = store.note(topic, key) or [""]
            if not (when.isdecimal() and since * 1e9 < int(when) <= time.time_ns()):
                when, ops = str(time.time_ns()), self._ask(key)
                store.keep_note(topic, [when, *ops], key)
        self._resolver.note_listed(key, ops)
        return ops

    def _ask(self, key: str) -> list[str]:
        cache, settings = self._resolver.cache, self._resolver.settings
        topic = f"silent-{fingerprint(str(cache), 8)}"
        if is_recent(readable_stores(settings), _PAUSE_SECONDS, topic):
            raise UnreachableError(f"The cache at {cache} gave this node no answer in the last {_PAUSE_SECONDS} s.")
        ask = partial(cache.ops, key)
        timeouts = 2 if cache.storage.is_remote else 1  # Each request sets the watch to this many.
        try:
            with closing(Watch(_ANSWER_SECONDS / timeouts)) as watch:
                return watch.run(ask, f"the cache at {cache}", timeouts)
        except (Silence, UnreachableError) as error:
            with suppress(DsprebuildError):
                writable_store(settings).keep_note(topic, [str(int(time.time()))])
            if isinstance(error, Silence):
                raise UnreachableError(f"The cache at {cache} is unreachable: {error}.") from None
            raise
