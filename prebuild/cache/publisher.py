"""Write the wheel, then the manifest, then the indexes, so that a killed publisher leaves nothing that misleads."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from ..errors import CorruptError, DiskError, ForbiddenError, MissError, NewerFormatError
from ..model import document, trust
from ..model.wheel import Record, Wheel
from ..node.hashing import content_of
from . import layout
from .contents import wheel_metadata
from .indexer import OpIndexer, read_derived, read_record, refresh_hook, refresh_ops, refresh_stacks
from .marks import Adding, Mark, read_marks
from .reader import Cache
from .storage.base import Payload, Storage
from .storage.directory import make_misses_folder
from .vouching import hook_message


class IndexFullError(CorruptError):
    """An op's index has no room for another record."""


def describe_wheel(file: Path) -> Wheel:
    return Wheel(file.name, content_of(file), content_of(wheel_metadata(file)))


def put_file(storage: Storage, path: str, payload: Payload) -> bool:
    """Store a wheel or its metadata. Return False if it was there, which a server checks by itself.

    The path holds the wheel's digest, so other bytes at it are damage, such as an interrupted transfer leaves.
    """
    if (is_new := storage.create(path, payload)) or storage.is_managed:
        return is_new
    content = content_of(payload)
    with tempfile.NamedTemporaryFile(prefix="dsprebuild-") as copy, suppress(CorruptError):
        if storage.save(path, Path(copy.name), content.size) and content_of(Path(copy.name)) == content:
            return False
    storage.write(path, payload if isinstance(payload, bytes) else payload.read_bytes())
    return True


class Publisher:
    """Every step can be repeated, so running it again finishes what a killed publisher began."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._storage = cache.storage

    def prepare(self) -> None:
        """Make sure that the cache exists, has our format and takes our writes, and index what others left undone."""
        self._cache.exists()
        self._storage.create(layout.MARKER, document.dump())
        make_misses_folder(self._storage)
        for mark in () if self._storage.is_managed else read_marks(self._storage):
            self.finish(mark)

    def publish(self, record: Record, file: Path | None = None) -> bool:
        """List an artifact, and return whether it is new. Without `file`, its wheel must be in the cache already."""
        path, data = layout.manifest(record.artifact), document.dump(**record.to_json())
        if not self._storage.is_managed:
            self._require_room(record, data)
        with self._turn(record.artifact.id, layout.indexes_of(record), path, partial(self.reindex, record)) as turn:
            self._provide(record.wheel, file, turn)
            return self._storage.create(path, data)

    def revoke(self, record: Record) -> bool:
        """Withdraw an artifact for good, and delete its wheel. Return False if it was withdrawn before."""
        try:
            is_new = self._add_revocation(record)
        except DiskError:  # Deleting needs no room, and makes some.
            self._delete_wheel(record.wheel)
            return self._add_revocation(record)
        self._delete_wheel(record.wheel)
        return is_new

    def _delete_wheel(self, wheel: Wheel) -> None:
        """Neither a pinned URL nor the loss of the revocation can then bring it back. A server does this by itself."""
        for path in (layout.wheel(wheel), layout.wheel_metadata(wheel)):
            if not (self._storage.is_managed or self._storage.is_linked(path)):
                with suppress(ForbiddenError):  # A bucket's publisher may lack the right, and `gc` has it.
                    self._storage.delete(path)

    def _add_revocation(self, record: Record) -> bool:
        path = layout.revocation(record.artifact)
        with self._turn(record.artifact.id, layout.indexes_of(record), path, partial(self.reindex, record)):
            return self._storage.create(path, document.dump(**record.to_json()))

    def publish_hook(self, file: Path, signing_key: bytes | None = None) -> None:
        wheel = describe_wheel(file)
        signatures = trust.signatures_on(hook_message(wheel), signing_key)
        self.add_hook(wheel, {"published": time.time(), "signatures": signatures}, file)

    def add_hook(self, wheel: Wheel, fields: Mapping[str, object], file: Path | None = None) -> bool:
        """List a wheel of dsprebuild itself with these further fields in its record, and return whether it is new."""
        path = layout.hook(wheel)
        with self._turn(wheel.version, [*layout.HOOK_INDEXES], path, partial(refresh_hook, self._storage)) as turn:
            self._provide(wheel, file, turn)
            return self._storage.create(path, document.dump(**{"wheel": wheel.to_json(), **fields}))

    def reindex(self, record: Record) -> None:
        """Update every index that lists this artifact, or did."""
        artifact = record.artifact
        indexer = OpIndexer(self._storage, artifact.stack.key, artifact.op, reread=layout.manifest(artifact))
        index = indexer.refresh(layout.page_of(record.wheel.filename))
        if artifact.id not in index.revoked and artifact not in index.artifacts:
            # Either a rival took the index's last room, or a manifest that cannot be read was in the way.
            read_record(self._storage, layout.manifest(artifact))
            raise _index_full(record)

    def finish(self, mark: Mark) -> None:
        """Index what a mark adds. The mark stays, since its publisher may be alive. `gc` removes old ones."""
        storage = self._storage
        with suppress(CorruptError, NewerFormatError):
            if mark.adds.startswith(layout.HOOKS):
                refresh_hook(storage)
            elif mark.adds and storage.read(mark.adds) is not None:
                turn = Adding(storage, "index", sorted(mark.updates), adds=mark.adds)
                with turn, suppress(CorruptError, NewerFormatError):
                    if record := read_record(storage, mark.adds):
                        self.reindex(record)
                        # On a store that ignores conditions, its last write may have dropped the names of others.
                        refresh_ops(storage, record.artifact.stack.key)
                        refresh_stacks(storage, layout.root_of(record.artifact.stack.key))

    @contextmanager
    def _turn(self, name: str, updates: list[str], path: str, reindex: Callable[[], None]) -> Iterator[Adding | None]:
        """Take a turn to add `path`, and update the indexes before it ends. A server does both by itself."""
        with nullcontext() if self._storage.is_managed else Adding(self._storage, name, updates, adds=path) as turn:
            yield turn
            if turn:
                reindex()

    def _provide(self, wheel: Wheel, file: Path | None, turn: Adding | None) -> None:
        """Upload a wheel, or check that it is still there: one from before the turn may have been removed."""
        path, metadata = layout.wheel(wheel), layout.wheel_metadata(wheel)
        if file:
            put_file(self._storage, path, file)
            put_file(self._storage, metadata, wheel_metadata(file))
        elif turn and not {path, metadata} <= set(self._storage.paths(layout.wheel_folder(wheel))):
            turn.end()
            raise MissError(f"{path} is not in the cache, perhaps because `gc` just removed it.", fix="Publish again.")
        if turn:
            turn.keep()

    def _require_room(self, record: Record, data: bytes) -> None:
        index = read_derived(self._storage, layout.op_index(record.artifact.stack.key, record.artifact.op)) or b""
        is_full = len(index) + len(data) > document.MAX_BYTES
        if is_full and self._storage.read(layout.manifest(record.artifact)) is None:
            raise _index_full(record)


def _index_full(record: Record) -> IndexFullError:
    cause = f"{record.artifact} cannot be listed, since its op's index would pass {document.MAX_BYTES:,} bytes."
    return IndexFullError(cause, fix="Make room with `dsprebuild gc` or `dsprebuild revoke`.")
