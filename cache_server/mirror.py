"""Show the server's own cache and its upstream ones as a single cache.

The server keeps a copy of each upstream file, so that it is fetched once and outlasts an outage.
"""

import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from dsprebuild.cache import layout
from dsprebuild.cache.index import OpIndex, dump_names, dump_wheels, html_page, load_names, load_wheels
from dsprebuild.cache.storage.base import Payload, Storage
from dsprebuild.errors import DiskError, DsprebuildError, ForbiddenError, NewerFormatError, UnreachableError
from dsprebuild.model.document import fingerprint, reading

from .paths import Kind, kind_of
from .spool import HeldFile, LocalFile, draft_folder, fetch_checked

log = logging.getLogger(__package__)

COPIES = "upstream/"
_SHORT_SECONDS = 1  # how long a claim, or the absence of a file, is believed
_PATIENCE_SECONDS = 2  # before an older copy is served in place of an answer that is still awaited
_OUTAGE_SECONDS = 5  # after a fault, in which nobody waits for this upstream
_MOST_ANSWERS = 10_000
_OUTAGE = "The mirror cannot reach a cache upstream of it."  # Which one is for the server's log.


class Answer(NamedTuple):
    data: bytes | None  # None for a file that upstream lacks
    fault: DsprebuildError | None = None  # With one, `data` is the last copy, if there is any.


class _Question(NamedTuple):
    asked: float
    answer: Future[Answer]


