"""Keep the reports of misses in a cache.

A directory or a bucket has a fixed number of slots, `misses/NNN.json`, so no flood of reports makes it grow. Each
report has a few slots that it may take. It adds to the one that holds the same miss, or else takes a free one, or
else the one that has gone longest without a report. Writers take no lock, so reports at one moment may count as one.
"""

from __future__ import annotations

import os
import re
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ...backports import is_relative_to
from ...errors import CorruptError, ForbiddenError, NewerFormatError, UsageError
from ...files import draft_beside, replacing
from ...model import document
from ..parallel import for_each
from ..storage.base import Entry, Storage
from ..storage.watch import progress
from .report import MAX_BYTES, MissReport

if TYPE_CHECKING:
    from ..storage.http import HttpStorage

FOLDER = "misses/"
ROUTE = "misses"  # of a server
SLOTS = 512
LIFETIME_SECONDS = 14 * 86400
_SLOTS_OF_A_REPORT = 4
_MOST_LISTED = 10 * SLOTS  # Whoever may report may also store any number of other files there.
_SLOT = re.compile(rf"{FOLDER}[01][0-9a-f]{{2}}\.json")
_DRAFT = re.compile(rf"{FOLDER}\.[0-9a-f]{{3}}\.json\.[0-9a-f]{{16}}")
_SETTLED_SECONDS = 60  # After this long, a file's time and size show whether it has changed.
_UNREADABLE = (CorruptError, NewerFormatError, ForbiddenError)


def open_inbox(storage: Storage) -> Inbox:
    if storage.is_managed:
        return _ServerInbox(cast("HttpStorage", storage))
    return _BucketInbox(storage) if storage.is_remote else _DirectoryInbox(storage)


class Inbox(ABC):
    @abstractmethod
    def add(self, report: MissReport, *, makes_cache: bool = False) -> None:
        """A directory takes the report if it has the folder for that. With `makes_cache`, both are made first."""

    @abstractmethod
    def reports(self) -> list[MissReport]:
        """Return one report for each miss that has not expired, the most wanted first."""

    def prepare(self) -> None:  # noqa: B027 (Only a directory needs it.)
        """Let everyone report who may read the cache."""

    def sweep(self) -> None:  # noqa: B027 (A server sweeps by itself.)
        """Remove what is expired or is no report."""


