"""Mend the derived files, and restore manifests from the files that repeat them, while others may be at work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

from ...errors import CorruptError, ForbiddenError, NewerFormatError
from ...model import document
from .. import layout
from ..indexer import (
    OpIndexer,
    derive_ops,
    derive_stacks,
    read_record,
    refresh_hook,
    refresh_ops,
    refresh_stacks,
    stored_index,
    stored_names,
    unlist_stack,
)
from ..marks import Adding, BusyError, Removing, read_marks
from ..reader import Cache
from ..storage.base import Storage
from .derived import Pages, compare_stack, compare_top, indexed_ops
from .inventory import inventories, take_inventory
from .removal import begun_removals


def restore_marker(cache: Cache) -> set[str]:
    """Write a lost marker if readable artifacts show that this is a cache of our format. Return its path if so."""
    with suppress(CorruptError):
        if cache.exists():
            return set()
    if not any(inventory.records for inventory in inventories(cache)):
        return set()
    cache.storage.write(layout.MARKER, document.dump())
    return {layout.MARKER}


def repair_stack(cache: Cache, stack: str) -> set[str]:
    """Return the paths that were wrong. Removing needs a turn of its own, and is left out if others are adding."""
    storage, contested = cache.storage, [layout.ops_index(stack), layout.stacks_index(stack)]
    turn = Adding(storage, "repair", contested)
    begun = set(begun_removals(read_marks(storage)).values())
    restored: set[str] = set()
    for op in sorted(indexed_ops(storage, stack).union(derive_ops(storage, stack))):
        turn.keep()
        with suppress(NewerFormatError, ForbiddenError):
            restored.update(_restore(storage, stack, op, begun))
    inventory = take_inventory(cache, stack)
    stale = {each.path for each in compare_stack(storage, stack, inventory)}
    projects: dict[str, set[str]] = defaultdict(set)
    for record in inventory.records + inventory.revoked:
        if layout.page(layout.page_of(record.wheel.filename)) in stale:
            projects[record.artifact.op].add(layout.page_of(record.wheel.filename))
    for op in (ops := derive_ops(storage, stack)):
        if projects[op] or not stale.isdisjoint([layout.op_index(stack, op), layout.ops_index(stack)]):
            turn.keep()
            with suppress(NewerFormatError, ForbiddenError):
                OpIndexer(storage, stack, op, afresh=True).refresh(*sorted(projects[op]))
    if ops and layout.ops_index(stack) in stale:
        refresh_ops(storage, stack)
    turn.end()
    if compare_stack(storage, stack, take_inventory(cache, stack)):
        with suppress(BusyError):
            _drop_what_has_no_manifest(storage, stack, contested)
    return restored | stale


def repair_top(storage: Storage, pages: Pages) -> set[str]:
    """Mend what belongs to no one environment. Return the paths that were wrong."""
    stale = {each.path for each in compare_top(storage)}
    for root in (root for root in layout.ROOTS if root + layout.STACKS_INDEX in stale):
        listed = refresh_stacks(storage, root)
        for stack in sorted(listed.difference(derive_stacks(storage))):
            if not storage.is_linked(layout.manifests(stack)):
                with suppress(BusyError), Removing(storage, [layout.ops_index(stack)], {}):
                    unlist_stack(storage, stack)
    if stale.difference(layout.in_every_root(layout.STACKS_INDEX)):
        refresh_hook(storage)
    if leftovers := pages.leftovers():
        with suppress(BusyError), Removing(storage, leftovers, {}) as turn:
            for path in pages.leftovers(leftovers, turn.keep):
                turn.keep()
                storage.delete(path)
                stale.add(path)
    return stale


def _restore(storage: Storage, stack: str, op: str, begun: Collection[str]) -> Iterator[str]:
    """Write lost manifests from the index, and lost revocations from their manifests. Yield their paths.

    An id is a digest of its manifest, so a copy is always exact. What `gc` has begun to remove is not lost.
    """
    index, folder = stored_index(storage, stack, op), layout.manifests(stack, op)
    paths, copies = set(storage.paths(folder)), {}
    for record in index.records:
        path, wheel = layout.manifest(record.artifact), record.wheel
        if path in paths or (path not in begun and layout.wheel(wheel) in storage.paths(layout.wheel_folder(wheel))):
            copies[path] = record
    revocations = {path for path in paths if path.endswith(layout.REVOKED_SUFFIX) and layout.is_document(path)}
    for path in revocations.union(folder + name + layout.REVOKED_SUFFIX for name in index.revoked):
        with suppress(CorruptError, NewerFormatError):
            if layout.revoked_by(path) in paths and (revoked := read_record(storage, layout.revoked_by(path))):
                copies[path] = revoked
    for path, copy in sorted(copies.items()):
        data = document.dump(**copy.to_json())
        try:
            if not read_record(storage, path) and storage.create(path, data):
                yield path
        except CorruptError:
            storage.write(path, data)
            yield path


def _drop_what_has_no_manifest(storage: Storage, stack: str, contested: list[str]) -> None:
    """Unlist what could not be restored, and what a killed `gc` left half removed."""
    with Removing(storage, contested, {}) as turn:
        for op in sorted(indexed_ops(storage, stack)):
            turn.keep()
            with suppress(NewerFormatError, ForbiddenError):
                index = stored_index(storage, stack, op)
                if not storage.is_linked(layout.op_index(stack, op)):
                    ids = [record.artifact.id for record in index.records]
                    projects = sorted({layout.page_of(record.wheel.filename) for record in index.records})
                    OpIndexer(storage, stack, op).unlist(ids, projects)
        turn.keep()
        listed = stored_names(storage, layout.ops_index(stack))
        unlist_stack(storage, stack, listed - indexed_ops(storage, stack))