class Upstream:
    """The copies lie in the server's own storage, in a folder of their own, which may be deleted at any time."""

    def __init__(self, origin: Storage, own: Storage, scratch: Path, refresh: float) -> None:
        self.folder = f"{COPIES}{fingerprint(origin.location, 12)}/"
        self._origin = origin
        self._own = own
        self._scratch = scratch
        self._refresh = refresh
        self._threads = ThreadPoolExecutor(8)
        self._lock = threading.Lock()
        self._questions: dict[str, _Question] = {}
        self._outage: tuple[float, DsprebuildError] | None = None
        self._outdated: set[str] = set()  # the copies that could be neither replaced nor removed
        self._passing = weakref.WeakValueDictionary[str, HeldFile]()  # wheels that no disk had room for

    @property
    def is_down(self) -> bool:
        return bool(self._outage)

    def document(self, path: str) -> Answer:
        """Return a small file, which upstream is asked about at most once in each refresh period."""
        asked, answer = self._question(path)
        if not wait([answer], max(asked + _PATIENCE_SECONDS - time.monotonic(), 0)).done:
            copy = self._copy(path)
            if copy is not None or self._outage or kind_of(path) is Kind.BUILD:
                return Answer(copy, UnreachableError(f"{self._origin.location} is slow to answer."))
        return answer.result()

    def fetch_wheel(self, path: str, find: Callable[[str], LocalFile | None]) -> LocalFile | None:
        """Put a copy of the wheel into `folder`, and `find` it there. On a full disk, it passes through memory."""
        if not (passing := self._passing.get(path)):
            try:
                with draft_folder(self._scratch) as drafts:
                    if not self._fetch(path, file := Path(drafts, "wheel")):
                        return None
                    self._own.create(self.folder + path, file)
                return find(self.folder + path)
            except (DiskError, OSError) as error:
                log.error("Cannot keep a copy of %r: %s", path, error)
            if not self._fetch(path, (passing := HeldFile(os.memfd_create("wheel"))).path):
                return None
            self._passing[path] = passing
        return LocalFile(passing.path, passing.path.stat(), passing)

    def download_wheel(self, path: str, sink: BinaryIO, limit: int) -> bool:
        """Read a wheel from its copy, or else from upstream, and keep no copy."""
        return self._own.download(self.folder + path, sink, limit) or self._origin.download(path, sink, limit)

    def _fetch(self, path: str, file: Path) -> bool:
        """Return False if upstream lacks the wheel."""
        if fault := self._recent_fault():
            raise fault
        try:
            if fetch_checked(self._origin, path, file):
                return True
            if not self._origin.is_remote:
                self._require_cache()
        except ForbiddenError:
            self._require_cache()
        except UnreachableError as error:
            self._note(error)
            raise
        return False

    def _copy(self, path: str) -> bytes | None:
        return None if path in self._outdated else self._own.read(self.folder + path)

    def _question(self, path: str) -> _Question:
        with self._lock:
            if not (question := self._questions.get(path)) or self._is_outdated(path, question):
                if len(self._questions) >= _MOST_ANSWERS:
                    self._questions = {name: each for name, each in self._questions.items() if not each.answer.done()}
                question = self._questions[path] = _Question(time.monotonic(), self._threads.submit(self._ask, path))
            return question

    def _is_outdated(self, path: str, question: _Question) -> bool:
        if not question.answer.done():
            return False
        if question.answer.exception():
            return True
        data, fault = question.answer.result()
        is_lasting = data is not None and not fault and kind_of(path) is not Kind.BUILD
        return time.monotonic() - question.asked > (self._refresh if is_lasting else min(self._refresh, _SHORT_SECONDS))

    def _ask(self, path: str) -> Answer:
        kind = kind_of(path)
        copy = None if kind is Kind.BUILD else self._copy(path)
        if copy is not None and kind in (Kind.METADATA, Kind.REVOCATION):  # These never change or go.
            return Answer(copy)
        if fault := self._recent_fault():
            return Answer(copy, fault)
        try:
            data = self._read(path, had_it=copy is not None)
        except DsprebuildError as error:
            self._note(error)
            return Answer(copy, error)
        if self._outage:
            log.info("%s answers again.", self._origin.location)
            self._outage = None
        if data != copy and kind is not Kind.BUILD:
            self._keep(path, data, copy)
        return Answer(data)

    def _read(self, path: str, *, had_it: bool) -> bytes | None:
        try:
            data = self._origin.read(path)
        except ForbiddenError:  # A bucket that may not be listed answers 403 for a missing file.
            if had_it or not self._origin.is_remote or path == layout.MARKER:
                raise
            self._require_cache()
            return None
        if data is None and (had_it or not self._origin.is_remote):
            self._require_cache()
        if data is not None and path.endswith(".json"):
            self._require_readable(path, data)
        return data

    def _require_readable(self, path: str, data: bytes) -> None:
        """A proxy's error page, which may be JSON too, must not replace a good copy. Later formats pass through."""
        origin = self._origin.describe(path)
        with suppress(NewerFormatError):
            if layout.place_of_index(path):
                OpIndex.load(data, origin)
            else:
                with reading(data, origin):
                    pass

    def _require_cache(self) -> None:
        """A file counts as absent only where there is a cache, and not on a disk that is not mounted."""
        if self._origin.read(layout.MARKER) is None:
            raise UnreachableError(
                f"There is no cache at {self._origin.location}.", fix="Check that its disk is mounted."
            )

    def _keep(self, path: str, data: bytes | None, old: bytes | None) -> None:
        """Replace a copy. An outdated one could list what is revoked, so it goes even if the new one can't be kept.

        Wheels that upstream no longer lists go too, so the copies never outgrow it.
        """
        try:
            for wheel in _wheels_in(path, old) - _wheels_in(path, data):
                self._own.delete(self.folder + wheel)
                self._own.delete(self.folder + wheel + layout.METADATA_SUFFIX)
            if data is None:
                self._own.delete(self.folder + path)
            else:
                self._own.write(self.folder + path, data)
            self._outdated.discard(path)
        except DsprebuildError as error:
            log.error("Cannot keep a copy of %r: %s", path, error)
            self._outdated.add(path)
            with suppress(DsprebuildError):
                self._own.delete(self.folder + path)

    def _note(self, fault: DsprebuildError) -> None:
        if isinstance(fault, UnreachableError):
            if not self._outage:
                log.warning("Serving the copies of %s. %s", self._origin.location, fault.cause)
            self._outage = time.monotonic(), fault
        else:
            log.warning("%s", fault)

    def _recent_fault(self) -> DsprebuildError | None:
        when, fault = self._outage or (0, None)
        return fault if time.monotonic() - when < min(self._refresh, _OUTAGE_SECONDS) else None