class _ServerInbox(Inbox):
    def __init__(self, storage: HttpStorage) -> None:
        self._storage = storage

    def add(self, report: MissReport, *, makes_cache: bool = False) -> None:
        self._storage.post(ROUTE, report.dump())

    def reports(self) -> list[MissReport]:
        if (data := self._storage.read(ROUTE, 2 * SLOTS * MAX_BYTES)) is None:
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

    def add(self, report: MissReport, *, makes_cache: bool = False) -> None:
        others = []
        for path in self._slots_of(report):
            held = self._load(path)
            if held and held.key != report.key:
                others.append((held.last, path))
            elif self._put(path, report.plus(held).dump()):
                return
        if not any(self._put(path, report.dump()) for _, path in sorted(others)):
            raise ForbiddenError(f"Other users' reports fill {self._storage.describe(FOLDER)}.")

    def reports(self) -> list[MissReport]:
        return _merged(filter(None, self._contents().values()))

    def sweep(self) -> None:
        """A quarter of the slots is kept free, since in a directory no user can take over another's."""
        contents, now = self._contents(), time.time()
        wanted = sorted(((each.times, each.last), entry) for entry, each in contents.items() if each)
        kept = {entry for _, entry in wanted[-SLOTS * 3 // 4 :]}
        for entry in contents.keys() - kept:
            if _SLOT.fullmatch(entry.path) or now - entry.modified > _SETTLED_SECONDS:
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
        contents = dict(zip(entries, for_each(self._storage, report_in, entries)))
        self._known = {entry: each for entry, each in contents.items() if now - entry.modified > _SETTLED_SECONDS}
        return contents

    def _load(self, path: str) -> MissReport | None:
        """A bucket that may not be listed answers 403 for a free slot."""
        with suppress(*_UNREADABLE):
            report = MissReport.load(self._read(path) or b"", path)
            return report if time.time() - report.last < LIFETIME_SECONDS else None
        return None

    def _slots_of(self, report: MissReport, writer: int = 0) -> Iterator[str]:
        for number in range(_SLOTS_OF_A_REPORT):
            yield _slot(int(document.fingerprint([report.key, writer, number]), 16) % SLOTS)

    def _entries(self) -> Iterable[Entry]:
        return self._storage.files(FOLDER)

    def _read(self, path: str) -> bytes | None:
        return self._storage.read(path, MAX_BYTES)

    def _put(self, path: str, data: bytes) -> bool:
        self._storage.write(path, data)
        return True


class _DirectoryInbox(_BucketInbox):
    """Like /tmp, the folder takes every user's files, and lets nobody replace another's.

    Root's prologs write there too, so no link in it is followed, and only regular files are read.
    """

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._root = Path(storage.location)
        self._folder = self._root / FOLDER

    def prepare(self) -> None:
        with suppress(ForbiddenError):
            self._storage.batched(FOLDER, self._make_folder)

    def add(self, report: MissReport, *, makes_cache: bool = False) -> None:
        if makes_cache:
            with suppress(ForbiddenError):
                self._storage.batched("", lambda: self._root.mkdir(exist_ok=True))
            self.prepare()
        super().add(report)

    def sweep(self) -> None:
        if not self._storage.is_linked(FOLDER):
            super().sweep()

    def _make_folder(self) -> None:
        """A folder that exists keeps the rights that its owner gave it. In a home, only its user may write."""
        root = self._root.stat()
        self._folder.mkdir(0o700)
        is_personal = is_relative_to(self._root, home := Path(os.path.expanduser("~"))) and home != home.parent
        readers_write = 0 if is_personal else (root.st_mode & 0o044) >> 1
        with self._pinned() as folder:
            with suppress(OSError):
                os.chown(folder, root.st_uid if os.geteuid() == 0 else -1, root.st_gid)
            folder.chmod(root.st_mode & 0o2777 | readers_write | stat.S_ISVTX)

    @contextmanager
    def _pinned(self) -> Iterator[Path]:
        """Yield a path to the folder that nobody can lead elsewhere by putting a link in its place."""
        descriptor = os.open(self._folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            yield Path(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)

    def _slots_of(self, report: MissReport, writer: int = 0) -> Iterator[str]:
        return super()._slots_of(report, os.geteuid())

    def _entries(self) -> Iterable[Entry]:
        def look() -> Iterator[Entry]:
            paths = []
            with suppress(FileNotFoundError), os.scandir(self._folder) as items:
                paths = [FOLDER + item.name for item in islice(items, _MOST_LISTED)]
            if len(paths) == _MOST_LISTED:  # Other files crowd the folder, so the slots are asked for by name.
                paths += map(_slot, range(SLOTS))
            for path in filter(_is_ours, set(paths)):
                progress()
                with suppress(FileNotFoundError):
                    found = os.lstat(self._root / path)
                    # A file's owner can set its mtime ahead, so that it would never expire, but not its ctime.
                    yield Entry(path, found.st_size, min(found.st_mtime, found.st_ctime))

        return [] if self._storage.is_linked(FOLDER) else self._storage.batched(FOLDER, lambda: list(look()))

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

        return self._storage.batched(FOLDER, read)

    def _put(self, path: str, data: bytes) -> bool:
        def put() -> bool:
            with self._pinned() as folder:
                file = folder / Path(path).name
                if not os.access(folder, os.W_OK):
                    raise ForbiddenError(f"This user may not write to {self._folder}.")
                try:
                    with replacing(file, draft_beside(file), 0o644) as stream:
                        stream.write(data)
                except (IsADirectoryError, PermissionError):  # The slot is another user's.
                    return False
            return True

        return self._storage.batched(FOLDER, put)


def _slot(number: int) -> str:
    return f"{FOLDER}{number:03x}.json"


def _is_ours(path: str) -> bool:
    return bool(_SLOT.fullmatch(path) or _DRAFT.fullmatch(path))


def _merged(reports: Iterable[MissReport]) -> list[MissReport]:
    """One miss may have several slots: in a directory, one for each user."""
    by_key: dict[str, MissReport] = {}
    for report in sorted(reports, key=lambda report: report.last):
        by_key[report.key] = report.plus(by_key.get(report.key))
    return sorted(by_key.values(), key=lambda report: (report.times, report.last), reverse=True)
