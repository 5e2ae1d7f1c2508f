"""Decide what `gc` removes from a cache. `removal.py` does the removing."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

from ...backports import removesuffix
from ...errors import CorruptError, UsageError
from ...model.document import RUN_VERIFY
from ...model.wheel import Record
from .. import layout
from ..indexer import derive_stacks, stored_index
from ..marks import BusyError, read_marks
from ..publisher import Publisher
from ..reader import Cache
from ..storage.base import Storage
from ..storage.directory import DRAFT_PATTERN, DRAFTS
from .derived import indexed_ops
from .inventory import Inventory, require_cache, stacks_in, take_hooks, take_inventory, wheel_files
from .removal import begun_removals, remove_artifacts, remove_orphans
from .retention import GRACE_SECONDS, Brief, Candidate, GcReport, Limits, Removal, choose

_WHEEL = re.compile(layout.WHEEL_PATTERN)
_MARK_NAME = r"([0-9a-f]{20}|gc|index|repair|\d[a-z0-9.]*\+(h[0-9a-f]+|site[a-z0-9.]+))(-[0-9a-f]{16})?"
# Only names that we write are matched, since a cache's folder may also hold its users' files.
_WORK_IN_PROGRESS = [
    (DRAFTS, DRAFT_PATTERN, "abandoned draft"),
    (layout.PENDING, rf"{layout.PENDING}{_MARK_NAME}\.json", "abandoned mark"),
    (layout.BUILDS, rf"{layout.BUILDS}\w+-[0-9a-f]{{20}}/\d+\.json", "old build lease"),
]


def clean_cache(cache: Cache, limits: Limits, in_use: Collection[str] = (), *, delete: bool = False) -> GcReport:
    """`in_use` holds the ids to spare, unless they are revoked. Revocations and dsprebuild's own wheels always stay."""
    require_cache(cache)
    plan = _Plan(cache, limits, in_use)
    if delete:
        plan.carry_out()
    return plan.report()


def used_since(storage: Storage, since: float) -> set[str]:
    """Return the ids of the artifacts that may have been downloaded since then. A cache sees no other use.

    A directory has its files' access times. A server also leaves a note, which works for a bucket and on `noatime` too.
    Either sign can lag by a day.
    """
    since -= layout.SECONDS_BETWEEN_NOTES
    wheels = wheel_files(storage)
    read = [each.path for each in wheels if each.accessed >= since and re.fullmatch(layout.WHEEL_PATTERN, each.path)]
    noted = [entry.path for entry in storage.files(layout.NOTES) if entry.modified >= since]
    return {*map(layout.owner_of, read), *map(layout.id_of, noted)}


