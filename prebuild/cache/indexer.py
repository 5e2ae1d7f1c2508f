"""Derive a cache's indexes from its manifests, so that publishers who race lose nothing.

An index is rewritten until a fresh read equals what the manifests give. The last writer therefore leaves
it whole, even on a store that ignores conditional writes. An entry leaves an index only when it is revoked, or
when a process that has the turn to remove (see `marks.py`) names it.
"""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ..errors import CorruptError, NewerFormatError, UnreachableError
from ..model import HOOK_PROJECT, document
from ..model.wheel import Record, Wheel
from . import layout, marks
from .index import OpIndex, dump_names, dump_wheels, load_names, load_wheels, project_page
from .storage.base import Storage

_ROUNDS = 100
T = TypeVar("T")


def read_record(storage: Storage, path: str) -> Record | None:
    """Read the manifest or revocation at `path`, which must be the path that its contents give."""
    if (data := storage.read(path)) is None:
        return None
    with document.reading(data, storage.describe(path), layout.format_at(path)) as fields:
        record = Record.parse(fields)
    if path.replace(layout.REVOKED_SUFFIX, ".json") != layout.manifest(record.artifact):
        raise CorruptError(
            f"{storage.describe(path)} is corrupt (it is the manifest of {record.artifact}).", fix=document.RUN_VERIFY
        )
    return record


def read_hook_wheel(storage: Storage, path: str) -> Wheel | None:
    if (data := storage.read(path)) is None:
        return None
    with document.reading(data, storage.describe(path)) as fields:
        wheel = Wheel.parse(fields["wheel"])
        if wheel.project != HOOK_PROJECT or layout.hook(wheel) != path:
            raise ValueError(f"it describes {wheel.filename}")
        return wheel


def read_derived(storage: Storage, path: str) -> bytes | None:
    """Read an index or a page. One that is too large to read is as wrong as an empty one."""
    with suppress(CorruptError):
        return storage.read(path)
    return b""


def stored_index(storage: Storage, stack: str, op: str) -> OpIndex:
    path = layout.op_index(stack, op)
    return _loaded(OpIndex.load, read_derived(storage, path), storage.describe(path)) or OpIndex()


def _loaded(load: Callable[[bytes, str], T], data: bytes | None, origin: str) -> T | None:
    """An index that is missing or corrupt counts as empty."""
    with suppress(CorruptError):
        return load(data or b"", origin)
    return None


