"""Writing to a cache: wheel before manifest before index, so that a kill leaves nothing that misleads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..model import document
from ..model.wheel import Record, Wheel
from . import layout
from .contents import content_of, wheel_metadata
from .indexer import Indexer
from .reader import Cache


def describe_wheel(file: Path) -> Wheel:
    return Wheel(file.name, content_of(file), content_of(wheel_metadata(file)))


class Publisher:
    """Every step can be repeated, so running it again finishes what a killed publisher began."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._storage = cache.storage

    def prepare(self) -> None:
        """Make sure that the cache exists, has our format and takes our writes."""
        self._cache.exists()
        self._storage.create(layout.MARKER, document.dump())

    def publish(self, record: Record, file: Path) -> None:
        self._upload(record.wheel, file)
        self.add_record(record)

    def publish_hook(self, file: Path) -> None:
        """Add a wheel of dsprebuild itself."""
        wheel = describe_wheel(file)
        self._upload(wheel, file)
        self.add_hook(wheel)

    def add_record(self, record: Record) -> bool:
        """List an artifact whose wheel is in place. False if it was listed before."""
        with self._pending(record.artifact.id):
            is_new = self._storage.create(layout.manifest(record.artifact), document.dump(**record.to_json()))
            self.reindex(record)
        return is_new

    def add_hook(self, wheel: Wheel) -> bool:
        with self._pending(wheel.version):
            is_new = self._storage.create(layout.hook(wheel), document.dump(wheel=wheel.to_json()))
            if not self._storage.is_managed:
                Indexer(self._storage).refresh_hook()
        return is_new

    def revoke(self, record: Record) -> bool:
        """Withdraw an artifact for good. False if it was withdrawn before."""
        with self._pending(record.artifact.id):
            is_new = self._storage.create(layout.revocation(record.artifact), document.dump(**record.to_json()))
            self.reindex(record)
        return is_new

    def reindex(self, record: Record) -> None:
        """Update every index that lists this artifact, or did."""
        if not self._storage.is_managed:
            artifact = record.artifact
            Indexer(self._storage).refresh_op(artifact.environment.key, artifact.op, record.wheel.project)

    def _upload(self, wheel: Wheel, file: Path) -> None:
        self._storage.create(layout.wheel(wheel), file)
        self._storage.create(layout.wheel_metadata(wheel), wheel_metadata(file))

    @contextmanager
    def _pending(self, name: str) -> Iterator[None]:
        """The mark lets `verify` tell an unfinished publisher from a damaged index."""
        if self._storage.is_managed:
            yield
            return
        self._storage.write(layout.pending(name), document.dump())
        yield
        self._storage.delete(layout.pending(name))
