"""Writing to a cache: wheel before manifest before index, so that a kill leaves nothing that misleads."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import CorruptError
from ..model import document
from ..model.wheel import HOOK_PROJECT, Record, Wheel
from . import layout
from .contents import content_of, wheel_metadata
from .indexer import Indexer, read_record
from .reader import Cache

_HOOK_INDEXES = [layout.HOOK_INDEX, layout.page(HOOK_PROJECT)]


def describe_wheel(file: Path) -> Wheel:
    return Wheel(file.name, content_of(file), content_of(wheel_metadata(file)))


class Publisher:
    """Every step can be repeated, so running it again finishes what a killed publisher began."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._storage = cache.storage

    def prepare(self) -> None:
        """Make sure that the cache exists, has our format and takes our writes, and index what others left undone."""
        self._cache.exists()
        self._storage.create(layout.MARKER, document.dump())
        for mark in () if self._storage.is_managed else self._storage.files(layout.PENDING):
            with suppress(CorruptError):
                self._finish(mark.path)

    def publish(self, record: Record, file: Path) -> None:
        self._enter(layout.manifest(record.artifact), record, file)

    def publish_hook(self, file: Path) -> None:
        """Add a wheel of dsprebuild itself."""
        self._enter_hook(describe_wheel(file), file)

    def add_record(self, record: Record) -> bool:
        """List an artifact whose wheel is in place. False if it was listed before."""
        return self._enter(layout.manifest(record.artifact), record)

    def add_hook(self, wheel: Wheel) -> bool:
        return self._enter_hook(wheel)

    def revoke(self, record: Record) -> bool:
        """Withdraw an artifact for good. False if it was withdrawn before."""
        return self._enter(layout.revocation(record.artifact), record)

    def reindex(self, record: Record) -> None:
        """Update every index that lists this artifact, or did."""
        if not self._storage.is_managed:
            artifact = record.artifact
            Indexer(self._storage).refresh_op(artifact.environment.key, artifact.op, record.wheel.project)

    def _enter(self, path: str, record: Record, file: Path | None = None) -> bool:
        with self._pending(record.artifact.id, path, layout.indexes_of(record)):
            if file:
                self._upload(record.wheel, file)
            is_new = self._storage.create(path, document.dump(**record.to_json()))
            self.reindex(record)
        return is_new

    def _enter_hook(self, wheel: Wheel, file: Path | None = None) -> bool:
        with self._pending(wheel.version, layout.hook(wheel), _HOOK_INDEXES):
            if file:
                self._upload(wheel, file)
            is_new = self._storage.create(layout.hook(wheel), document.dump(wheel=wheel.to_json()))
            if not self._storage.is_managed:
                Indexer(self._storage).refresh_hook()
        return is_new

    def _upload(self, wheel: Wheel, file: Path) -> None:
        self._storage.create(layout.wheel(wheel), file)
        self._storage.create(layout.wheel_metadata(wheel), wheel_metadata(file))

    def _finish(self, mark: str) -> None:
        """The mark stays, since its publisher may be alive. `gc` removes old ones."""
        with document.reading(self._storage.read(mark) or b"", mark) as fields:
            path = document.matching(fields["adds"], r"(manifests|hook)(/\w[\w.+-]*)+")
        indexer = Indexer(self._storage)
        if path.startswith(layout.HOOKS):
            indexer.refresh_hook()
        elif record := read_record(self._storage, path):
            self.reindex(record)
            # On a store that ignores conditions, its last write may have dropped the names of others.
            environment = record.artifact.environment.key
            indexer.refresh_names(layout.ops_index(environment), f"{layout.MANIFESTS}{environment}/")
            indexer.refresh_names(layout.ENVIRONMENTS_INDEX, layout.MANIFESTS)

    @contextmanager
    def _pending(self, name: str, adds: str, updates: list[str]) -> Iterator[None]:
        """The mark lets `verify` tell an unfinished publisher from a damaged index, and keeps `gc` off the wheel."""
        if self._storage.is_managed:
            yield
            return
        self._storage.write(layout.pending(name), document.dump(adds=adds, updates=updates))
        yield
        self._storage.delete(layout.pending(name))
