"""Read what a cache holds: from its manifests where they can be listed, and from its indexes over HTTP.

A large cache does not fit into memory, so it is read one environment at a time, and chosen from by path.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from ...errors import CorruptError, DsprebuildError, ForbiddenError, MissError, NewerFormatError, UsageError
from ...formats import stack_in_key
from ...model.document import RUN_VERIFY
from ...model.ops import ALL, in_load_order, parse_ops
from ...model.revocation import binary_name, is_revoked
from ...model.wheel import Record, Wheel
from ...text import count
from .. import layout
from ..index import OpIndex
from ..indexer import derive_ops, derive_stacks, read_hook_wheel, read_record, stored_names
from ..reader import Cache
from ..storage.base import Entry, Storage

_MANIFESTS = layout.in_every_root(layout.MANIFESTS)
_REPAIR_BEHIND = (
    "Unless a publisher is still at work, run `dsprebuild verify --repair` on the folder or bucket behind it."
)
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Inventory:
    """An inventory holds what was found in one part of a cache."""

    records: list[Record] = field(default_factory=list)  # less the revoked
    revoked: list[Record] = field(default_factory=list)
    hooks: list[Wheel] = field(default_factory=list)
    unreadable: list[DsprebuildError] = field(default_factory=list)  # for each file that could not be read
    paths: set[str] = field(default_factory=set)  # of all manifests and revocations, if they can be listed
    has_links: bool = False  # so there may be more than was seen

    @property
    def barred(self) -> set[str]:
        """Return the names of the revoked binaries."""
        return {binary_name(record.artifact) for record in self.revoked}

    def note_links(self, storage: Storage, links: Iterable[str]) -> None:
        for link in links:
            if "/." not in link:
                self.has_links = True
                cause = f"{storage.describe(link)} is a symbolic link, or lies behind one."
                self.unreadable.append(CorruptError(cause, fix="Put what it leads to in its place."))

    def read_all(self, storage: Storage, read: Callable[[Item], Result | None], items: Iterable[Item]) -> list[Result]:
        """Return what can be read, and note the rest."""

        def attempt(item: Item) -> Result | None:
            try:
                return read(item)
            except (CorruptError, ForbiddenError, NewerFormatError) as error:
                self.unreadable.append(type(error)(error.cause, fix=error.fix))  # Its frames hold the file's bytes.
            return None

        return [found for found in storage.for_each(attempt, sorted(items, key=str)) if found is not None]


def require_cache(cache: Cache) -> None:
    if not cache.exists():
        raise MissError(f"There is no cache at {cache}.", fix="Check the location; `dsprebuild build` makes one.")


def stacks_in(cache: Cache, only: str | None = None) -> list[str]:
    """Return the keys of all environments, or of those on the same stack as `only`.

    Both the folders and the list are read: a new environment is not listed yet, and a link counts as no folder.
    """
    if cache.storage.is_managed:
        names = set(cache.stacks())
    elif only:
        # The first format's key is known, so its folders need no listing.
        names = {only, stack_in_key(only), *derive_stacks(cache.storage, filter(None, layout.ROOTS))}
    else:
        lists = layout.in_every_root(layout.STACKS_INDEX)
        names = set(derive_stacks(cache.storage)).union(*(stored_names(cache.storage, path) for path in lists))
    return sorted(key for key in names if not only or stack_in_key(key) == stack_in_key(only))


def chosen_ops(cache: Cache, stacks: Iterable[str], names: str | None) -> list[str] | None:
    """Return the ops that `--ops` names, or None for all. The search ends as soon as every name is known."""
    available: set[str] = set()
    refusal, storage = None, cache.storage
    for key in stacks if names is not None else ():
        found = []
        with suppress(CorruptError, ForbiddenError, NewerFormatError):  # The inventory reports these.
            found = cache.ops(key) if storage.is_managed else derive_ops(storage, key)
        if not available.issuperset(found):
            available.update(found)
            try:
                wanted = parse_ops(names or "", available, "The cache")
                return None if ALL in wanted else wanted
            except UsageError as error:
                refusal = error
    if refusal:
        raise refusal
    return None


def inventories(
    cache: Cache, stack: str | None = None, names: str | None = None, *, with_prerequisites: bool = False
) -> Iterator[Inventory]:
    """Yield an inventory of each environment, for the ops that `--ops` names and perhaps their prerequisites."""

    def take(key: str) -> Inventory:
        def prerequisites(op: str) -> list[str]:
            records = take_inventory(cache, key, [op]).records
            return [name for record in records for name in record.artifact.manifest.loads_first]

        return take_inventory(cache, key, in_load_order(ops, prerequisites) if ops and with_prerequisites else ops)

    stacks = stacks_in(cache, stack)
    ops = chosen_ops(cache, stacks, names)
    return map(take, stacks)


def records_in(parts: Iterable[Inventory], rest: Inventory) -> Iterator[list[Record]]:
    """Yield the records of one part at a time, and gather everything else in `rest`."""
    for part in parts:
        rest.revoked += part.revoked
        rest.unreadable += part.unreadable
        yield part.records


def prerequisites_first(records: list[Record]) -> list[Record]:
    """Return the order in which to publish, so that a node never finds an op without those that it loads first."""
    needs: dict[str, list[str]] = defaultdict(list)
    for artifact, _ in records:
        needs[artifact.op] += artifact.manifest.loads_first
    order = in_load_order(list(needs), needs.__getitem__)
    return sorted(records, key=lambda record: order.index(record.artifact.op))


def take_inventory(
    cache: Cache, stack: str, ops: Collection[str] | None = None, *, without: Collection[str] = ()
) -> Inventory:
    """Read the records of these ops of a stack, or of all but those in `without`."""
    read = _read_indexes if cache.storage.is_managed else _read_manifests
    return cache.storage.batched(layout.manifests(stack), partial(read, cache, stack, ops, without))


def take_hooks(cache: Cache, *, with_all_links: bool = False) -> Inventory:
    """Read the records of dsprebuild's own wheels. `with_all_links` also notes the links among the manifests."""
    inventory, storage = Inventory(), cache.storage
    if storage.is_managed:
        inventory.hooks = cache.hook_wheels()
    else:
        for folder in [layout.HOOKS, *_MANIFESTS] if with_all_links else [layout.HOOKS]:
            inventory.note_links(storage, storage.links(folder))
        paths = filter(layout.is_document, storage.paths(layout.HOOKS))
        inventory.hooks = inventory.read_all(storage, partial(read_hook_wheel, storage), paths)
    return inventory


