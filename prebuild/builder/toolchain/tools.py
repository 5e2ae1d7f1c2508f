"""This module describes a compiler and a CUDA toolkit, and finds those of the host."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ...machines import HOST, MACHINES
from ...model.support import is_portable
from ...node import elf
from ...node.libraries import glibc_version
from ...versions import Version, dotted, parse_version

USR_INCLUDE = Path("/usr/include")
# The managed compiler must not see the host's headers and libraries.
HOST_VARIABLES = (
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "LD_LIBRARY_PATH",
    "GCC_EXEC_PREFIX",
    "COMPILER_PATH",
)
# Before glibc 2.34 these are libraries of their own, and an unversioned call gets their oldest code.
SYSTEM_LIBRARIES = ("-lpthread", "-lrt", "-ldl")
# gcc knows the names of the CPU levels only from version 11 on. These are the first CPUs that had them.
_FIRST_CPUS = {
    "-march=x86-64-v2": "-march=nehalem",
    "-march=x86-64-v3": "-march=haswell",
    "-march=x86-64-v4": "-march=skylake-avx512",
}
_VERSIONED = [f"g++-{major}" for major in range(16, 6, -1)]
_NVCCS_OWN_HEADER = "crt/host_config.h"


class Compiler(NamedTuple):
    path: Path
    version: Version
    runtime: Path | None = None  # for the managed compiler: a folder with a libstdc++ that needs little

    @property
    def is_managed(self) -> bool:
        return self.runtime is not None

    @property
    def c_compiler(self) -> Path:
        return self.path.with_name(self.path.name.replace("g++", "gcc").replace("c++", "cc"))

    def __str__(self) -> str:
        return f"g++ {dotted(self.version)} ({'managed' if self.is_managed else 'system'})"

    @property
    def variables(self) -> dict[str, str]:
        """Return those of our environment variables that the compiler may see."""
        hidden = HOST_VARIABLES if self.is_managed else ()
        return {name: value for name, value in os.environ.items() if name not in hidden}

    def ask(self, *arguments: str) -> str:
        return output_of(self.path, *arguments, variables=self.variables)

    def spelled(self, flags: Iterable[str]) -> tuple[str, ...]:
        """Return the flags as this release understands them."""
        return tuple(_FIRST_CPUS.get(flag, flag) if self.version < (11,) else flag for flag in flags)

    def write_specs(self, file: Path) -> None:
        """Write its built-in specs. conda's g++ has a specs file that puts its own folder into every binary."""
        if not file.exists():
            file.write_text(self.ask("-dumpspecs"))

    def include_folders(self, variables: Mapping[str, str] | None = None) -> list[Path]:
        """Return the folders in which the compiler looks for headers by itself."""
        printed = output_of(self.path, "-xc++", "-E", "-v", os.devnull, variables=variables or self.variables)
        listing = printed.partition("#include <...>")[2]
        return [Path(line[1:]) for line in listing.partition("End of")[0].splitlines() if line.startswith(" /")]

    def library_folders(self, variables: Mapping[str, str]) -> list[Path]:
        """Return the folders in which the compiler has the linker look for libraries."""
        listing = output_of(self.path, "-print-search-dirs", variables=variables).partition("libraries: =")[2]
        return [Path(folder) for folder in listing.strip().split(":") if folder]

    def library(self, filename: str) -> Path | None:
        found = Path(self.ask(f"-print-file-name={filename}").strip())
        return found if found.is_absolute() else None

    def glibcxx(self) -> Version:
        """Return the newest version of libstdc++ that its binaries may need."""
        runtime = self.library("libstdc++.so.6")
        return elf.defined_versions(runtime).get("GLIBCXX", ()) if runtime else ()

    def gives_portable_binaries(self) -> bool:
        """Return whether the libraries that it links are old enough for manylinux_2_28."""
        runtime = self.library("libstdc++.so.6")
        if runtime and elf.machine_of(runtime) != HOST:
            return False  # A cross compiler has a C library of its own, which is as new as the host's.
        # 3.4.25, which RHEL 8 has, adds one function that no op calls.
        glibcxx = (3, 4, 24) if (newest := self.glibcxx()) == (3, 4, 25) else newest
        return is_portable({"GLIBC": glibc_version(), "GLIBCXX": glibcxx})


