"""Checking a whole cache: manifests, signatures, wheels, metadata files, indexes and pages."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...errors import CorruptError, ForbiddenError, UntrustedError, UsageError
from ...model import document, trust
from ...model.document import VERIFY_HINT
from ...model.wheel import Record, Wheel
from .. import layout
from ..contents import check_wheel, content_of, wheel_metadata
from ..indexer import read_record
from ..reader import Cache
from .derived import Stale, being_updated, rebuild_derived, restore_records, stale_files
from .inventory import Inventory, for_each, require_cache, take_inventory

_REPAIR_HINT = "`dsprebuild verify --repair` rebuilds it."
_MANIFEST_HINT = (
    "`dsprebuild verify --repair` restores it if another file repeats it; if not, restore it from a copy. "
    "Deleting a manifest drops its artifact, and deleting a revocation brings one back."
)


class Report(NamedTuple):
    artifacts: int
    problems: list[str]
    notes: list[str]  # no failure
    repaired: list[str]


def require_trust(record: Record, trusted_keys: Collection[bytes]) -> None:
    if reason := trust.distrust(record.artifact, trusted_keys):
        raise UntrustedError(
            f"{record.artifact} is refused: {reason}. Add its signer's key to DSPREBUILD_TRUSTED_KEYS, or revoke it."
        )


@contextmanager
def downloaded(cache: Cache, wheel: Wheel) -> Iterator[Path]:
    """A wheel whose hash and METADATA were checked."""
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as folder:
        cache.download(wheel, file := Path(folder, wheel.filename))
        if content_of(wheel_metadata(file)) != wheel.metadata:
            raise CorruptError(f"The METADATA of {wheel.filename} is not what its manifest says. {VERIFY_HINT}")
        yield file


class Verifier:
    def __init__(self, cache: Cache, trusted_keys: Collection[bytes] = (), *, repair: bool = False) -> None:
        if repair and cache.storage.is_managed:
            raise UsageError(f"A cache cannot be repaired over HTTP. Give --cache the folder or bucket behind {cache}.")
        self._cache = cache
        self._storage = cache.storage
        self._trusted_keys = trusted_keys
        self._repairs = repair
        self._problems: list[str] = []
        self._notes: list[str] = []
        self._repaired: list[str] = []

    def run(self, narrow: Callable[[Inventory], Inventory] = lambda everything: everything) -> Report:
        """`narrow` chooses the artifacts whose wheels are checked."""
        if self._repairs:
            self._restore_marker()
        require_cache(self._cache)
        if self._repairs:
            self._repaired += restore_records(self._cache)
        inventory = take_inventory(self._cache)
        records = narrow(inventory).records
        self._problems += [error.replace(VERIFY_HINT, _MANIFEST_HINT) for error in inventory.unreadable]
        for_each(self._storage, self._check_artifact, records)
        for_each(self._storage, self._check_hook, inventory.hooks)
        if self._repairs:
            self._repaired += rebuild_derived(self._cache)
        elif not self._storage.is_managed:
            self._check_derived(inventory)
        return Report(len(records), sorted(self._problems), sorted(self._notes), sorted(self._repaired))

    def _restore_marker(self) -> None:
        with suppress(CorruptError):
            if self._cache.exists():
                return
        if take_inventory(self._cache).records:  # so it is a cache, and of our format
            self._storage.write(layout.MARKER, document.dump())
            self._repaired.append(layout.MARKER)

    def _check_artifact(self, record: Record) -> None:
        artifact = record.artifact
        rebuilding = f"run `dsprebuild revoke {artifact.id}`, then build it again"
        noting = partial(self._noting, f"Delete it and `dsprebuild copy` it from another cache; or {rebuilding}.")
        with noting():
            require_trust(record, self._trusted_keys)
        with noting(), downloaded(self._cache, record.wheel) as file:
            check_wheel(file, artifact)
            self._check_metadata_file(record.wheel, file)
        if self._storage.is_managed:
            with self._noting(_MANIFEST_HINT):
                if read_record(self._storage, layout.manifest(artifact)) != record:
                    raise CorruptError(f"The index lists {artifact}, but its manifest is missing or differs.")
                self._check_link(record.wheel, artifact.id)

    def _check_hook(self, wheel: Wheel) -> None:
        cure = f"Delete it and {layout.hook(wheel)}, run `dsprebuild verify --repair`, then build anything."
        with self._noting(cure), downloaded(self._cache, wheel) as file:
            self._check_metadata_file(wheel, file)
            if self._storage.is_managed:
                self._check_link(wheel, wheel.version)

    def _check_metadata_file(self, wheel: Wheel, file: Path) -> None:
        path, expected = layout.wheel_metadata(wheel), wheel_metadata(file)
        if self._storage.read(path) == expected:
            return
        if not self._repairs:
            raise CorruptError(f"{self._storage.describe(path)} is missing or altered. {_REPAIR_HINT}")
        self._storage.write(path, expected)
        self._repaired.append(path)

    def _check_link(self, wheel: Wheel, mark: str) -> None:
        """Over HTTP, ask as pip does. A server may word its pages as it likes."""
        path = layout.page(wheel.project).removesuffix("index.html")
        if f"#sha256={wheel.content.sha256}".encode() in (self._storage.read(path) or b""):
            return
        problem = f"{self._storage.describe(path)} does not link to {wheel.filename}"
        with suppress(ForbiddenError):
            if self._storage.read(layout.pending(mark)):
                self._note_unfinished(problem)
                return
        raise CorruptError(f"{problem}. {_REPAIR_HINT}")

    def _check_derived(self, inventory: Inventory) -> None:
        if not (suspects := stale_files(self._cache, inventory)):
            return
        # Only what stays wrong in the same way, with no mark in between, can't be a publisher at work.
        unfinished = being_updated(self._storage)
        for stale in set(suspects).intersection(stale_files(self._cache, take_inventory(self._cache))):
            problem = f"{self._storage.describe(stale.path)} {_fault_of(stale)}"
            if stale.path in unfinished:
                self._note_unfinished(problem)
            else:
                self._problems.append(f"{problem}. {_REPAIR_HINT}")

    def _note_unfinished(self, problem: str) -> None:
        self._notes.append(f"{problem}, because a publisher has not finished. If it was killed, {_REPAIR_HINT}")

    @contextmanager
    def _noting(self, cure: str) -> Iterator[None]:
        """One file's fault is a finding. A cache that stops answering ends the check."""
        try:
            yield
        except (CorruptError, ForbiddenError, UntrustedError) as error:
            self._problems.append(str(error).replace(VERIFY_HINT, cure))


def _fault_of(stale: Stale) -> str:
    if stale.found is None:
        return "is missing"
    return "is left over" if stale.expected is None else "does not match the manifests"