class _Plan:
    """A plan knows each artifact and each stray file by the path of its wheel."""

    def __init__(self, cache: Cache, limits: Limits, in_use: Collection[str]) -> None:
        self._cache, self._storage, self._now = cache, cache.storage, time.time()
        self._marks = read_marks(self._storage)
        self._in_flight = {mark.name for mark in self._marks if self._now - mark.entry.modified < GRACE_SECONDS}
        self._begun = begun_removals(self._marks)
        _require_readable(hooks := take_hooks(cache, with_all_links=True))
        self._revoked: set[str] = set()
        self._held = dict(each for key in stacks_in(cache) for each in self._candidates_in(key))
        self._spared = {*in_use, *self._in_flight}
        self._reasons: dict[str, str] = {}
        reasons = choose(self._candidates(), limits, self._now)
        self._reasons = {wheel: why for wheel, held in self._held.items() if (why := reasons.get(held.artifact.id))}
        self._strays: dict[str, list[Removal]] = defaultdict(list)
        self._sort_wheels({layout.wheel(wheel) for wheel in hooks.hooks})
        self._refuse_links()
        self._spare_listed_strays()
        leftovers = [*_abandoned(self._storage, self._now), *self._needless_notes()]
        self._leftovers = [each for each in leftovers if not self._storage.is_linked(each.what)]

    def report(self) -> GcReport:
        going = [(self._held[wheel], reason) for wheel, reason in self._reasons.items()]
        removals = [Removal(str(held.artifact), held.size, reason) for held, reason in going]
        removals += [each for files in self._strays.values() for each in files] + self._leftovers
        return GcReport(str(self._cache), removals, self._candidates())

    def carry_out(self) -> None:
        """Remove what was planned. Whatever turns out to be in use is taken off the plan."""
        by_stack = defaultdict(list)
        for wheel in sorted({*self._reasons, *self._begun}):
            by_stack[layout.place_of(self._manifest_of(wheel))[0]].append(wheel)
        is_finished = [self._remove_from(*each) for each in sorted(by_stack.items())]
        if orphans := self._strays.keys() - self._begun.keys():
            with suppress(BusyError):
                orphans -= remove_orphans(self._storage, orphans)
            self._keep(orphans)
        marks = {mark.entry.path: mark for mark in self._marks}
        if not all(is_finished):  # The next `gc` needs to know what is left.
            self._leftovers = [
                each for each in self._leftovers if not (each.what in marks and marks[each.what].is_removers)
            ]
        for each in self._leftovers:
            if each.what in marks:
                Publisher(self._cache).finish(marks[each.what])
            self._storage.delete(each.what)

    def _remove_from(self, stack: str, wheels: list[str]) -> bool:
        chosen = {self._manifest_of(each): self._held[each].time for each in wheels if each in self._reasons}
        removes = {wheel: self._manifest_of(wheel) for wheel in wheels if not self._storage.is_linked(wheel)}
        try:
            removed = remove_artifacts(self._storage, stack, removes, chosen)
        except BusyError:
            self._keep(wheels)
            return False
        self._keep(set(wheels) - removed)
        return True

    def _keep(self, wheels: Collection[str]) -> None:
        for wheel in wheels:
            self._strays.pop(wheel, None)
            if self._reasons.pop(wheel, None):
                self._spared.add(self._held[wheel].artifact.id)

    def _manifest_of(self, wheel: str) -> str:
        if not (held := self._held.get(wheel)):
            return self._begun[wheel]
        return f"{layout.manifests(held.artifact.stack, held.artifact.op)}{held.artifact.id}.json"

    def _candidates(self) -> list[Candidate]:
        """Return the artifacts that are neither revoked nor chosen."""
        rest = (each for wheel, each in self._held.items() if wheel not in self._revoked and wheel not in self._reasons)
        return [each._replace(is_spared=True) if each.artifact.id in self._spared else each for each in rest]

    def _candidates_in(self, stack: str) -> Iterator[tuple[str, Candidate]]:
        """An artifact whose manifest was not there at first is new or half removed, and is marked as spared."""
        times = {entry.path: entry.modified for entry in self._storage.files(layout.manifests(stack))}
        _require_readable(inventory := take_inventory(self._cache, stack))
        self._revoked.update(layout.wheel(record.wheel) for record in inventory.revoked)
        for artifact, wheel in inventory.records + inventory.revoked:
            size, path = wheel.content.size + wheel.metadata.size, layout.manifest(artifact)
            published = times.get(path, self._now)
            yield layout.wheel(wheel), Candidate(Brief.of(artifact), size, published, path not in times)

    def _sort_wheels(self, hooks: set[str]) -> None:
        """Find the revoked artifacts of which something is left, and the wheels that have no manifest."""
        revoked = {wheel for wheel in self._revoked if not self._held[wheel].is_spared}
        for entry in wheel_files(self._storage):
            wheel = removesuffix(entry.path, layout.METADATA_SUFFIX)
            is_old = self._now - entry.modified >= GRACE_SECONDS
            if wheel in self._held:
                revoked |= self._revoked & {wheel}
            elif wheel in hooks or not _WHEEL.fullmatch(wheel) or layout.owner_of(wheel) in self._in_flight:
                continue
            elif (wheel in self._begun or is_old) and not self._storage.is_linked(entry.path):
                self._strays[wheel].append(Removal(entry.path, entry.size, "no manifest"))
        due = [wheel for wheel in sorted(revoked) if self._held[wheel].artifact.id not in self._in_flight]
        self._reasons.update(dict.fromkeys(due, "revoked"))

    def _needless_notes(self) -> Iterator[Removal]:
        held = {each.artifact.id for each in self._held.values()}
        for entry in self._storage.files(layout.NOTES):
            is_old = self._now - entry.modified >= GRACE_SECONDS
            if is_old and re.fullmatch(layout.NOTE_PATTERN, entry.path) and layout.id_of(entry.path) not in held:
                yield Removal(entry.path, entry.size, "note on a removed artifact")

    def _refuse_links(self) -> None:
        for path in filter(self._storage.is_linked, self._reasons):
            raise UsageError(
                f"{self._storage.describe(path)} is reached through a symbolic link, and `gc` follows none. Nothing "
                "was removed.",
                fix="Put what the link leads to in its place, or mount it there.",
            )

    def _spare_listed_strays(self) -> None:
        """The manifest of a wheel may be lost, and not removed. The indexes tell, unless an entry is damaged."""
        if not (orphans := self._strays.keys() - self._begun.keys()):
            return
        for stack in derive_stacks(self._storage, top=layout.INDEXES):
            for op in sorted(indexed_ops(self._storage, stack)):
                index = stored_index(self._storage, stack, op)
                if index.damaged:
                    self._keep(orphans)
                for record in index.records:
                    if layout.wheel(record.wheel) in orphans:
                        self._refuse_lost(record)
                        self._keep([layout.wheel(record.wheel)])

    def _refuse_lost(self, record: Record) -> None:
        """Raise if the manifest is lost. The order of the reads keeps another `gc`'s work from looking like a loss."""
        storage, artifact = self._storage, record.artifact
        if (
            storage.read(layout.manifest(artifact)) is None
            and layout.wheel(record.wheel) not in begun_removals(read_marks(storage))
            and record in stored_index(storage, artifact.stack.key, artifact.op).records
            and storage.read(layout.manifest(artifact)) is None
        ):
            raise CorruptError(
                f"Nodes still get {artifact}, but its manifest is gone. Nothing was removed.",
                fix="`dsprebuild verify --repair` restores it.",
            )


def _require_readable(inventory: Inventory) -> None:
    for error in inventory.unreadable:
        raise CorruptError(
            f"{error.cause} Nothing was removed, since the wheel of an unreadable manifest would look abandoned.",
            fix=error.fix or RUN_VERIFY,
        )


def _abandoned(storage: Storage, now: float) -> Iterator[Removal]:
    for folder, pattern, reason in _WORK_IN_PROGRESS:
        for entry in storage.files(folder):
            if now - entry.modified >= GRACE_SECONDS and re.fullmatch(pattern, entry.path):
                yield Removal(entry.path, entry.size, reason)
