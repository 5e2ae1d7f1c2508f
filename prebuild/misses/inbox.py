"""Keep the reports of misses in a cache.

A bucket has a fixed number of slots, `misses/NNN.json`, and a directory has as many for each user, so no flood of
reports makes it grow. Each report has a few slots that it may take. It adds to the one that holds the same miss, or
else takes a free one, or else the one that has gone longest without a report. Writers take no lock, so reports at one
moment may count as one.
"""

from __future__ import annotations

import os
import re
import shlex
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..cache.storage.base import Entry, Storage
from ..cache.storage.directory import MISSES, pinned
from ..cache.storage.watch import progress
from ..errors import CorruptError, ForbiddenError, NewerFormatError, UsageError
from ..files import draft_beside, replacing
from ..model import document
from .report import MAX_BYTES, MissReport

if TYPE_CHECKING:
    from ..cache.storage.http import HttpStorage

ROUTE = "misses"  # of a server
SLOTS = 512
LIFETIME_SECONDS = 14 * 86400
MOST_SERVED = 2 * SLOTS  # reports in a server's answer
_EXTENSION_SLOTS = range(SLOTS * 3 // 4, SLOTS)  # Each edit is a new miss, which must not push out those of other ops.
_OTHER_SLOTS = range(_EXTENSION_SLOTS.start)
_SLOTS_OF_A_REPORT = 4
_MOST_LISTED = 200 * SLOTS  # Whoever may report may also store any number of other files there.
_SLOT = re.compile(rf"{MISSES}[01][0-9a-f]{{2}}(-[0-9]{{1,10}})?\.json")
_DRAFT = re.compile(rf"{MISSES}\.[0-9a-f]{{3}}(-[0-9]{{1,10}})?\.json\.[0-9a-f]{{16}}")
_SETTLED_SECONDS = 60  # After this long, a file's time and size show whether it has changed.
_UNREADABLE = (CorruptError, NewerFormatError, ForbiddenError)


def open_inbox(storage: Storage) -> Inbox:
    if storage.is_managed:
        return _ServerInbox(cast("HttpStorage", storage))
    return _BucketInbox(storage) if storage.is_remote else _DirectoryInbox(storage)


class Inbox(ABC):
    @abstractmethod
    def add(self, report: MissReport) -> None:
        """A directory takes the report if it has the folder for that."""

    @abstractmethod
    def reports(self) -> list[MissReport]:
        """Return one report for each miss that has not expired, the most wanted first."""

    def sweep(self) -> None:  # noqa: B027 (A server sweeps by itself.)
        """Remove what is expired or is no report."""

    def strays(self) -> list[str]:
        """Return what users have put among the reports, the largest first."""
        return []

    def how_to_open(self) -> str:
        """Return how to let the cache's readers report, if they are known to be unable to."""
        return ""

    def open_to_readers(self) -> bool:
        """Let the cache's readers report, and return whether that took a change."""
        return False


class _ServerInbox(Inbox):
    def __init__(self, storage: HttpStorage) -> None:
        self._storage = storage

    def add(self, report: MissReport) -> None:
        self._storage.post(ROUTE, report.dump())

    def reports(self) -> list[MissReport]:
        if (data := self._storage.read(ROUTE, (MOST_SERVED + 1) * MAX_BYTES)) is None:
            raise UsageError(
                f"The server at {self._storage.location} keeps no reports of misses.",
                fix="Upgrade its dsprebuild, or give --cache the directory or bucket behind it.",
            )
        reports = []
        with document.reading(data, self._storage.describe(ROUTE)) as fields:
            for each in document.typed(fields["misses"], list):
                with suppress(*_UNREADABLE):
                    reports.append(MissReport.load(document.canonical(each), ROUTE))
        return _merged(reports)


class _BucketInbox(Inbox):
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._known: dict[Entry, MissReport | None] = {}

    def add(self, report: MissReport) -> None:
        others = []
        for path in self._slots_of(report):
            held = self._load(path)
            if held and held.key != report.key:
                others.append((held.last, path))
            elif self._put(path, report.plus(held).dump()):
                return
        # Where another user has taken this one's names, a name that nobody can foresee is left.
        last_resort = f"{MISSES}000-{int.from_bytes(os.urandom(4), 'big')}.json"
        if not any(self._put(path, report.dump()) for path in [*(path for _, path in sorted(others)), last_resort]):
            raise ForbiddenError(f"This user may not write to {self._storage.describe(MISSES)}.")

    def reports(self) -> list[MissReport]:
        return _merged(filter(None, self._contents().values()))

    def sweep(self) -> None:
        now = time.time()
        for entry, report in self._contents().items():
            if not report and (_SLOT.fullmatch(entry.path) or now - entry.modified > _SETTLED_SECONDS):
                with suppress(ForbiddenError):
                    self._storage.delete(entry.path)

    def _contents(self) -> dict[Entry, MissReport | None]:
        now, known = time.time(), self._known

        def report_in(entry: Entry) -> MissReport | None:
            if not _SLOT.fullmatch(entry.path) or now - entry.modified > LIFETIME_SECONDS:
                return None
            if entry in known:
                return known[entry]
            report = self._load(entry.path)
            # The storage's own time keeps a report from claiming the future. S3 rounds that time down.
            return report and report._replace(last=min(report.last, entry.modified + 1))

        entries = [entry for entry in self._entries() if _is_ours(entry.path)]
        contents = dict(zip(entries, self._storage.for_each(report_in, entries)))
        self._known = {entry: each for entry, each in contents.items() if now - entry.modified > _SETTLED_SECONDS}
        return contents

    def _load(self, path: str) -> MissReport | None:
        """Return the report in a slot, or None. A bucket that may not be listed answers 403 for a free slot."""
        with suppress(*_UNREADABLE):
            report = MissReport.load(self._read(path) or b"", path)
            return report if time.time() - report.last < LIFETIME_SECONDS else None
        return None

    def _slots_of(self, report: MissReport) -> Iterator[str]:
        slots = _EXTENSION_SLOTS if report.is_extension else _OTHER_SLOTS
        for number in range(_SLOTS_OF_A_REPORT):
            yield self._slot(slots[int(document.fingerprint([report.key, number]), 16) % len(slots)])

    def _slot(self, number: int) -> str:
        return f"{MISSES}{number:03x}.json"

    def _entries(self) -> Iterable[Entry]:
        return self._storage.files(MISSES)

    def _read(self, path: str) -> bytes | None:
        return self._storage.read(path, MAX_BYTES)

    def _put(self, path: str, data: bytes) -> bool:
        self._storage.write(path, data)
        return True


class _DirectoryInbox(_BucketInbox):
    """Like /tmp, the folder lets nobody replace another's files, so its owner may open it to all users.

    Root's prologs write there too, so no link in it is followed, and only regular files are read.
    """

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._root = Path(storage.location)
        self._folder = self._root / MISSES

    def strays(self) -> list[str]:
        def look() -> list[str]:
            sizes = {path: found.st_size for path, found in self._listing() if not _is_report_file(path, found)}
            return sorted(sizes, key=sizes.__getitem__, reverse=True)

        return [] if self._storage.is_linked(MISSES) else self._storage.batched(MISSES, look)

    def how_to_open(self) -> str:
        def is_closed() -> bool:
            readers = self._root.stat().st_mode & 0o044
            return bool(readers >> 1 & ~self._folder.stat().st_mode)

        with suppress(ForbiddenError):
            if self._storage.batched(MISSES, is_closed):
                command = shlex.join(["chmod", "a+w", str(self._folder)])
                return f"Only those who may publish can report misses. To let every reader report, run `{command}`."
        return ""

    def open_to_readers(self) -> bool:
        if not self.how_to_open():
            return False
        with suppress(OSError), pinned(self._folder) as folder:  # Only its owner can.
            folder.chmod(folder.stat().st_mode | stat.S_ISVTX | (self._root.stat().st_mode & 0o044) >> 1)
        return not self.how_to_open()

    def sweep(self) -> None:
        if not self._storage.is_linked(MISSES):
            super().sweep()

    def _slot(self, number: int) -> str:
        return f"{MISSES}{number:03x}-{os.geteuid()}.json"

    def _listing(self, is_wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, os.stat_result]]:
        paths = []
        with suppress(FileNotFoundError), os.scandir(self._folder) as items:
            paths = [MISSES + item.name for item in islice(items, _MOST_LISTED)]
        if len(paths) == _MOST_LISTED:  # Other files crowd the folder, so this user's slots are asked for by name.
            paths += map(self._slot, range(SLOTS))
        for path in filter(is_wanted, set(paths)):
            progress()
            with suppress(FileNotFoundError):
                yield path, os.lstat(f"{self._root}/{path}")

    def _entries(self) -> Iterable[Entry]:
        def look() -> list[Entry]:
            # A file's owner can set its mtime ahead, so that it would never expire, but not its ctime.
            found = self._listing(_is_ours)
            return [Entry(path, each.st_size, min(each.st_mtime, each.st_ctime)) for path, each in found]

        return [] if self._storage.is_linked(MISSES) else self._storage.batched(MISSES, look)

    def _read(self, path: str) -> bytes | None:
        def read() -> bytes | None:
            with suppress(OSError):
                descriptor = os.open(self._root / path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    found = os.fstat(descriptor)
                    if stat.S_ISREG(found.st_mode) and found.st_size <= MAX_BYTES:
                        return os.read(descriptor, MAX_BYTES)
                finally:
                    os.close(descriptor)
            return None

        return self._storage.batched(MISSES, read)

    def _put(self, path: str, data: bytes) -> bool:
        def put() -> bool:
            with pinned(self._folder) as folder:
                file = folder / Path(path).name
                try:
                    with replacing(file, draft_beside(file), 0o644) as stream:
                        stream.write(data)
                except (IsADirectoryError, PermissionError):  # The slot is another user's, or the folder is closed.
                    return False
            return True

        return self._storage.batched(MISSES, put)


def _is_ours(path: str) -> bool:
    return bool(_SLOT.fullmatch(path) or _DRAFT.fullmatch(path))


def _is_report_file(path: str, found: os.stat_result) -> bool:
    return _is_ours(path) and stat.S_ISREG(found.st_mode) and found.st_size <= MAX_BYTES


def _merged(reports: Iterable[MissReport]) -> list[MissReport]:
    """Add up the reports of each miss, which may have several slots: in a directory, one for each user."""
    by_key: dict[str, MissReport] = {}
    for report in sorted(reports, key=lambda report: report.last):
        by_key[report.key] = report.plus(by_key.get(report.key))
    return sorted(by_key.values(), key=lambda report: (report.times, report.last), reverse=True)
