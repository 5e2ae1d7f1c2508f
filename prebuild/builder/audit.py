"""The audit reads a finished binary's requirements, and refuses a binary that is not what was planned."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

from ..accelerators.arch import Arch, format_archs
from ..errors import BuildError
from ..machines import MACHINES
from ..model.manifest import Requirements
from ..model.selection import cuda_misfits
from ..model.support import PORTABLE_SYMBOLS, is_portable
from ..node.elf import machine_of, newest_versions
from ..node.facts import Node
from ..versions import Version, dotted
from .cuda.nvcc import gpu_code_in

# Every Linux with glibc has these, and symbol versions say how new they must be.
_SYSTEM = ("libc", "libm", "libdl", "librt", "libpthread", "libmvec", "ld", "libgcc_s", "libstdc++")


class Binary(NamedTuple):
    soname: str
    needed: list[str]
    search_paths: list[str]
    versions: list[str]
    cubins: set[Arch]
    ptx: set[Arch]
    alignment: int  # It loads with pages of up to this size.


def read_binary(file: Path) -> Binary:
    with file.open("rb") as stream:
        elf = ELFFile(stream)
        dynamic, needs = elf.get_section_by_name(".dynamic"), elf.get_section_by_name(".gnu.version_r")
        assert isinstance(dynamic, DynamicSection)

        def tagged(name: str) -> list[str]:
            return [getattr(tag, name) for tag in dynamic.iter_tags(f"DT_{name.upper()}")]

        versions = []
        if isinstance(needs, GNUVerNeedSection):
            versions = [entry.name for _, entries in needs.iter_versions() for entry in entries]
        cubins, ptx = gpu_code_in(elf)
        alignment = min(segment["p_align"] for segment in elf.iter_segments("PT_LOAD"))
        paths = tagged("rpath") + tagged("runpath")
        return Binary("".join(tagged("soname")), tagged("needed"), paths, versions, cubins, ptx, alignment)


def audit(
    file: Path,
    companions: Collection[Path],
    archs: Collection[Arch],
    cpu_level: int | None,
    nvcc: Version,
    host: Node,
    *,
    must_be_portable: bool,
    may_search: bool = False,
) -> Requirements:
    """Return the requirements of an op together with those of the libraries that are copied into its wheel.

    With `may_search`, it may have search paths of its own. What it finds through them is among its inputs.
    """
    binary, *others = map(read_binary, (file, *companions))
    folders = [folder for paths in binary.search_paths for folder in paths.split(":")]
    searched = [folder for folder in folders if folder.partition("/")[0] != "$ORIGIN"]
    if searched and not may_search:
        raise BuildError(f"the compiler wrote the search path {searched[0]} into it;", fix="use --toolchain managed")
    machine = MACHINES[host.environment.machine]
    if machine_of(file) != machine.name:
        raise BuildError(f"it is not a binary for {machine.name};", fix="use --toolchain managed")
    if min(each.alignment for each in (binary, *others)) < machine.largest_page:
        raise BuildError(f"it does not load with pages of {machine.largest_page} bytes;", fix="use --toolchain managed")
    planned = {arch.cubin for arch in archs}, {arch.cubin for arch in archs if arch.ptx}
    if (binary.cubins, binary.ptx) != planned:
        found = format_archs(sorted(binary.cubins | {arch._replace(ptx=True) for arch in binary.ptx}))
        raise BuildError(f"it has GPU code for '{found}', not for '{format_archs(archs)}' as planned")
    used = newest_versions([name for each in (binary, *others) for name in each.versions])
    symbols = {family: used[family] for family in PORTABLE_SYMBOLS if family in used}
    if must_be_portable and not is_portable(symbols):
        listed = ", ".join(f"{family}_{dotted(version)}" for family, version in symbols.items())
        raise BuildError(f"it needs more than manylinux_2_28 allows ({listed});", fix="--toolchain system accepts that")
    needed = {name for each in (binary, *others) for name in each.needed} - {each.soname for each in others}
    needed = {name for name in needed if "/" not in name and not any(Path(each, name).is_file() for each in searched)}
    requirements = Requirements(
        cpu_level=cpu_level,
        cubins=tuple(sorted(binary.cubins)),
        ptx=tuple(sorted(binary.ptx)),
        ptx_cuda=nvcc if binary.ptx else (),
        libraries=tuple(sorted(name for name in needed if re.split(r"\.so|-linux-", name)[0] not in _SYSTEM)),
        symbols=symbols,
    )
    for _, reason in cuda_misfits(requirements, host):
        raise BuildError(f"{reason};", fix="take the other CUDA's folders out of LIBRARY_PATH and LDFLAGS")
    return requirements
