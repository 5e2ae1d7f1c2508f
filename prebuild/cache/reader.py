"""Read a cache with nothing but GETs of known paths."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import TypeVar

from ..errors import CorruptError, ForbiddenError, NewerFormatError, UnreachableError, UsageError
from ..model import document
from ..model.document import RUN_VERIFY
from ..model.revocation import ID_PATTERN, binary_name, is_revoked
from ..model.wheel import Record, Wheel
from ..node.hashing import content_of
from ..settings import Settings
from . import layout
from .index import OpIndex, load_names, load_wheels
from .storage import open_storage
from .storage.base import Storage

T = TypeVar("T")


class Cache:
    def __init__(self, storage: Storage, *, must_be_closed: bool = False) -> None:
        """With `must_be_closed`, no index is read from a cache that every user can write."""
        self.storage = storage
        self._must_be_closed = must_be_closed
        self._binaries: dict[str, str] = {}  # by the path of their revocation, which never changes

    @classmethod
    def open(cls, settings: Settings) -> Cache:
        return cls(open_storage(settings))

    def __str__(self) -> str:
        return self.storage.location

    @property
    def members(self) -> list[Cache]:
        """A chain has several."""
        return [self]

    @property
    def faults(self) -> list[UnreachableError]:
        """A chain has one for each member that it has gone on without."""
        return []

    def close(self) -> None:
        self.storage.close()

    def exists(self) -> bool:
        """Tell whether anything was ever published here. A cache of a newer format is an error."""
        if (data := self.storage.read(layout.MARKER)) is None:
            return False
        with document.reading(data, self.storage.describe(layout.MARKER)):
            return True

    def refuse_index_url(self) -> None:
        """Raise if this is the address that pip takes, which lies one folder below a cache's."""
        above, _, last = str(self).rstrip("/").rpartition("/")
        if f"{last}/" == layout.PAGES:
            with suppress(ForbiddenError):
                if self.exists():
                    return
            raise UsageError(f"{self} is the address for pip, and not the cache's own.", fix=f"Give {above} instead.")

    def stacks(self) -> list[str]:
        """Return the keys of all environments."""
        return [key for path in layout.in_every_root(layout.STACKS_INDEX) for key in self._stacks_on(path)]

    def _stacks_on(self, path: str) -> list[str]:
        keys = self._load(path, load_names, is_listed=lambda: not self.exists()) or []
        return [key for key in keys if layout.stacks_index(key) == path]

    def ops(self, stack: str) -> list[str]:
        def is_listed() -> bool:
            return stack in self._stacks_on(layout.stacks_index(stack))

        return self._load(layout.ops_index(stack), load_names, is_listed) or []

    def index(self, stack: str, op: str) -> OpIndex:
        """Return an op's index, less the records that carry a revoked binary under another id."""
        path, folder = layout.op_index(stack, op), layout.manifests(stack, op)
        index = self._load(path, OpIndex.load, lambda: op in self.ops(stack)) or OpIndex()
        paths = [folder + name + layout.REVOKED_SUFFIX for name in index.revoked if re.fullmatch(ID_PATTERN, name)]
        binaries = frozenset(filter(None, map(self._revoked_binary, paths)))
        records = tuple(record for record in index.records if not is_revoked(record.artifact, binaries))
        return index._replace(records=records, revoked_binaries=binaries)

    def _revoked_binary(self, revocation: str) -> str | None:
        """Return the name of the binary that a revocation withdraws. Its manifest tells it too, if that is left."""
        for path in (revocation, layout.revoked_by(revocation)):
            if revocation not in self._binaries:
                with suppress(CorruptError, ForbiddenError, NewerFormatError):
                    data = self.storage.read(path) or b""
                    with document.reading(data, path, layout.format_at(path)) as fields:
                        self._binaries[revocation] = binary_name(Record.parse(fields).artifact)
        return self._binaries.get(revocation)

    def hook_wheels(self) -> list[Wheel]:
        """Return the builds of dsprebuild itself that the cache carries."""
        return self._load(layout.HOOK_INDEX, load_wheels, is_listed=lambda: not self.exists()) or []

    def hook_record(self, wheel: Wheel) -> document.Document:
        path = layout.hook(wheel)
        with document.reading(self.storage.read(path) or document.dump(), self.storage.describe(path)) as fields:
            return fields

    def size_of(self, wheel: Wheel) -> int | None:
        return self.storage.size(layout.wheel(wheel))

    def download(self, wheel: Wheel, destination: Path | BytesIO) -> None:
        path, size = layout.wheel(wheel), wheel.content.size
        if isinstance(destination, Path):
            content = self.storage.save(path, destination, size) and content_of(destination)
        else:
            content = self.storage.download(path, destination, size) and content_of(destination.getvalue())
        if not content:
            problem = "is missing, although the index lists it"
        elif content.size != size:
            problem = f"is truncated: it has {content.size:,} of {size:,} bytes"
        elif content != wheel.content:
            problem = "was altered: its hash is not the one in its manifest"
        else:
            return
        raise CorruptError(f"{self.storage.describe(path)} {problem}.", fix=RUN_VERIFY)

    def _load(self, path: str, load: Callable[[bytes, str], T], is_listed: Callable[[], bool]) -> T | None:
        """A bucket that may not be listed answers 403 for a missing key. `is_listed` tells if it should exist."""
        if self._must_be_closed:
            self.storage.require_closed()
            self._must_be_closed = False
        try:
            data = self.storage.read(path)
        except ForbiddenError:
            if not self.storage.is_remote or is_listed():
                raise
            return None
        return None if data is None else load(data, self.storage.describe(path))
