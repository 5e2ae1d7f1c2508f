"""The flags that the builder adds for nvcc, and the GPU code that nvcc has put into a binary."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator

from elftools.elf.elffile import ELFFile

from ...accelerators.arch import Arch
from ...model.recipe import Flags

_NVCC_WITH_THREADS = (11, 2)

_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_PTX, _CUBIN = 1, 2
_SUFFIX_FLAGS = {0x100000: "a", 0x200000: "f"}


def gencode(archs: Iterable[Arch]) -> Flags:
    """Return nvcc's arch flags. PTX must be asked for, so that an unplanned GPU is a miss and not a slow start."""
    codes = [(arch.number, kind) for arch in archs for kind in (("sm", "compute") if arch.ptx else ("sm",))]
    return tuple(f"-gencode=arch=compute_{number},code={kind}_{number}" for number, kind in codes)


def thread_flags(nvcc_version: tuple[int, ...], spare_jobs: int, cuda_units: int) -> Flags:
    """nvcc reads a file anew for each arch. With threads, it compiles for several at once."""
    threads = 1 + spare_jobs // cuda_units
    return (f"--threads={threads}",) if threads > 1 and nvcc_version >= _NVCC_WITH_THREADS else ()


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
