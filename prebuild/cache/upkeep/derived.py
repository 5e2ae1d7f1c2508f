"""Finding and rebuilding the indexes and pages that disagree with the manifests. Needs a storage that can list."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...errors import CorruptError
from ...model import document
from ...model.wheel import HOOK_PROJECT, Record, Wheel
from .. import layout
from ..index import OpIndex, dump_names, dump_wheels, project_page
from ..indexer import Indexer, read_record
from ..reader import Cache
from ..storage.base import Storage
from .inventory import Inventory, for_each, place_of, take_inventory

_OURS = re.compile(r"index/[^/]+/ops(/[^/]+)?\.json|simple/dsprebuild-[^/]+/index\.html")
_REPAIR_ROUNDS = 3


class _Derived(NamedTuple):
    path: str
    expected: bytes | None  # None if nothing is left for it to list
    rebuild: Callable[[], None]
    is_needed: bool = True  # a list of nothing need not exist


class Stale(NamedTuple):
    path: str
    found: bytes | None
    expected: bytes | None


def stale_files(cache: Cache, inventory: Inventory) -> list[Stale]:
    return [stale for stale, _ in _compare(cache.storage, inventory)]


def being_updated(storage: Storage) -> set[str]:
    """The derived files that the marks of unfinished publishers name."""
    paths = set()
    for entry in storage.files(layout.PENDING):
        with suppress(CorruptError), document.reading(storage.read(entry.path) or b"", entry.path) as fields:
            paths.update(fields["updates"])
    return paths


def rebuild_derived(cache: Cache) -> list[str]:
    """Returns the paths that were rebuilt. A further round restores what a racing publisher needed."""
    rebuilt: set[str] = set()
    for _ in range(_REPAIR_ROUNDS):
        if not (found := _compare(cache.storage, take_inventory(cache))):
            break
        for stale, derived in found:
            derived.rebuild()
            rebuilt.add(stale.path)
    return sorted(rebuilt)


def restore_records(cache: Cache) -> list[str]:
    """Write lost manifests from the indexes, and corrupt revocations from their manifests. Returns their paths.

    An id is a digest of its manifest, so a twin can't be another.
    """
    storage, twins = cache.storage, {}
    paths = {entry.path for entry in storage.files(layout.MANIFESTS)}
    wheels = {entry.path for entry in storage.files(layout.WHEELS)}
    is_cleaning = storage.read(layout.CLEANING) is not None  # `gc` removes manifests first
    for entry in storage.files(layout.INDEXES):
        with suppress(CorruptError):  # as any other list is
            for record in OpIndex.load(storage.read(entry.path) or b"", entry.path).records:
                path = layout.manifest(record.artifact)
                if path in paths or (layout.wheel(record.wheel) in wheels and not is_cleaning):
                    twins[path] = record
    for path in paths:
        if path.endswith(layout.REVOKED_SUFFIX) and (revoked := _readable(storage, layout.revoked_by(path))):
            twins[path] = revoked
    stored = for_each(storage, partial(_readable, storage), twins)
    lost = [path for path, record in zip(twins, stored, strict=True) if not record]
    for path in lost:
        storage.write(path, document.dump(**twins[path].to_json()))
    return lost


def _readable(storage: Storage, path: str) -> Record | None:
    with suppress(CorruptError):
        return read_record(storage, path)
    return None


def _compare(storage: Storage, inventory: Inventory) -> list[tuple[Stale, _Derived]]:
    def difference(derived: _Derived) -> Stale | None:
        for path in storage.copies_of(derived.path):
            found = storage.read(path)
            if found != derived.expected and (found is not None or derived.is_needed):
                return Stale(derived.path, found, derived.expected)
        return None

    files = list(_expected(storage, inventory))
    files += _leftovers(storage, {derived.path for derived in files})
    differences = for_each(storage, difference, files)
    return [(stale, derived) for stale, derived in zip(differences, files, strict=True) if stale]


def _expected(storage: Storage, inventory: Inventory) -> Iterator[_Derived]:
    """Each file before the list that names it, which is the order to rebuild them in."""
    indexer, indexes = Indexer(storage), inventory.indexes()

    def names(path: str, folder: str, found: list[str]) -> _Derived:
        return _Derived(path, dump_names(found), partial(indexer.refresh_names, path, folder), bool(found))

    environments = indexer.derive_names(layout.MANIFESTS)
    for environment in environments:
        folder = f"{layout.MANIFESTS}{environment}/"
        for op in (ops := indexer.derive_names(folder)):
            rebuild = partial(indexer.refresh_op, environment, op, afresh=True)
            yield _Derived(layout.op_index(environment, op), indexes[environment, op].dump(), rebuild)
        yield names(layout.ops_index(environment), folder, ops)
    yield names(layout.ENVIRONMENTS_INDEX, layout.MANIFESTS, environments)

    wheels: dict[str, list[Wheel]] = defaultdict(list)
    for record in inventory.records:
        wheels[record.wheel.project].append(record.wheel)
    places = {record.wheel.project: place_of(record) for record in inventory.records + inventory.revoked}
    for project, place in places.items():
        rebuild = partial(indexer.refresh_op, *place, project, afresh=True)
        yield _Derived(layout.page(project), project_page(wheels[project]), rebuild)

    hooks = inventory.hooks
    yield _Derived(layout.HOOK_INDEX, dump_wheels(hooks), indexer.refresh_hook, bool(hooks))
    yield _Derived(layout.page(HOOK_PROJECT), project_page(hooks), indexer.refresh_hook, bool(hooks))


def _leftovers(storage: Storage, expected: set[str]) -> list[_Derived]:
    paths = [entry.path for folder in (layout.INDEXES, layout.PAGES) for entry in storage.files(folder)]
    paths = [path for path in paths if path not in expected and _OURS.fullmatch(path) and not storage.is_linked(path)]
    return [_Derived(path, None, partial(storage.delete, path)) for path in paths]