def find_records(cache: Cache, prefixes: Iterable[str]) -> list[Record]:
    """Return for each prefix the one artifact, revoked or not, whose id starts with it."""
    starts = tuple(dict.fromkeys(prefix.lower() for prefix in prefixes))
    for start in starts:
        if not re.fullmatch(r"[0-9a-f]{4,20}", start):
            raise UsageError(
                f"{start[:40]!r} is not an id.", fix="Give 4 to 20 digits of one that `dsprebuild list` shows."
            )
    found = Inventory()
    if cache.storage.is_managed:
        parts = records_in(inventories(cache), found)
        found.records = [record for records in parts for record in records if record.artifact.id.startswith(starts)]
    else:
        found = records_named(cache.storage, lambda name: name.startswith(starts))
        ids = [record.artifact.id for record in found.records + found.revoked]
        if not all(any(name.startswith(start) for name in ids) for start in starts):
            found.note_links(cache.storage, (link for top in _MANIFESTS for link in cache.storage.links(top)))
    return list({(record := _only(found, start)).artifact.id: record for start in starts}.values())


def with_twins(cache: Cache, records: list[Record]) -> list[Record]:
    """Return these records, and those that have the same binary under another id."""
    found = {record.artifact.id: record for record in records}
    for artifact, _ in records:
        for other in take_inventory(cache, artifact.stack.key, [artifact.op]).records:
            if is_revoked(other.artifact, [binary_name(artifact)]):
                found.setdefault(other.artifact.id, other)
    return list(found.values())


