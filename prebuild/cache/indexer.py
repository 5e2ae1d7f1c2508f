"""Deriving a cache's indexes from its manifests, so that publishers who race lose nothing.

An index is rewritten until a fresh read equals what the manifests give. The last writer therefore leaves
it whole, even on a store that ignores conditional writes.
"""

import random
import re
import time
from collections.abc import Callable
from contextlib import suppress

from ..errors import CorruptError, UnreachableError
from ..model import document
from ..model.wheel import HOOK_PROJECT, Record, Wheel
from . import layout
from .index import NAME_PATTERN, OpIndex, dump_names, dump_wheels, load_names, project_page
from .storage.base import Storage

_ROUNDS = 100


def read_record(storage: Storage, path: str) -> Record | None:
    """The manifest or revocation at `path`, which must be the path that its contents give."""
    if (data := storage.read(path)) is None:
        return None
    with document.reading(data, storage.describe(path)) as fields:
        record = Record.parse(fields)
        if path not in (layout.manifest(record.artifact), layout.revocation(record.artifact)):
            raise ValueError(f"it is the manifest of {record.artifact}")
        return record


def read_hook_wheel(storage: Storage, path: str) -> Wheel | None:
    if (data := storage.read(path)) is None:
        return None
    with document.reading(data, storage.describe(path)) as fields:
        wheel = Wheel.parse(fields["wheel"])
        if wheel.project != HOOK_PROJECT or layout.hook(wheel) != path:
            raise ValueError(f"it describes {wheel.filename}")
        return wheel


class Indexer:
    """Needs a storage that can list. A corrupt manifest is left out, so that it blocks nobody."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._known: dict[str, Record] = {}  # manifests never change, so each is read once

    def refresh_op(self, environment: str, op: str, *projects: str, afresh: bool = False) -> None:
        """Update an op's index and the pages of these projects. `afresh` rereads every manifest."""

        def index(current: bytes | None) -> bytes:
            if current and not afresh:
                with suppress(CorruptError):
                    for record in OpIndex.load(current, self._storage.location).records:
                        self._known[layout.manifest(record.artifact)] = record
            return self.derive_index(environment, op).dump()

        self._settle(layout.op_index(environment, op), index)
        for project in projects:
            self._refresh_page(environment, op, project)
        self._enlist(layout.ops_index(environment), f"{layout.MANIFESTS}{environment}/", op)
        self._enlist(layout.ENVIRONMENTS_INDEX, layout.MANIFESTS, environment)

    def refresh_hook(self) -> None:
        self._settle(layout.HOOK_INDEX, lambda _: dump_wheels(self.derive_hook_wheels()))
        self._settle(layout.page(HOOK_PROJECT), lambda _: project_page(self.derive_hook_wheels()))

    def refresh_names(self, path: str, folder: str) -> None:
        """Have the list at `path` name just what is in `folder`."""
        self._settle(path, lambda _: dump_names(self.derive_names(folder)))

    def derive_names(self, folder: str) -> list[str]:
        """Less such folders as a file server's `.snapshot`, whose name would make the list unreadable."""
        return [name for name in self._storage.folders(folder) if re.fullmatch(NAME_PATTERN, name)]

    def derive_index(self, environment: str, op: str) -> OpIndex:
        folder = layout.manifests(environment, op)
        names = [
            entry.path.removeprefix(folder) for entry in self._storage.files(folder) if layout.is_document(entry.path)
        ]
        revoked = frozenset(name.split(".")[0] for name in names if name.endswith(layout.REVOKED_SUFFIX))
        paths = [folder + name for name in names if name.split(".")[0] not in revoked]
        for path in paths:
            with suppress(CorruptError):
                if path not in self._known and (record := read_record(self._storage, path)):
                    self._known[path] = record
        return OpIndex(tuple(self._known[path] for path in paths if path in self._known), revoked)

    def derive_hook_wheels(self) -> list[Wheel]:
        wheels = []
        for entry in self._storage.files(layout.HOOKS):
            with suppress(CorruptError):
                wheels.append(read_hook_wheel(self._storage, entry.path))
        return [wheel for wheel in wheels if wheel]

    def _refresh_page(self, environment: str, op: str, project: str) -> None:
        def page(current: bytes | None) -> bytes:
            records = self.derive_index(environment, op).records
            return project_page(record.wheel for record in records if record.wheel.project == project)

        self._settle(layout.page(project), page)

    def _enlist(self, path: str, folder: str, name: str) -> None:
        """Have the list at `path` name `name`. Listing the folder is slow in a large cache, and rare."""

        def names(current: bytes | None) -> bytes:
            with suppress(CorruptError):
                if current and not relisted and name in load_names(current, self._storage.describe(path)):
                    return current
            relisted.append(True)
            return dump_names(self.derive_names(folder))

        relisted: list[bool] = []
        self._settle(path, names)

    def _settle(self, path: str, derive: Callable[[bytes | None], bytes]) -> None:
        for round_ in range(_ROUNDS):
            if self._storage.update(path, derive):
                return
            time.sleep(random.uniform(0, 0.01 * round_))
        raise UnreachableError(
            f"{self._storage.describe(path)} kept changing while it was updated. "
            "Run `dsprebuild verify --repair` once the other publishers are done."
        )
