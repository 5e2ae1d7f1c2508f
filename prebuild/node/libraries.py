"""Which shared libraries a process of an environment gets."""

import ctypes
import os
import re
from functools import cached_property
from pathlib import Path

from ..model.words import Version, parse_version
from . import elf
from .installation import Installation

# Where pip packages keep the libraries that ops link.
PACKAGED_LIBRARIES = ("nvidia/*/lib", "dskernels")

_PROVIDERS = {"GLIBCXX": "libstdc++.so.6", "CXXABI": "libstdc++.so.6", "GCC": "libgcc_s.so.1"}
_RTLD_DI_LINKMAP = 2


def glibc_version() -> Version:
    return parse_version((os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc "))


class Libraries:
    """Predicts the loader's choice from files, for a process that is not ours."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._versions: dict[str, dict[str, Version]] = {}

    def find(self, soname: str) -> Path | None:
        torch_library = self._installation.torch / "lib" / soname
        if os.path.isfile(torch_library):
            return torch_library
        candidates = [file for file in self._preloaded if file.name.startswith(soname)]
        candidates += [folder / soname for folder in self._folders]
        candidates += self._system(soname)
        return next((file for file in candidates if os.path.isfile(file)), None)

    def symbol_version(self, family: str) -> Version:
        """The newest version of GLIBC, GLIBCXX, CXXABI or GCC that is there. Empty if none is."""
        if family == "GLIBC":
            return glibc_version()
        soname = _PROVIDERS.get(family, "")
        if soname not in self._versions:
            library = self.find(soname) if soname else None
            self._versions[soname] = elf.defined_versions(library) if library else {}
        return self._versions[soname].get(family, ())

    @cached_property
    def _preloaded(self) -> list[Path]:
        return [Path(file) for file in re.findall(r"[^:\s]+", os.environ.get("LD_PRELOAD", ""))]

    @cached_property
    def _folders(self) -> list[Path]:
        # conda's Python has its own lib folder as an RPATH, which beats LD_LIBRARY_PATH.
        prefixes = [self._installation.prefix, self._installation.base_prefix]
        conda = [prefix / "lib" for prefix in prefixes if os.path.isdir(prefix / "conda-meta")]
        listed = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
        return [*self._installation.package_folders(*PACKAGED_LIBRARIES), *conda, *listed]

    def _system(self, soname: str) -> list[Path]:
        try:
            strings = Path("/etc/ld.so.cache").read_bytes().split(b"\0")
        except OSError:
            strings = []
        cached = [os.fsdecode(string) for string in strings if string.endswith(f"/{soname}".encode())]
        machine = self._installation.environment.machine
        usual = [f"{folder}/{soname}" for folder in (f"/usr/lib/{machine}-linux-gnu", "/usr/lib64")]
        return [Path(file) for file in cached + usual if _is_64_bit(file)]


class ProcessLibraries(Libraries):
    """For this very process: a library that it has loaded is the one that an op will get."""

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


def _is_64_bit(file: str) -> bool:
    try:
        with open(file, "rb") as library:
            return library.read(5) == b"\x7fELF\x02"
    except OSError:
        return False
