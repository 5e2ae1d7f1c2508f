"""Cleaning a cache: manifest before index before wheel, so that nothing that is listed is ever missing."""

import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from ...errors import CorruptError, DiskError, UsageError
from ...model import document
from ...model.document import VERIFY_HINT
from ...model.wheel import WHEEL_PATTERN, Record, Wheel
from .. import layout
from ..reader import Cache
from ..storage.base import Entry, Storage
from ..storage.directory import DRAFT_PATTERN, DRAFTS
from .derived import rebuild_derived
from .inventory import Inventory, require_cache, take_inventory
from .retention import GRACE_SECONDS, Candidate, Cleaning, Limits, Removal, choose

_WHEEL_FILE = re.compile(rf"{layout.WHEELS}[0-9a-f]{{16}}/({WHEEL_PATTERN})(\.metadata)?")
# Only names that we write: a cache's folder may also hold its users' files.
_WORK_IN_PROGRESS = [
    (DRAFTS, DRAFT_PATTERN, "abandoned draft"),
    (layout.PENDING, rf"{layout.PENDING}([0-9a-f]{{20}}|gc|\d[a-z0-9.]*\+h[0-9a-f]+)\.json", "abandoned mark"),
    (layout.BUILDS, rf"{layout.BUILDS}\w+-[0-9a-f]{{20}}/\d+\.json", "old build lease"),
]


def clean_cache(cache: Cache, limits: Limits, in_use: Collection[str] = (), *, delete: bool = False) -> Cleaning:
    """`in_use` holds the ids of artifacts to spare. Revocations and dsprebuild's own wheels always stay."""
    require_cache(cache)
    storage, now = cache.storage, time.time()
    # In the order in which a publisher writes, so that whatever one does meanwhile, its wheel has an owner.
    wheels = {entry.path: entry for entry in storage.files(layout.WHEELS)}
    in_flight = _in_flight(storage, now)
    published = {entry.path: entry.modified for entry in storage.files(layout.MANIFESTS)}
    inventory = take_inventory(cache)
    if inventory.unreadable:
        raise CorruptError(
            f"{inventory.unreadable[0].removesuffix(VERIFY_HINT).strip()} Nothing was removed, since the wheel of an "
            f"unreadable manifest would look abandoned. {VERIFY_HINT}"
        )

    def candidate(record: Record) -> Candidate:
        artifact, when = record.artifact, published.get(layout.manifest(record.artifact))
        is_spared = when is None or artifact.id in in_use or artifact.id in in_flight
        return Candidate(artifact, _size(record.wheel), when or now, is_spared)

    candidates = list(map(candidate, inventory.records))
    reasons = choose(candidates, limits, now)
    reasons |= {
        record.artifact.id: "revoked"
        for record in inventory.revoked
        if layout.manifest(record.artifact) in published or not wheels.keys().isdisjoint(_files(record.wheel))
    }
    doomed = [record for record in inventory.records + inventory.revoked if record.artifact.id in reasons]
    _refuse_links(storage, doomed)
    orphans = list(_orphans(wheels, inventory, in_flight, now))
    _refuse_listed(cache, {orphan.what for orphan in orphans})
    litter = [removal for removal in (*orphans, *_abandoned(storage, now)) if not storage.is_linked(removal.what)]
    if delete:
        _remove(cache, doomed, [removal.what for removal in litter])
    removals = [Removal(str(each.artifact), _size(each.wheel), reasons[each.artifact.id]) for each in doomed]
    return Cleaning(str(cache), removals + litter, [each for each in candidates if each.artifact.id not in reasons])


def _refuse_links(storage: Storage, doomed: list[Record]) -> None:
    for path in (layout.wheel(record.wheel) for record in doomed):
        if storage.is_linked(path):
            raise UsageError(
                f"{storage.describe(path)} is reached through a symbolic link, and `gc` follows none. Nothing was "
                "removed. Put what the link leads to in its place, or mount it there."
            )


def _refuse_listed(cache: Cache, orphans: set[str]) -> None:
    """Unless a `gc` was cut off, an index that lists a wheel with no manifest means that manifests were lost."""
    if not orphans or cache.storage.read(layout.CLEANING):
        return
    for record in cache.records():
        if layout.wheel(record.wheel) in orphans:
            raise CorruptError(
                f"Nodes still get {record.artifact}, but its manifest is gone. Nothing was removed. "
                "`dsprebuild verify --repair` restores it."
            )


def _in_flight(storage: Storage, now: float) -> set[str]:
    """The ids and hook versions that someone is publishing."""
    marks = [entry.path for entry in storage.files(layout.PENDING) if now - entry.modified < GRACE_SECONDS]
    return {path.removeprefix(layout.PENDING).removesuffix(".json") for path in marks}


def _orphans(wheels: dict[str, Entry], inventory: Inventory, in_flight: set[str], now: float) -> Iterator[Removal]:
    known = [record.wheel for record in inventory.records + inventory.revoked] + inventory.hooks
    owned = {path for wheel in known for path in _files(wheel)}
    for path, entry in wheels.items():
        is_old = now - entry.modified >= GRACE_SECONDS
        if is_old and path not in owned and _WHEEL_FILE.fullmatch(path) and _name_in_marks(path) not in in_flight:
            yield Removal(path, entry.size, "no manifest")


def _abandoned(storage: Storage, now: float) -> Iterator[Removal]:
    for folder, pattern, reason in _WORK_IN_PROGRESS:
        for entry in storage.files(folder):
            if now - entry.modified >= GRACE_SECONDS and re.fullmatch(pattern, entry.path):
                yield Removal(entry.path, entry.size, reason)


def _remove(cache: Cache, doomed: list[Record], litter: list[str]) -> None:
    if not doomed and not litter:
        return
    storage, files = cache.storage, [path for record in doomed for path in _files(record.wheel)] + litter
    updates = sorted({path for record in doomed for path in layout.indexes_of(record)})
    with suppress(DiskError):
        storage.write(layout.CLEANING, document.dump(updates=updates))
    for record in doomed:
        storage.delete(layout.manifest(record.artifact))
    try:
        rebuild_derived(cache)  # which also finishes the work of the publishers whose marks are about to go
    except DiskError:  # a full disk has no room for the new indexes until the wheels are gone
        _delete_unless_needed(cache, files)
        rebuild_derived(cache)
    else:
        _delete_unless_needed(cache, files)
    storage.delete(layout.CLEANING)


def _delete_unless_needed(cache: Cache, paths: list[str]) -> None:
    """Someone may be publishing the same wheel again, and counts on the file that it found in place."""
    in_flight, inventory = _in_flight(cache.storage, time.time()), take_inventory(cache)
    wheels = [record.wheel for record in inventory.records] + inventory.hooks
    needed = {path for wheel in wheels for path in _files(wheel)}
    for path in paths:
        if path not in needed and not (path.startswith(layout.WHEELS) and _name_in_marks(path) in in_flight):
            cache.storage.delete(path)


def _files(wheel: Wheel) -> tuple[str, str]:
    return layout.wheel(wheel), layout.wheel_metadata(wheel)


def _size(wheel: Wheel) -> int:
    return wheel.content.size + wheel.metadata.size


def _name_in_marks(wheel_path: str) -> str:
    """An op's id, which is in its version, or the whole version of the hook."""
    return wheel_path.split("-")[1].removeprefix("1+h")
