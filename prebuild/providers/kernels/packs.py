"""Writes packs, and finds entries in those that a job may load.

A pack is a zip archive with a folder for each entry. It holds what one recording added for one GPU arch, and is an op
of its own, named after its content. So recordings never overwrite each other, and each can be revoked alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

from ...model.providers import PROVIDERS
from ..loading import HeldFile, Holdings
from . import STARTED
from .entries import Entry, Label


def op_prefix(arch: int) -> str:
    """Return how the packs' names start for an arch as Triton spells it, such as 80."""
    return f"{PROVIDERS['kernels'].op_prefix}sm{arch}_"


def write_pack(file: Path, entries: Iterable[Entry]) -> None:
    with ZipFile(file, "w") as archive:
        for entry in entries:
            for name, data in entry.contents().items():
                archive.writestr(ZipInfo(f"{entry.label.name}/{name}"), data, ZIP_DEFLATED)


class Packs:
    """The packs for one arch that this process may load. It asks the cache once, when it first lacks an entry."""

    def __init__(self, holdings: Holdings, arch: int, *, is_recording: bool) -> None:
        self.holdings = holdings
        self._prefix = op_prefix(arch)
        self._files: dict[str, HeldFile] = {}
        self._members: dict[HeldFile, dict[str, list[str]]] = {}
        self._listed: list[str] | None = None
        self._is_recording = is_recording

    def find(self, name: str) -> tuple[dict[str, bytes], Label] | None:
        """Return an entry's files. A recording takes only what the cache has, so that it publishes all the rest."""
        if not self._is_recording and (found := self._search(name, self.holdings.ops())):
            return found
        if self._listed is None:
            self._listed = self.holdings.fetch(self._prefix, STARTED)
        return self._search(name, self._listed)

    def vouch_for(self, label: Label) -> bool:
        """Tell whether an entry came from no pack, or from one that this process may load."""
        if not label.pack:
            return True
        file = self._file_of(label.pack)
        return file is not None and file.sha256 == label.sha256

    def _search(self, name: str, ops: list[str]) -> tuple[dict[str, bytes], Label] | None:
        for op in ops:
            with suppress(OSError, BadZipFile):  # `gc` or a revocation may remove a pack while a job runs.
                if (file := self._file_of(op)) and (members := self._entries_in(file).get(name)):
                    with ZipFile(file.path) as archive:
                        contents = {member: archive.read(f"{name}/{member}") for member in members}
                    return contents, Label(name, op, file.sha256)
        return None

    def _file_of(self, op: str) -> HeldFile | None:
        """A pack that is not here is looked for again, since another rank may fetch it."""
        if op not in self._files and op.startswith(self._prefix) and (file := self.holdings.file_of(op)):
            self._files[op] = file
        return self._files.get(op)

    def _entries_in(self, file: HeldFile) -> dict[str, list[str]]:
        if file not in self._members:
            entries = defaultdict(list)
            with ZipFile(file.path) as archive:
                for name, _, member in (path.rpartition("/") for path in archive.namelist()):
                    entries[name].append(member)
            self._members[file] = entries
        return self._members[file]
