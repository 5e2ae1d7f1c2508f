"""This module reads the few things that every rank needs from shared libraries.

The builder uses pyelftools. Importing it takes longer than the hook may take in all, hence this module.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..lazy import NamedTuple
from ..machines import MACHINES
from ..versions import Version, parse_version

_PT_NOTE = 4
_NT_GNU_BUILD_ID = 3
_SHT_DYNAMIC = 6
_SHT_GNU_VERDEF = 0x6FFFFFFD
_DT_NEEDED, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 14, 15, 29


class Linkage(NamedTuple):
    """These are the entries that a shared library has for the dynamic loader."""

    soname: str = ""
    needed: tuple[str, ...] = ()
    search_paths: tuple[str, ...] = ()


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        yield image


def machine_of(path: Path | str) -> str | None:
    """Return the type of machine that a binary is for, or None if it is no 64-bit binary for one that we know."""
    try:
        with open(path, "rb") as file:
            header = file.read(20)
    except OSError:
        return None
    number = int.from_bytes(header[18:], "little") if header.startswith(b"\x7fELF\x02") else 0
    return next((machine.name for machine in MACHINES.values() if machine.elf_number == number), None)


def build_id(path: Path) -> str:
    """Return the linker's build ID or, for a library without one, a digest of its size and its middle."""
    with mapped(path) as image:
        [table] = struct.unpack_from("<Q", image, 32)
        entry_size, entries = struct.unpack_from("<HH", image, 54)
        for entry in range(entries):
            kind, _, start, _, _, size = struct.unpack_from("<IIQQQQ", image, table + entry * entry_size)
            if kind == _PT_NOTE and (found := _build_id_note(image[start : start + size])):
                return found.hex()
        middle = len(image) // 2
        return f"{len(image)}:{hashlib.sha256(image[middle : middle + 2**18]).hexdigest()}"


def _build_id_note(notes: bytes) -> bytes | None:
    while len(notes) >= 12:
        name_size, size, kind = struct.unpack_from("<III", notes)
        start = 12 + (name_size + 3) // 4 * 4
        if kind == _NT_GNU_BUILD_ID and notes[12:start] == b"GNU\0":
            return notes[start : start + size]
        notes = notes[start + (size + 3) // 4 * 4 :]
    return None


def linkage(path: Path) -> Linkage:
    """The result is empty for a file that is absent or is no shared library, such as a linker script."""
    strings: dict[int, list[str]] = {_DT_NEEDED: [], _DT_SONAME: [], _DT_RPATH: [], _DT_RUNPATH: []}
    try:
        with mapped(path) as image:
            sections = _sections(image)
            for _, kind, _, _, start, size, link, _ in sections:
                entries = image[start : start + size] if kind == _SHT_DYNAMIC else b""
                for tag, value in struct.iter_unpack("<qQ", entries):
                    if tag in strings:
                        strings[tag].append(_string(image, sections[link][4] + value))
    except (OSError, ValueError, IndexError, OverflowError, struct.error):
        return Linkage()
    paths = [folder for listing in strings[_DT_RUNPATH] or strings[_DT_RPATH] for folder in listing.split(":")]
    return Linkage("".join(strings[_DT_SONAME]), tuple(strings[_DT_NEEDED]), tuple(paths))


def defined_versions(path: Path) -> dict[str, Version]:
    """Return the newest symbol version of each family that a library provides, as in `{"GLIBCXX": (3, 4, 30)}`."""
    with mapped(path) as image:
        return newest_versions(list(_version_names(image)))


def newest_versions(names: list[str]) -> dict[str, Version]:
    newest: dict[str, Version] = {}
    for name in names:
        if found := re.fullmatch(r"([A-Z]+)_([0-9.]+)", name):
            newest[found[1]] = max(newest.get(found[1], ()), parse_version(found[2]))
    return newest


def _version_names(image: mmap.mmap) -> Iterator[str]:
    sections = _sections(image)
    for _, kind, _, _, position, _, link, definitions in sections:
        for _ in range(definitions if kind == _SHT_GNU_VERDEF else 0):
            first_name, next_definition = struct.unpack_from("<II", image, position + 12)
            yield _string(image, sections[link][4] + struct.unpack_from("<I", image, position + first_name)[0])
            position += next_definition


def _sections(image: mmap.mmap) -> list[tuple[int, ...]]:
    [table] = struct.unpack_from("<Q", image, 40)
    entry_size, entries = struct.unpack_from("<HH", image, 58)
    return [struct.unpack_from("<IIQQQQII", image, table + n * entry_size) for n in range(entries)]


def _string(image: mmap.mmap, start: int) -> str:
    return os.fsdecode(image[start : image.find(b"\0", start)])