class Toolkit(NamedTuple):
    nvcc: Path
    release: Version  # such as (12, 4, 131)
    headers: Path
    library_folders: tuple[Path, ...]
    is_managed: bool = False

    @property
    def version(self) -> Version:
        return self.release[:2]

    @property
    def has_own_folders(self) -> bool:
        """Debian's toolkit lies among the system's headers and libraries, which the managed compiler must not see."""
        return self.headers != USR_INCLUDE

    @property
    def own_library_folders(self) -> tuple[Path, ...]:
        return self.library_folders if self.has_own_folders else ()

    @property
    def has_runtime(self) -> bool:
        """NVIDIA packages the runtime's headers apart from nvcc."""
        return (self.headers / "cuda_runtime.h").is_file()

    def __str__(self) -> str:
        return f"nvcc {dotted(self.release)} ({'managed' if self.is_managed else 'system'})"


def output_of(program: Path, *arguments: str, variables: Mapping[str, str] = os.environ) -> str:
    """Return all that a program prints, or nothing if it cannot be run."""
    try:
        return subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**variables, "LC_ALL": "C"},
            errors="surrogateescape",
            timeout=60,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def compiler_at(path: Path, machine: str = HOST) -> Compiler | None:
    """Return None unless the program is a working g++ that compiles for `machine`."""
    macros = dict(re.findall(r"#define (\w+) (\S+)", output_of(path, "-xc++", "-dM", "-E", os.devnull)))
    if "__GNUG__" not in macros or "__clang__" in macros or f"__{machine}__" not in macros:
        return None
    return Compiler(path, tuple(int(macros[f"__GNUC{part}__"]) for part in ("", "_MINOR", "_PATCHLEVEL")))


def host_compilers(machine: str = HOST) -> list[Compiler]:
    """Return the compiler that CXX names or, without it, every g++ on the PATH, with the default first."""
    named = os.environ.get("CXX", "").split()[-1:]  # The last word is the compiler in `ccache g++`.
    whole = shutil.which(os.environ.get("CXX", ""))
    names = [whole] if whole else named or ["g++", "c++", *_VERSIONED]
    if machine != HOST:  # CXX may name a cross compiler, but far more often names the host's own.
        names += [f"{MACHINES[machine].triplet}-{name}" for name in ("g++", *_VERSIONED)]
    paths = [Path(os.path.abspath(path)) for name in names if (path := shutil.which(name))]
    unique = {path.resolve(): path for path in reversed(paths)}
    return [found for path in paths if path in unique.values() and (found := compiler_at(path, machine))]


def toolkit_at(nvcc: Path) -> Toolkit | None:
    """Ask nvcc where its files are, because it may be a wrapper, and Debian's has no root folder at all."""
    release = re.search(r"release [0-9.]+, V([0-9.]+)", output_of(nvcc, "--version"))
    if not release:
        return None
    told = re.findall(r"(?m)^#\$ (?:TOP|_HERE_)=(.*)$", output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
    homes = [Path(os.path.normpath(folder)) for folder in told]
    homes += [home.parent for home in homes] + [nvcc.parent.parent, Path("/usr")]
    roots = [home / part for home in homes for part in (f"targets/{MACHINES[HOST].cuda_target}", "")]
    root = next((root for root in roots if has_headers(root / "include")), nvcc.parent.parent)
    folders = [
        root / lib / stubs for lib in ("lib64", f"lib/{MACHINES[HOST].triplet}", "lib") for stubs in ("", "stubs")
    ]
    return Toolkit(nvcc, parse_version(release[1]), root / "include", tuple(filter(Path.is_dir, folders)))


def has_headers(folder: Path) -> bool:
    return any((folder / header).is_file() for header in ("cuda_runtime.h", _NVCCS_OWN_HEADER))


def host_toolkits() -> list[Toolkit]:
    """Return the toolkit that CUDA_HOME names or, without it, those on the PATH and in /usr/local."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        paths = [Path(home, "bin/nvcc").absolute()]
    else:
        paths = [Path(folder, "nvcc").absolute() for folder in os.get_exec_path()]
        paths += sorted(Path("/usr/local").glob("cuda*/bin/nvcc"))
    toolkits = [found for path in paths if os.path.isfile(path) and (found := toolkit_at(path))]
    first = {toolkit.headers.resolve(): toolkit for toolkit in reversed(toolkits)}
    return list(dict.fromkeys(toolkit for toolkit in toolkits if toolkit in first.values()))
