"""Reading which GPU code a binary holds."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from elftools.elf.elffile import ELFFile

from ...accelerators.arch import Arch

_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_PTX, _CUBIN = 1, 2
_SUFFIX_FLAGS = {0x100000: "a", 0x200000: "f"}


def gpu_code_in(elf: ELFFile) -> tuple[set[Arch], set[Arch]]:
    """Return the archs of its cubins, and those of its PTX."""
    fatbins = elf.get_section_by_name(".nv_fatbin")
    code = list(_entries(fatbins.data())) if fatbins else []
    return {arch for kind, arch in code if kind == _CUBIN}, {arch for kind, arch in code if kind == _PTX}


def _entries(section: bytes) -> Iterator[tuple[int, Arch]]:
    """Yield each entry's kind and arch. The section has a container for each source file, with entries inside."""
    position = 0
    while (position := section.find(_FATBIN_MAGIC, position)) >= 0:
        header_size, size = struct.unpack_from("<HQ", section, position + 6)
        position += header_size
        end = position + size
        while position < end:
            kind, header_size, size, number, flags = struct.unpack_from("<H2xIQ12xI8xQ", section, position)
            suffix = next((suffix for flag, suffix in _SUFFIX_FLAGS.items() if flags & flag), "")
            yield kind, Arch(number // 10, number % 10, suffix)
            position += header_size + size
