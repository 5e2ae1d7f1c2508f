"""This module makes a libstdc++ to link against, which lets a new compiler's output run on an old system.

An op links an old shared libstdc++ and takes only what that lacks from the compiler's static one. A linker
takes whole archive members, though, and a member also defines things that the shared library has, such as
the one empty string that the old ABI compares by address. A second copy of those would corrupt the process.
So we turn each such definition into a reference to the shared library.
"""

from __future__ import annotations

import io
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

ARCHIVE = "libstdc++_newer.a"

_SYMBOL = struct.Struct("<IBBHQQ")
_LOCAL, _GLOBAL = 0, 1


def make_runtime(folder: Path, old_shared: Path, new_static: Path, ranlib: Path) -> None:
    """Fill `folder` so that `-L folder -lstdc++` links the pair."""
    with old_shared.open("rb") as file:
        table = ELFFile(file).get_section_by_name(".dynsym")
        assert isinstance(table, SymbolTableSection)
        shared = {symbol.name.encode() for symbol in table.iter_symbols() if symbol["st_shndx"] != "SHN_UNDEF"}
    archive = bytearray(new_static.read_bytes())
    for member in _members(memoryview(archive)):
        _undefine(member, shared)
    folder.mkdir()
    (folder / ARCHIVE).write_bytes(archive)
    subprocess.run([ranlib, "-D", folder / ARCHIVE], check=True)
    (folder / "libstdc++_old.so").write_bytes(old_shared.read_bytes())
    (folder / "libstdc++.so").write_text(f"GROUP ( libstdc++_old.so {ARCHIVE} )\n")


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
