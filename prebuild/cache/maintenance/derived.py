"""Find the indexes and pages that disagree with the manifests. This needs a storage that can list."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from ...backports import removesuffix
from ...model import HOOK_PROJECT
from ...model.wheel import Wheel
from .. import layout
from ..index import OpIndex, dump_names, project_page
from ..indexer import derive_hook_files, derive_ops, derive_stacks, read_derived, stored_index
from ..storage.base import Storage
from .inventory import Inventory, records_named

_OP_PAGE = re.compile(rf"simple/(?!{HOOK_PROJECT}/)({layout.PAGE_PATTERN})/index\.html")


class Stale(NamedTuple):
    path: str
    found: bytes | None
    expected: bytes | None  # None if nothing is left for it to list


def indexed_ops(storage: Storage, stack: str) -> set[str]:
    """Return the ops that have an index, whether or not they have manifests."""
    paths = storage.paths(removesuffix(layout.ops_index(stack), ".json") + "/")
    return {place[1] for path in paths if (place := layout.place_of_index(path))}


def compare_stack(storage: Storage, stack: str, inventory: Inventory, only: list[str] | None = None) -> list[Stale]:
    """Compare the list of ops, and the files of all ops or `only` of these. `inventory` must be that of those ops."""
    if inventory.has_links:
        return []
    ops = derive_ops(storage, stack)
    places = sorted(indexed_ops(storage, stack).union(ops)) if only is None else only
    found = storage.for_each(lambda op: _compare_op(storage, stack, op, inventory, op in ops), places)
    found.append(_difference(storage, layout.ops_index(stack), dump_names(ops) if ops else None))
    return [each for stale in found for each in stale]


def compare_top(storage: Storage) -> list[Stale]:
    """Compare the list of environments and the files of dsprebuild's own wheels. An empty list need not exist."""
    stale, listed = [], read_derived(storage, layout.HOOK_INDEX)
    for root in layout.ROOTS:
        names = derive_stacks(storage, [root])
        stale += _difference(storage, root + layout.STACKS_INDEX, dump_names(names), is_needed=bool(names))
    index, page = derive_hook_files(storage, listed)
    has_hooks = page != project_page(())
    stale += _difference(storage, layout.HOOK_INDEX, index, is_needed=has_hooks)
    stale += _difference(storage, layout.page(HOOK_PROJECT), page, is_needed=has_hooks)
    return stale


class Pages:
    """Find the pages that belong to no artifact. A page's name does not tell its environment, so it must see all."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._ids: set[str] = set()
        self._projects: set[str] = set()
        self._is_certain = True  # This ends once something was seen whose page is unknown.

    def see(self, inventory: Inventory) -> None:
        for record in inventory.records + inventory.revoked:
            self._ids.add(record.artifact.id)
            self._projects.add(layout.page_of(record.wheel.filename))
        self._is_certain &= not inventory.unreadable

    def leftovers(self, among: Iterable[str] | None = None, keep_turn: Callable[[], None] = lambda: None) -> list[str]:
        """Return the pages with no artifact, after a second look for artifacts that were published meanwhile."""
        paths = self._unclaimed(self._storage.paths(layout.PAGES) if among is None else among)
        if paths:
            self.see(records_named(self._storage, lambda name: name not in self._ids, keep_turn))
        return [path for path in self._unclaimed(paths) if not self._storage.is_linked(path)]

    def _unclaimed(self, paths: Iterable[str]) -> list[str]:
        pages = map(_OP_PAGE.fullmatch, paths if self._is_certain else ())
        return [page[0] for page in pages if page and page[1] not in self._projects]


def _compare_op(storage: Storage, stack: str, op: str, inventory: Inventory, has_folder: bool) -> list[Stale]:
    records = [record for record in inventory.records if record.artifact.op == op]
    revoked = [record for record in inventory.revoked if record.artifact.op == op]
    path = layout.op_index(stack, op)
    index = OpIndex(tuple(records), frozenset(record.artifact.id for record in revoked))
    if stale := _difference(storage, path, index.dump()):
        index = _with_what_is_kept(index, stored_index(storage, stack, op), inventory.paths)
    is_vacant = not has_folder and index == OpIndex()
    if stale or is_vacant:
        stale = _difference(storage, path, None if is_vacant else index.dump())
    wheels: dict[str, list[Wheel]] = {layout.page_of(record.wheel.filename): [] for record in revoked}
    for _, wheel in index.records:
        wheels.setdefault(layout.page_of(wheel.filename), []).append(wheel)
    for project, links in wheels.items():
        stale += _difference(storage, layout.page(project), project_page(links))
    return stale


def _with_what_is_kept(derived: OpIndex, stored: OpIndex, paths: Collection[str]) -> OpIndex:
    """An index rightly keeps the entries of damaged manifests, and its revocations: see `OpIndexer.derive`."""
    readable = {record.artifact.id for record in derived.records}
    revoked = derived.revoked | (stored.revoked - readable)
    kept = [each for each in stored.records if layout.manifest(each.artifact) in paths]
    kept = [each for each in kept if each.artifact.id not in readable | revoked]
    return OpIndex((*derived.records, *kept), revoked)


def _difference(storage: Storage, path: str, expected: bytes | None, *, is_needed: bool = True) -> list[Stale]:
    if expected is None and storage.is_linked(path):
        return []
    for copy in storage.copies_of(path):
        found = read_derived(storage, copy)
        if found != expected and (found is not None or is_needed):
            return [Stale(path, found, expected)]
    return []
