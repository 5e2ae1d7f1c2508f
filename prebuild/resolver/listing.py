"""The cache's list of one provider's ops, for a job that may compile instead, and so must not wait long for it."""

from __future__ import annotations

import time
from contextlib import closing, suppress
from functools import partial

from ..cache.storage.watch import Silence, Watch
from ..errors import DsprebuildError, UnreachableError
from ..load.local import is_recent
from ..load.store import readable_stores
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
                self._ops = self._ask(op)
            except UnreachableError:
                self.is_silent, self._ops = True, []
                raise
            finally:
                self._until = time.monotonic() + _LIST_SECONDS
        return op in self._ops

    def _ask(self, op: str) -> list[str]:
        cache, settings = self._resolver.cache, self._resolver.settings
        topic = f"silent-{fingerprint(str(cache), 8)}"
        if is_recent(readable_stores(settings), _PAUSE_SECONDS, topic):
            raise UnreachableError(f"The cache at {cache} gave this node no answer in the last {_PAUSE_SECONDS} s.")
        ask = partial(cache.ops, self._resolver.environment.key_of(op))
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