def records_named(
    storage: Storage, is_wanted: Callable[[str], bool], keep_turn: Callable[[], None] = lambda: None
) -> Inventory:
    """List the manifests and revocations of the whole cache, and read just those with a wanted id."""
    paths = []
    for path in (path for top in _MANIFESTS for path in storage.paths(top)):
        keep_turn()  # Listing a large bucket takes longer than a turn lasts.
        if is_wanted(layout.id_of(path)):
            paths.append(path)
    return _read_records(storage, paths, Inventory())


def wheel_files(storage: Storage) -> Iterator[Entry]:
    """Yield every file in the wheels' folders, which hold the metadata files too."""
    return (entry for top in layout.in_every_root(layout.WHEELS) for entry in storage.files(top))


def _only(inventory: Inventory, start: str) -> Record:
    found = [record for record in inventory.records + inventory.revoked if record.artifact.id.startswith(start)]
    if not found and inventory.unreadable:
        raise CorruptError(f"No readable artifact's id starts with {start}.", fix=str(inventory.unreadable[0]))
    if not found:
        raise MissError(f"No artifact's id starts with {start}.", fix="`dsprebuild list` shows the ids.")
    if len(found) > 1:
        names = ", ".join(str(record.artifact) for record in found[:5])
        raise UsageError(f"Several ids start with {start}: {names}.", fix="Give more digits.")
    return found[0]


def _read_manifests(cache: Cache, stack: str, ops: Collection[str] | None, without: Collection[str]) -> Inventory:
    inventory, storage, wanted = Inventory(), cache.storage, []
    for folder in [layout.manifests(stack)] if ops is None else [layout.manifests(stack, op) for op in ops]:
        paths, links = storage.paths_and_links(folder)
        inventory.note_links(storage, links)
        wanted += [path for path in paths if layout.place_of(path)[1] not in without]
    return _read_records(storage, wanted, inventory)


def _read_records(storage: Storage, listed: Iterable[str], inventory: Inventory) -> Inventory:
    paths = set(filter(layout.is_document, listed))
    revocations = {path for path in paths if path.endswith(layout.REVOKED_SUFFIX)}
    withdrawn = set(map(layout.revoked_by, revocations))
    inventory.paths |= paths
    inventory.records += inventory.read_all(storage, partial(read_record, storage), paths - revocations - withdrawn)
    inventory.revoked += inventory.read_all(storage, partial(read_record, storage), revocations)
    return inventory


def _read_indexes(cache: Cache, stack: str, ops: Collection[str] | None, without: Collection[str]) -> Inventory:
    inventory, storage = Inventory(), cache.storage

    def require(path: str) -> None:
        if storage.read(path) is None:
            raise CorruptError(f"{storage.describe(path)} is listed, but missing.", fix=_REPAIR_BEHIND)

    def ops_in(key: str) -> list[str]:
        if not (names := cache.ops(key)):
            require(layout.ops_index(key))
        return [op for op in names if (ops is None or op in ops) and op not in without]

    def index_of(op: str) -> tuple[str, OpIndex]:
        if (index := cache.index(stack, op)) == OpIndex():
            require(layout.op_index(stack, op))
        return layout.manifests(stack, op), index

    def revocation(path: str) -> Record:
        if not (record := read_record(storage, path)):
            raise CorruptError(f"{storage.describe(path)} is missing, although the index lists it.", fix=RUN_VERIFY)
        return record

    names = [op for names in inventory.read_all(storage, ops_in, [stack]) for op in names]
    revocations = []
    for folder, index in inventory.read_all(storage, index_of, names):
        inventory.records += index.records
        revocations += [folder + name + layout.REVOKED_SUFFIX for name in index.revoked]
        if index.damaged:
            cause = f"The index of {storage.describe(folder)} has {count(index.damaged, 'damaged record')}."
            inventory.unreadable.append(CorruptError(cause, fix=_REPAIR_BEHIND))
    inventory.revoked += inventory.read_all(storage, revocation, revocations)
    return inventory