def _wheels_in(path: str, index: bytes | None) -> set[str]:
    with suppress(DsprebuildError):
        if index and layout.place_of_index(path):
            return {layout.wheel(record.wheel) for record in OpIndex.load(index, path).records}
    return set()


class Mirror(Storage):
    """This storage is only read. Indexes and pages are merged, and of any other file the first copy counts."""

    def __init__(self, own: Storage, upstream: Sequence[Upstream], *, is_for_display: bool = False) -> None:
        """For display, a file that is out of reach counts as absent. A client must get an error instead."""
        super().__init__(own.location, own.timeout)
        self.url = own.location
        self._own = own
        self._upstream = upstream
        self._is_for_display = is_for_display

    def download(self, path: str, sink: BinaryIO, limit: int) -> bool:
        if kind_of(path) is Kind.WHEEL:
            reads = [self._own.download, *(upstream.download_wheel for upstream in self._upstream)]
            return any(read(path, sink, limit) for read in reads)
        if (data := self._document(path)) is not None:
            self._receive(path, [data], sink, limit, float("inf"))
        return data is not None

    def find_wheel(self, find: Callable[[str], LocalFile | None], path: str) -> LocalFile | None:
        """`find` looks in the server's own storage."""
        for folder in ["", *(upstream.folder for upstream in self._upstream)]:
            if file := find(folder + path):
                return file
        faults = []
        for upstream in self._upstream:
            try:
                if file := upstream.fetch_wheel(path, find):
                    return file
            except DsprebuildError as error:
                faults.append(error)
        if faults:
            raise faults[0].with_traceback(None)
        return None

    def folders(self, folder: str) -> list[str]:
        """A server lists no folders, so of upstream's there are only those that have been copied."""
        tops = ["", *(upstream.folder for upstream in self._upstream)]
        return sorted({name for top in tops for name in self._own.folders(top + folder)})

    def _document(self, path: str) -> bytes | None:
        kind, own = kind_of(path), self._own.read(path)
        if own is not None and kind not in (Kind.INDEX, Kind.PAGE):
            return own
        answers = [upstream.document(path) for upstream in self._upstream]
        copies = [data for data in (own, *(answer.data for answer in answers)) if data is not None]
        fault = next((answer.fault for answer in answers if answer.fault), None)
        if not copies:
            # Ranks can agree on a build here without upstream.
            if fault and kind is not Kind.BUILD and not self._is_for_display:
                raise fault.with_traceback(None)
            return None
        is_incomplete = bool(fault and layout.place_of_index(path))
        if kind is Kind.INDEX and (len(copies) > 1 or is_incomplete):
            return _merged_index(path, copies, self.describe(path), [_OUTAGE] if is_incomplete else [])
        return _merged_page(copies) if kind is Kind.PAGE and len(copies) > 1 else copies[0]

    def create(self, path: str, payload: Payload) -> bool:
        self._refuse()

    def write(self, path: str, data: bytes) -> None:
        self._refuse()


def _merged_index(path: str, copies: Sequence[bytes], origin: str, outages: Sequence[str]) -> bytes:
    if layout.place_of_index(path):
        return OpIndex.merge([OpIndex.load(copy, origin) for copy in copies], outages).dump()
    if path == layout.HOOK_INDEX:
        return dump_wheels(wheel for copy in copies for wheel in load_wheels(copy, origin))
    return dump_names(name for copy in copies for name in load_names(copy, origin))


def _merged_page(copies: Sequence[bytes]) -> bytes:
    links = [link for copy in copies for link in re.findall(r"<a .*?</a>", copy.decode(errors="replace"))]
    return html_page("Links", dict.fromkeys(links))
