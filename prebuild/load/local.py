"""What a node has without asking a cache: installed wheels and stores. Nothing here writes or waits."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from ..errors import CorruptError
from ..model.manifest import installed_folders
from ..model.revocation import is_revoked
from ..node.environment import Environment
from ..resolver.revocations import revoked_ids
from .store import LocalArtifact, Store, artifacts_in, holds_any, names_in

INSTALLED_WHEEL = "installed wheel"


class LocalOps:
    """One environment's ops on this node."""

    def __init__(self, environment: Environment, stores: list[Store], refused: Sequence[Store] = ()) -> None:
        stack = environment.stack
        folder = installed_folders(stack.provider)[0 if stack.format == 1 else -1]
        self._installed: list[Path] = [site / folder for site in environment.path]
        self._format = stack.format
        self._stores = stores
        self._refused = refused
        self._stack = stack.key

    def names(self) -> set[str]:
        folders = [*self._installed, *(store.folder(self._stack) for store in self._stores)]
        return {op for folder in folders for op in names_in(folder) if holds_any(folder / op)}

    def artifacts(self, op: str) -> list[LocalArtifact]:
        """Return the op's builds that are not revoked. While that can't be told, there are none."""
        found = [each for top in self._installed for each in artifacts_in(top / op, INSTALLED_WHEEL, self._format)]
        found += [each for store in self._stores for each in store.artifacts(self._stack, op)]
        try:
            revoked = self.revoked(op) if found else ()
        except CorruptError:
            return []
        return [each for each in found if not is_revoked(each.artifact, revoked)]

    def revoked(self, op: str) -> set[str]:
        """Return the ids and binaries that this node has ever seen revoked, in any cache."""
        return {name for store in (*self._stores, *self._refused) for name in revoked_ids(store, self._stack, op)}

    def last_listed(self) -> list[str]:
        """Return the ops that the cache had at the last fetch."""
        return [op for store in self._stores for op in store.note("listed", self._stack) or ()]

    def were_checked_within(self, seconds: float) -> bool:
        """Tell whether the cache was asked for every op's revocations that recently."""

        def is_recent(op: str) -> bool:
            times = [when for store in self._stores for when in store.note("checked", self._stack, op) or ()]
            return any(when.isdecimal() and 0 <= time.time() - int(when) < seconds for when in times)

        return all(map(is_recent, self.names()))
