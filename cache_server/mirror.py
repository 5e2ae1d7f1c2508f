"""Show the server's own cache and its upstream ones as a single cache."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import BinaryIO

from dsprebuild.cache import layout
from dsprebuild.cache.index import OpIndex, dump_names, dump_wheels, html_page, load_names, load_wheels
from dsprebuild.cache.storage.base import Payload, Storage
from dsprebuild.errors import DsprebuildError

from .paths import Kind, kind_of
from .upstream import Upstream
from .wheels import LocalFile

_OUTAGE = "The mirror cannot reach a cache upstream of it."  # Which one is for the server's log.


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
