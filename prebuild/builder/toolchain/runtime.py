"""This module makes a libstdc++ to link against, which lets a new compiler's output run on an old system.

An op links a shared libstdc++ whose newer symbols are hidden, and takes those from the compiler's static one. A linker
takes whole archive members, though, and a member also defines things that the shared library has, such as
the one empty string that the old ABI compares by address. A second copy of those would corrupt the process.
So we turn each such definition into a reference to the shared library.
"""

from __future__ import annotations

import io
import re
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection
from elftools.elf.sections import SymbolTableSection

from ...model.support import is_portable
from ...node.elf import newest_versions

ARCHIVE = "libstdc++_newer.a"

_SYMBOL = struct.Struct("<IBBHQQ")
_LOCAL, _GLOBAL = 0, 1
_VERSION = struct.Struct("<H")
# Wildcards give these newer templates and local names an old version, though an old library lacks them.
_BY_ACCIDENT = re.compile(rb"^_ZZ|enable_if|string_view")
_HIDDEN = 0x8000  # A linker binds nothing to a symbol whose version has this bit.


def make_runtime(folder: Path, new_shared: Path, new_static: Path, ranlib: Path) -> None:
    """Fill `folder` so that `-L folder -lstdc++` links the pair."""
    old_shared = bytearray(new_shared.read_bytes())
    shared = _hide_newer_symbols(old_shared)
    archive = bytearray(new_static.read_bytes())
    for member in _members(memoryview(archive)):
        _undefine(member, shared)
    folder.mkdir()
    (folder / ARCHIVE).write_bytes(archive)
    subprocess.run([ranlib, "-D", folder / ARCHIVE], check=True)
    (folder / "libstdc++_old.so").write_bytes(old_shared)
    (folder / "libstdc++.so").write_text(f"GROUP ( libstdc++_old.so {ARCHIVE} )\n")


def _hide_newer_symbols(library: bytearray) -> set[bytes]:
    """Let a linker see each symbol only in its newest version that manylinux_2_28 allows. Return those it sees."""
    elf = ELFFile(io.BytesIO(library))
    symbols, defined, table = map(elf.get_section_by_name, (".dynsym", ".gnu.version_d", ".gnu.version"))
    assert isinstance(symbols, SymbolTableSection) and isinstance(defined, GNUVerDefSection) and table
    versions = {entry["vd_ndx"]: newest_versions([next(names).name]) for entry, names in defined.iter_versions()}
    visible: dict[bytes, tuple[int, int]] = {}  # Versions are numbered from the oldest, so the greatest index wins.
    for number, symbol in enumerate(symbols.iter_symbols()):
        position = table["sh_offset"] + number * _VERSION.size
        index = _VERSION.unpack_from(library, position)[0] & ~_HIDDEN
        if index in versions and symbol["st_shndx"] not in ("SHN_UNDEF", "SHN_ABS"):
            _VERSION.pack_into(library, position, index | _HIDDEN)
            name = symbol.name.encode()
            if is_portable(versions[index]) and not _BY_ACCIDENT.search(name):
                visible[name] = max(visible.get(name, (0, 0)), (index, position))
    for index, position in visible.values():
        _VERSION.pack_into(library, position, index)
    return set(visible)


def _members(archive: memoryview) -> Iterator[memoryview]:
    position = len(b"!<arch>\n")
    while position < len(archive):
        start, size = position + 60, int(bytes(archive[position + 48 : position + 58]))
        if bytes(archive[start : start + 4]) == b"\x7fELF":
            yield archive[start : start + size]
        position = start + size + size % 2


def _undefine(member: memoryview, names: set[bytes]) -> None:
    table = ELFFile(io.BytesIO(member)).get_section_by_name(".symtab")
    if not isinstance(table, SymbolTableSection):
        return
    strings = table.stringtable.data()
    for position in range(table["sh_offset"], table["sh_offset"] + table["sh_size"], _SYMBOL.size):
        name, info, *_ = _SYMBOL.unpack_from(member, position)
        if info >> 4 != _LOCAL and strings[name : strings.index(b"\0", name)] in names:
            _SYMBOL.pack_into(member, position, name, _GLOBAL << 4 | info & 0xF, 0, 0, 0, 0)
