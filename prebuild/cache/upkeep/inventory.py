"""All that a cache holds: by its manifests where they can be listed, and by its indexes over HTTP."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from ...errors import CorruptError, ForbiddenError, MissError, UsageError
from ...model import ops
from ...model.wheel import Record, Wheel
from .. import layout
from ..index import OpIndex
from ..indexer import read_hook_wheel, read_record
from ..reader import Cache
from ..storage.base import Storage

_REQUESTS_AT_ONCE = 8
Item = TypeVar("Item")
Result = TypeVar("Result")


class Inventory(NamedTuple):
    records: list[Record]  # less the revoked
    revoked: list[Record]
    hooks: list[Wheel]
    unreadable: list[str]  # an error for each manifest or index that is left out

    def indexes(self) -> dict[tuple[str, str], OpIndex]:
        """By environment and op."""
        indexes: dict[tuple[str, str], OpIndex] = defaultdict(OpIndex)
        for record in self.records:
            index = indexes[place_of(record)]
            indexes[place_of(record)] = index._replace(records=(*index.records, record))
        for record in self.revoked:
            index = indexes[place_of(record)]
            indexes[place_of(record)] = index._replace(revoked=index.revoked | {record.artifact.id})
        return indexes

    def narrowed(self, environment: str | None, names: str | None, *, with_firsts: bool = False) -> "Inventory":
        """Just one environment, and the ops that `--ops` names, perhaps with those that they load first."""
        places = {place for place in self.indexes() if environment in (None, place[0])}
        if names is not None and places:
            wanted = ops.parse_ops(names, {op for _, op in places}, "The cache")
            places = {place for place in places if place[1] in wanted or ops.ALL in wanted}
        while with_firsts and (firsts := self._loaded_first_by(places) - places):
            places |= firsts
        return self._replace(
            records=[record for record in self.records if place_of(record) in places],
            revoked=[record for record in self.revoked if place_of(record) in places],
        )

    def find(self, prefix: str) -> Record:
        """The one artifact, revoked or not, whose id starts like this."""
        if not re.fullmatch(r"[0-9a-f]{4,20}", prefix := prefix.lower()):
            raise UsageError(f"{prefix[:40]!r} is not an id. Give 4 to 20 digits of one that `dsprebuild list` shows.")
        found = [record for record in self.records + self.revoked if record.artifact.id.startswith(prefix)]
        if not found and self.unreadable:
            raise CorruptError(f"No readable artifact's id starts with {prefix}. {self.unreadable[0]}")
        if not found:
            raise MissError(f"No artifact's id starts with {prefix}. `dsprebuild list` shows the ids.")
        if len(found) > 1:
            names = ", ".join(str(record.artifact) for record in found[:5])
            raise UsageError(f"Several ids start with {prefix}: {names}. Give more digits.")
        return found[0]

    def _loaded_first_by(self, places: set[tuple[str, str]]) -> set[tuple[str, str]]:
        users = [record.artifact for record in self.records if place_of(record) in places]
        return {(user.environment.key, op) for user in users for op in user.manifest.loads_first}


def place_of(record: Record) -> tuple[str, str]:
    return record.artifact.environment.key, record.artifact.op


def require_cache(cache: Cache) -> None:
    if not cache.exists():
        raise MissError(f"There is no cache at {cache}. Check the location; `dsprebuild build` makes one.")


def take_inventory(cache: Cache, environment: str | None = None) -> Inventory:
    """Of the whole cache, or of one environment and the hook."""
    reading = _Reading(cache)
    records, revoked, hooks = (reading.indexes if cache.storage.is_managed else reading.manifests)(environment)
    return Inventory(records, revoked, hooks, sorted(reading.unreadable))


def for_each(storage: Storage, action: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Several at once where most of the time would go to waiting for the network."""
    if not storage.is_remote:
        return list(map(action, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(action, items))


class _Reading:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._storage = cache.storage
        self.unreadable: list[str] = []

    def manifests(self, environment: str | None) -> tuple[list[Record], list[Record], list[Wheel]]:
        paths = self._documents(layout.MANIFESTS + (f"{environment}/" if environment else ""))
        tombstones = {path for path in paths if path.endswith(layout.REVOKED_SUFFIX)}
        withdrawn = set(map(layout.revoked_by, tombstones))
        return (
            self._all(self._record, paths - tombstones - withdrawn),
            self._all(self._record, tombstones),
            self._all(lambda path: read_hook_wheel(self._storage, path), self._documents(layout.HOOKS)),
        )

    def indexes(self, environment: str | None) -> tuple[list[Record], list[Record], list[Wheel]]:
        def places_in(key: str) -> list[tuple[str, str]]:
            if not (names := self._cache.ops(key)):
                self._require_index(layout.ops_index(key))
            return [(key, op) for op in names]

        def index_at(place: tuple[str, str]) -> tuple[str, OpIndex]:
            if (index := self._cache.index(*place)) == OpIndex():
                self._require_index(layout.op_index(*place))
            return layout.manifests(*place), index

        environments = [key for key in self._cache.environments() if environment in (None, key)]
        places = [place for places in self._all(places_in, environments) for place in places]
        indexes = self._all(index_at, places)
        tombstones = [folder + name + layout.REVOKED_SUFFIX for folder, index in indexes for name in index.revoked]
        records = [record for _, index in indexes for record in index.records]
        return records, self._all(self._record, tombstones), self._cache.hook_wheels()

    def _require_index(self, path: str) -> None:
        if self._storage.read(path) is None:
            raise CorruptError(
                f"{self._storage.describe(path)} is listed, but missing. Unless a publisher is still at work, run "
                "`dsprebuild verify --repair` on the folder or bucket behind it."
            )

    def _documents(self, folder: str) -> set[str]:
        self.unreadable += [
            f"{self._storage.describe(link)} is a symbolic link. Put what it leads to in its place."
            for link in self._storage.links(folder)
            if "/." not in link
        ]
        return {entry.path for entry in self._storage.files(folder) if layout.is_document(entry.path)}

    def _record(self, path: str) -> Record | None:
        record = read_record(self._storage, path)
        if not record and self._storage.is_managed:  # a listed file, in contrast, can go while `gc` runs
            raise CorruptError(f"{self._storage.describe(path)} is missing, although the index lists it.")
        return record

    def _all(self, read: Callable[[Item], Result | None], items: Iterable[Item]) -> list[Result]:
        def attempt(item: Item) -> Result | None:
            try:
                return read(item)
            except (CorruptError, ForbiddenError) as error:
                self.unreadable.append(str(error))
                return None

        return [found for found in for_each(self._storage, attempt, sorted(items, key=str)) if found is not None]