class OpIndexer:
    """Update the derived files of one op. It needs a storage that can list, and its caller needs a turn.

    A manifest never changes, so one that the index repeats is not read again, unless `afresh` or `reread` asks for it.
    """

    def __init__(self, storage: Storage, stack: str, op: str, *, afresh: bool = False, reread: str = "") -> None:
        self._storage = storage
        self._place = stack, op
        self._path = layout.op_index(stack, op)
        self._afresh = afresh
        self._reread = reread
        self._read: dict[str, Record] = {}

    def refresh(self, *projects: str) -> OpIndex:
        """List what the manifests add, in the index and on the pages of these projects."""
        index = self._settle_index(())
        for project in projects:
            _settle(self._storage, layout.page(project), partial(self._page, project, False))
        stack, op = self._place
        # Listing folders is slow in a large cache, so it is done only where a list lacks the name.
        if op not in stored_names(self._storage, layout.ops_index(stack)):
            refresh_ops(self._storage, stack)
        if stack not in stored_names(self._storage, layout.stacks_index(stack)):
            refresh_stacks(self._storage, layout.root_of(stack))
        return index

    def unlist(self, ids: Collection[str], projects: Iterable[str]) -> None:
        """Drop those of these artifacts that have no manifest, and delete the files that are left with nothing to list.

        The pages go first, because after a kill only the index tells which pages there are.
        """
        storage, (stack, op) = self._storage, self._place
        for project in projects:
            _settle(storage, layout.page(project), partial(self._page, project, True))
            if storage.read(layout.page(project)) == project_page(()) and project not in self._revoked_projects():
                storage.delete(layout.page(project))
        if self._settle_index(ids) == OpIndex() and op not in derive_ops(storage, stack):
            refresh_ops(storage, stack, without=[op])
            storage.delete(self._path)

    def derive(self, current: OpIndex, without: Collection[str] = ()) -> OpIndex:
        """A manifest that cannot be parsed blocks nobody: it keeps the entry that it has, and gets none otherwise."""
        paths = self._documents()
        revoked = current.revoked | {layout.id_of(path) for path in paths if path.endswith(layout.REVOKED_SUFFIX)}
        manifests = {layout.id_of(path): path for path in paths if layout.id_of(path) not in revoked}
        gone = revoked | (set(without) - manifests.keys())
        records = {record.artifact.id: record for record in current.records if record.artifact.id not in gone}
        for name, path in manifests.items():
            if (name not in records or self._afresh or path == self._reread) and (record := self._record(path)):
                records[name] = record
        return OpIndex(tuple(records.values()), revoked)

    def _settle_index(self, without: Collection[str]) -> OpIndex:
        index = OpIndex()

        def derive(data: bytes | None) -> bytes:
            nonlocal index
            index = self.derive(_loaded(OpIndex.load, data, self._storage.describe(self._path)) or OpIndex(), without)
            # Nobody could read a larger index. The newcomers come last, so they are the ones to be left out.
            while len(dumped := index.dump()) > document.MAX_BYTES and index.records:
                index = index._replace(records=index.records[: len(index.records) * 99 // 100])
            return dumped

        _settle(self._storage, self._path, derive)
        return index

    def _page(self, project: str, is_removing: bool, current: bytes | None) -> bytes:
        stored = stored_index(self._storage, *self._place)
        # A remover goes by the manifests alone, since another may be between its pages and its index.
        without = [record.artifact.id for record in stored.records if is_removing]
        return project_page(
            each.wheel
            for each in self.derive(stored, without).records
            if layout.page_of(each.wheel.filename) == project
        )

    def _revoked_projects(self) -> set[str]:
        revocations = [self._record(path) for path in self._documents() if path.endswith(layout.REVOKED_SUFFIX)]
        return {layout.page_of(record.wheel.filename) for record in revocations if record}

    def _documents(self) -> list[str]:
        return list(filter(layout.is_document, self._storage.paths(layout.manifests(*self._place))))

    def _record(self, path: str) -> Record | None:
        with suppress(CorruptError, NewerFormatError):
            if path not in self._read and (record := read_record(self._storage, path)):
                self._read[path] = record
        return self._read.get(path)


def derive_hook_files(storage: Storage, current: bytes | None) -> tuple[bytes, bytes]:
    """Return the index and the page of dsprebuild's own wheels, given the index as it is stored."""
    listed = _loaded(load_wheels, current, storage.describe(layout.HOOK_INDEX)) or []
    wheels: list[Wheel] = []
    for path in storage.paths(layout.HOOKS):
        try:
            wheels += filter(None, [read_hook_wheel(storage, path)])
        except (CorruptError, NewerFormatError):
            wheels += [wheel for wheel in listed if layout.hook(wheel) == path]
    return dump_wheels(wheels), project_page(wheels)


def refresh_hook(storage: Storage) -> None:
    _settle(storage, layout.HOOK_INDEX, lambda current: derive_hook_files(storage, current)[0])
    page = layout.page(HOOK_PROJECT)
    _settle(storage, page, lambda _: derive_hook_files(storage, storage.read(layout.HOOK_INDEX))[1])


def derive_ops(storage: Storage, stack: str) -> list[str]:
    """Return the ops of an environment that have a folder of manifests."""
    return _folders(storage, layout.manifests(stack))


def derive_stacks(storage: Storage, roots: Iterable[str] = layout.ROOTS, top: str = layout.MANIFESTS) -> list[str]:
    """Return the environments that have a folder under `top`, in the formats with these roots."""
    return [key for root in roots for key in _folders(storage, root + top) if layout.root_of(key) == root]


def _folders(storage: Storage, path: str) -> list[str]:
    folders = storage.folders(path)
    return [name for name in folders if re.fullmatch(layout.NAME_PATTERN, name)]  # A file server may add `.snapshot`.


def stored_names(storage: Storage, path: str) -> set[str]:
    """Return the names on a list of ops or of environments."""
    return set(_loaded(load_names, read_derived(storage, path), storage.describe(path)) or ())


def refresh_ops(storage: Storage, stack: str, without: Collection[str] = ()) -> set[str]:
    """Put every op that has manifests on the environment's list, and drop those in `without` that have none."""
    return _refresh_list(storage, layout.ops_index(stack), partial(derive_ops, storage, stack), without)


def refresh_stacks(storage: Storage, root: str, without: Collection[str] = ()) -> set[str]:
    """Do for one format's list of environments what `refresh_ops` does for a list of ops."""
    return _refresh_list(storage, root + layout.STACKS_INDEX, partial(derive_stacks, storage, [root]), without)


def _refresh_list(storage: Storage, path: str, present: Callable[[], list[str]], without: Collection[str]) -> set[str]:
    names: set[str] = set()

    def derive(current: bytes | None) -> bytes:
        nonlocal names
        names = set(_loaded(load_names, current, storage.describe(path)) or ()).difference(without).union(present())
        return dump_names(names)

    _settle(storage, path, derive)
    return names


def unlist_stack(storage: Storage, stack: str, ops: Collection[str] = ()) -> None:
    """Drop those of these ops that have no manifests, and the environment if that leaves none."""
    if refresh_ops(storage, stack, ops):
        return
    if stack not in refresh_stacks(storage, layout.root_of(stack), [stack]):
        storage.delete(layout.ops_index(stack))


def _settle(storage: Storage, path: str, derive: Callable[[bytes | None], bytes]) -> None:
    for round_ in range(_ROUNDS):
        try:
            if storage.update(path, derive):
                return
        except CorruptError:  # The file is too large to read, so no reader loses anything.
            storage.write(path, derive(None))
        marks.pause(random.uniform(0, 0.01 * round_))
    raise UnreachableError(
        f"{storage.describe(path)} kept changing while it was updated.",
        fix="Run `dsprebuild verify --repair` once the other publishers are done.",
    )
