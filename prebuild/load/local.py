"""What a node has without asking a cache: installed wheels and stores. Nothing here writes or waits."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import CorruptError
from ..formats import format_for, format_of_key, provider_in_key
from ..machines import MACHINES
from ..model.providers import ProviderKind
from ..model.revocation import is_revoked
from ..model.selection import Facts, OpRequest, select
from ..node.environment import Environment
from ..settings import Settings
from .store import LocalArtifact, Store, artifacts_in, ops_in, readable_stores, refused_stores

if TYPE_CHECKING:
    from ..model.wheel import Record

INSTALLED_WHEEL = "installed wheel"
Candidate = TypeVar("Candidate", bound="LocalArtifact | Record")
_DECIDING_SETTINGS = {"cache", "upstream", "on_miss"}


class LocalOps:
    """One environment's ops on this node."""

    def __init__(self, environment: Environment, stores: Sequence[Store] = (), refused: Sequence[Store] = ()) -> None:
        self._environment = environment
        self._stores = stores
        self._refused = refused

    @classmethod
    def of(cls, environment: Environment, settings: Settings) -> LocalOps:
        """Take the stores that exist now. Another rank may make one at any time."""
        return cls(environment, readable_stores(settings), refused_stores(settings))

    def names(self, *providers: ProviderKind) -> set[str]:
        """Return the ops of these providers, or else of all."""
        keys = [self._environment.stack(kind.name).key for kind in providers or self._environment.providers]
        folders = [folder for key in keys for folder in self._installed(key)]
        folders += [store.folder(key) for key in keys for store in self._stores]
        return {op for folder in folders for op in ops_in(folder)}

    def artifacts(self, op: str) -> list[LocalArtifact]:
        """Return the op's builds that are not revoked. While that can't be told, there are none."""
        key = self._environment.key_of(op)
        found = [
            each for top in self._installed(key) for each in artifacts_in(top / op, INSTALLED_WHEEL, format_of_key(key))
        ]
        found += [each for store in self._stores for each in store.artifacts(key, op)]
        try:
            revoked = self.revoked(op) if found else ()
        except CorruptError:
            return []
        return [each for each in found if not is_revoked(each.artifact, revoked)]

    def revoked(self, op: str) -> set[str]:
        """Return the ids and binaries that this node has ever seen revoked, in any cache."""
        key = self._environment.key_of(op)
        return {name for store in (*self._stores, *self._refused) for name in store.revoked(key, op)}

    def was_listed(self, op: str) -> bool:
        """Tell whether the cache had the op at the last fetch."""
        return any(op in (store.note("listed", self._environment.key_of(op)) or ()) for store in self._stores)

    def were_checked_within(self, seconds: float) -> bool:
        """Tell whether the cache was asked for every op's revocations that recently."""
        return all(is_recent(self._stores, seconds, "checked", self._environment.key_of(op), op) for op in self.names())

    def _installed(self, key: str) -> list[Path]:
        folder = format_of_key(key).installed_folder(provider_in_key(key))
        return [site / folder for site in self._environment.path]


def best(request: OpRequest, node: Facts, candidates: Sequence[Candidate]) -> Candidate | None:
    """Return the candidate that the node takes. Of two copies the earlier wins, unless it is a store's and damaged."""
    remaining = list(candidates)
    while choice := select(request, node, [each.artifact for each in remaining]).choice:
        found = next(each for each in remaining if each.artifact is choice)
        if not isinstance(found, LocalArtifact) or found.is_intact():
            return found
        if found.source == INSTALLED_WHEEL:
            raise CorruptError(
                f"The files in {found.folder} are not what their manifest says.",
                fix="Install that wheel again with `pip install --force-reinstall`, or uninstall it.",
            )
        remaining.remove(found)
    return None


def is_recent(stores: Iterable[Store], seconds: float, topic: str, *names: str) -> bool:
    """Tell whether a store has noted a time on this topic within the last seconds."""
    times = [when for store in stores for when in store.note(topic, *names) or ()]
    return any(when.isdecimal() and 0 <= time.time() - int(when) < seconds for when in times)


def is_set_up(settings: Settings, python_path: Iterable[str | Path], provider: ProviderKind) -> bool:
    """Tell whether anyone has set the environment up. Until then, no miss stops its jobs."""
    has_own_keys = bool(settings.trusted_keys) and not settings.inherits_keys
    is_chosen = bool(settings.origins.keys() & {*_DECIDING_SETTINGS, provider.miss_setting})
    return is_chosen or has_own_keys or has_op_wheels(python_path, provider)


def has_op_wheels(python_path: Iterable[str | Path], provider: ProviderKind) -> bool:
    """Tell whether any of its ops is installed, for any torch, so that a job still stops on a miss after an upgrade."""
    folders = {format_for(provider.name, machine).installed_folder(provider.name) for machine in MACHINES}
    return any(ops_in(Path(site, folder)) for site in python_path if site for folder in folders)
