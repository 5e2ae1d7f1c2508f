"""This module works out which shared libraries a process of an environment gets."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..backports import cache, removeprefix
from ..lazy import cached_property
from ..machines import HOST
from ..model.support import PORTABLE_SYMBOLS
from ..versions import Version, parse_version
from . import elf
from .environment import Environment

# pip packages keep the libraries that ops link in these folders.
PACKAGED_LIBRARIES = ("nvidia/*/lib", "dskernels")

# These libraries of torch's link CUDA's. The first names the runtime, which is all that most ops need.
_LINKING_CUDA = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_cuda_linalg.so")
_CUDA_PREFIXES = ("libcu", "libnv", "libnccl")
_PROVIDERS = {"GLIBCXX": "libstdc++.so.6", "CXXABI": "libstdc++.so.6", "GCC": "libgcc_s.so.1"}
_RTLD_DI_LINKMAP = 2


def glibc_version() -> Version:
    return parse_version(removeprefix(os.confstr("CS_GNU_LIBC_VERSION") or "", "glibc "))


def plain_name(filename: str) -> str:
    """Return a library's name without the hash that older torch wheels add, as in `libcudart-d0da41ae.so.11.0`."""
    stem, dot, rest = filename.partition(".")
    return stem.partition("-")[0] + dot + rest


def package_folders(environment: Environment, *patterns: str) -> Sequence[Path]:
    """Find folders in packages, but skip another CUDA's, such as `nvidia/cu13`. pip keeps those when torch changes."""
    own = "cu" + environment.cuda.partition(".")[0]
    folders = environment.package_folders(*patterns)
    return [folder for folder in folders if folder.parent.name == own or not re.fullmatch(r"cu\d+", folder.parent.name)]


class Libraries:
    """This predicts from files which libraries the dynamic loader would choose in another process."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._versions: dict[str, dict[str, Version]] = {}
        self._linkage = cache(elf.linkage)

    def find(self, soname: str) -> Path | None:
        return next((file for file in self._candidates(soname) if os.path.isfile(file)), None)

    def torchs_soname(self, soname: str) -> str:
        """Return the version of this CUDA library that torch needs, or `soname` itself if torch needs no other."""
        plain = plain_name(soname)
        stem = plain.partition(".")[0]
        for library in _LINKING_CUDA if soname.startswith(_CUDA_PREFIXES) else ():
            for needed in map(plain_name, self._linkage(self._environment.torch / "lib" / library).needed):
                if needed.partition(".")[0] == stem:
                    return soname if needed == plain else needed
        return soname

    def symbol_version(self, family: str) -> Version:
        """Return the newest version of GLIBC, GLIBCXX, CXXABI or GCC that is here, or an empty one if none is."""
        if self._environment.machine != HOST:  # We can't see its nodes, which have what torch needs.
            return PORTABLE_SYMBOLS.get(family, ())
        if family == "GLIBC":
            return glibc_version()
        soname = _PROVIDERS.get(family, "")
        if soname not in self._versions:
            library = self.find(soname) if soname else None
            self._versions[soname] = elf.defined_versions(library) if library else {}
        return self._versions[soname].get(family, ())

    def _candidates(self, soname: str) -> Iterator[Path]:
        own = self._environment.torch / "lib"
        yield own / soname
        yield from (file for file in self._preloaded if file.name.startswith(soname))
        yield from (folder / soname for folder in self._folders)
        # An op gets whatever torch has loaded under that soname: a bundled copy, or one on torch's search path.
        bundled = sorted(own.glob(f"{soname.partition('.')[0]}-*"))
        yield from (file for file in bundled if self._linkage(file).soname == soname)
        for file in (own / library for library in _LINKING_CUDA):
            if soname in (linkage := self._linkage(file)).needed:
                origin = str(file.parent)
                for folder in linkage.search_paths:
                    yield Path(folder.replace("${ORIGIN}", origin).replace("$ORIGIN", origin), soname)
        yield from self._system(soname)

    @cached_property
    def _preloaded(self) -> list[Path]:
        return [Path(file) for file in re.findall(r"[^:\s]+", os.environ.get("LD_PRELOAD", ""))]

    @cached_property
    def _folders(self) -> list[Path]:
        # conda's Python has its own lib folder as an RPATH, which beats LD_LIBRARY_PATH.
        prefixes = [self._environment.prefix, self._environment.base_prefix]
        conda = [prefix / "lib" for prefix in prefixes if os.path.isdir(prefix / "conda-meta")]
        searched = os.environ.get("LD_LIBRARY_PATH", "") if self._environment.machine == HOST else ""
        listed = [Path(folder) for folder in searched.split(":") if folder]
        return [*package_folders(self._environment, *PACKAGED_LIBRARIES), *conda, *listed]

    def _system(self, soname: str) -> list[Path]:
        strings: list[bytes] = []
        with suppress(OSError):
            strings = Path("/etc/ld.so.cache").read_bytes().split(b"\0")
        cached = [os.fsdecode(string) for string in strings if string.endswith(f"/{soname}".encode())]
        machine = self._environment.machine
        usual = [f"{folder}/{soname}" for folder in (f"/usr/lib/{machine}-linux-gnu", "/usr/lib64")]
        return [Path(file) for file in cached + usual if elf.machine_of(file) == machine]


class ProcessLibraries(Libraries):
    """In this very process, a library that is already loaded is the one that an op will get."""

    def find(self, soname: str) -> Path | None:
        return _loaded(soname) or super().find(soname)

    def preload(self, soname: str) -> None:
        """Ops hold no search path, so a library that the loader would not find is opened for them."""
        if not _loaded(soname) and (file := super().find(soname)):
            ctypes.CDLL(str(file))


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def _loaded(soname: str) -> Path | None:
    try:
        handle = ctypes.CDLL(soname, mode=os.RTLD_NOLOAD)._handle
    except OSError:
        return None
    link_map = ctypes.POINTER(_LinkMap)()
    ctypes.pythonapi.dlinfo(ctypes.c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return Path(os.fsdecode(link_map.contents.name))
