"""Dependencies are the outside headers and libraries of a recipe. They are found, installed, or reported missing."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..backports import cache, removesuffix
from ..errors import BuildError
from ..machines import HOST, MACHINES
from ..model.document import fingerprint
from ..model.recipe import Recipe, Source
from ..model.toolchain import is_cuda_library
from ..node import elf
from ..node.environment import Environment
from ..node.libraries import PACKAGED_LIBRARIES, Libraries, package_folders
from ..versions import parse_version
from .cuda.nvidia import NvidiaArchives
from .tool_folders import Unavailable
from .toolchain import Toolchain
from .toolchain.conda import Conda
from .toolchain.managed import FIRST_CONDA_NVCC, for_cuda


class Package(NamedTuple):
    header: str
    library: str
    conda: str  # the conda-forge package that has them, if one does
    fix: str
    travels: bool = False  # nodes often lack it, and it is small: a copy goes into the wheel
    archive: str = ""  # the redistributable archive that has them for CUDA 11, if one does


def _cuda_library(name: str, header: str) -> Package:
    fix = f"install the CUDA toolkit's lib{name} development files"
    return Package(header, name, f"lib{name}-dev", fix, archive="" if name == "cufile" else f"lib{name}")


# torch's CUDA headers include these, whatever the op does.
INCLUDED_BY_TORCH = (
    _cuda_library("cublas", "cublas_v2.h"),
    _cuda_library("cusparse", "cusparse.h"),
    _cuda_library("cusolver", "cusolverDn.h"),
)
# NVIDIA packages these apart from nvcc, so a toolkit may lack them.
RUNTIME = Package(
    "cuda_runtime.h", "cudart", "", "install the CUDA toolkit's cudart development files", archive="cuda_cudart"
)
CCCL = Package("thrust/complex.h", "", "", "install the CUDA toolkit's cuda-cccl package", archive="cuda_cccl")
DRIVER = Package("", "cuda", "cuda-driver-dev_{platform}", "install the CUDA toolkit's stub of the driver")
CUDA_PACKAGES = (
    RUNTIME,
    CCCL,
    *INCLUDED_BY_TORCH,
    _cuda_library("curand", "curand.h"),
    _cuda_library("curand", "curand_kernel.h"),
    _cuda_library("cufile", "cufile.h"),
    DRIVER,
    Package(
        "cuda_profiler_api.h",
        "",
        "cuda-profiler-api",
        "install the CUDA toolkit's profiler API",
        archive="cuda_profiler_api",
    ),
    Package("nccl.h", "nccl", "nccl", "install NCCL's development files"),
)
_CUTLASS = Package("cutlass/cutlass.h", "", "cutlass", "set CUTLASS_PATH to a checkout of CUTLASS 3.1 or newer")
_LIBAIO = Package("libaio.h", "aio", "libaio", "install libaio-dev (Debian, Ubuntu) or libaio-devel (RHEL)", True)
_OTHER_PACKAGES = (_CUTLASS, _LIBAIO, Package("oneapi/ccl.hpp", "ccl", "", "install oneCCL and set CCL_ROOT"))
_PACKAGES = CUDA_PACKAGES + _OTHER_PACKAGES

# Each library states its major version in this header, in this form. Its soname ends in the same number.
_VERSIONS = {
    "cudart": ("cuda_runtime_api.h", r"CUDART_VERSION\s+(\d+)\d{3}\b"),
    "cublas": ("cublas_api.h", r"CUBLAS_VER_MAJOR\s+(\d+)"),
    "cusparse": ("cusparse.h", r"CUSPARSE_VER_MAJOR\s+(\d+)"),
    "cusolver": ("cusolver_common.h", r"CUSOLVER_VER_MAJOR\s+(\d+)"),
}

_ROOT_VARIABLES = {_CUTLASS.header: "CUTLASS_PATH", "oneapi/ccl.hpp": "CCL_ROOT"}
_ALWAYS_THERE = ("c10", "torch", "pthread", "rt", "dl")  # torch or the compiler has these.


class Dependencies(NamedTuple):
    include_folders: tuple[Path, ...]
    libraries: dict[str, Path]  # by the name after -l
    travelling: tuple[Path, ...]
    header_stamps: tuple[str, ...]  # They change when the headers do, and so keep an older object from being reused.


class CudaHeaders:
    """Headers are judged by their text, because NVIDIA's wheels for CUDA 11 and 12 install into the same folders."""

    def __init__(self, environment: Environment) -> None:
        self._libraries = Libraries(environment)
        self.are_foreign = cache(self._are_foreign)

    def _are_foreign(self, folder: Path) -> bool:
        """Return whether a folder has headers for another version of a library than the one that torch needs."""
        for name, (header, pattern) in _VERSIONS.items():
            file = folder / header
            if stated := file.is_file() and re.search(r"#\s*define\s+" + pattern, file.read_text("latin-1")):
                needed = self._libraries.torchs_soname(f"lib{name}.so.{stated[1]}")
                if parse_version(needed.partition(".so.")[2])[:1] != (int(stated[1]),):
                    return True
        return False


class DependencyFinder:
    def __init__(
        self, environment: Environment, toolchain: Toolchain, python_headers: Path, conda: Conda | None
    ) -> None:
        """Without `conda`, nothing is downloaded."""
        self._environment = environment
        self._toolchain = toolchain
        self._conda = conda
        self._machine = MACHINES[environment.machine]
        self._cuda = parse_version(environment.cuda)[:2]
        self._libraries = Libraries(environment)
        self._cuda_headers = CudaHeaders(environment)
        self._stamp = cache(_stamp)
        # The compilers search these folders without being told to.
        self._searched = [
            *([toolchain.toolkit.headers] if toolchain.toolkit else []),
            *toolchain.compiler.include_folders(),
        ]
        has_headers = self._machine.name == HOST and (python_headers / "Python.h").is_file()
        self.python_headers = python_headers if has_headers else self._python()

    def find(self, recipe: Recipe) -> Dependencies:
        """Return the recipe's dependencies, or raise a BuildError that names what is missing."""
        included = {header for source in recipe.sources for header in source.outside_headers}
        included |= {package.header for package in INCLUDED_BY_TORCH if recipe.nvcc_flags}
        if (toolkit := self._toolchain.toolkit) and not toolkit.has_runtime:
            included |= {RUNTIME.header, CCCL.header}
        else:
            included -= {RUNTIME.header, CCCL.header}
        # Without a toolkit in the recipe, its CUDA headers are in a branch that is not compiled.
        known = _PACKAGES if recipe.uses_cuda else _OTHER_PACKAGES
        found = {package: self._header_folder(package) for package in known if package.header in included}
        packaged = package_folders(self._environment, "nvidia/*/include") if recipe.uses_cuda else []
        packaged = [folder for folder in packaged if not self._cuda_headers.are_foreign(folder)]
        if toolkit and recipe.nvcc_flags and self._machine.name != HOST and (toolkit.headers / "cccl").is_dir():
            # nvcc looks for these headers in the target's folder, which it lacks.
            found[CCCL] = toolkit.headers / "cccl"
        folders = [folder for folder in dict.fromkeys([*found.values(), *packaged]) if folder not in self._searched]
        # libaio.h describes system calls, so all its versions give the same code.
        stamped = {*packaged, *(folder for package, folder in found.items() if package is not _LIBAIO)}
        stamped |= {toolkit.headers} if toolkit and recipe.uses_cuda else set()
        names = [name for name in recipe.libraries if name.partition("_")[0] not in _ALWAYS_THERE]
        libraries = {name: self._library(name, recipe) for name in names}
        travelling = [file for name, file in libraries.items() if self._travels(name)]
        return Dependencies(tuple(folders), libraries, tuple(travelling), tuple(sorted(map(self._stamp, stamped))))

    def cuda_parts(self, headers: Collection[str], flags: Iterable[str]) -> Dependencies:
        """Return these headers of CUDA's, those that torch includes, and the libraries of CUDA's that the flags name.

        That is for code that we don't know, which has to bring all else itself.
        """
        if not self._toolchain.toolkit:
            return Dependencies((), {}, (), ())
        linked = tuple(dict.fromkeys(flag for flag in flags if flag.startswith("-l") and is_cuda_library(flag[2:])))
        source = Source("", outside_headers=frozenset(headers))
        return self.find(Recipe("", "", sources=(source,), nvcc_flags=("-c",), link_flags=linked))

    def _travels(self, name: str) -> bool:
        """torch 1.x has cuRAND compiled in, so the library that an op links is on no node without a toolkit."""
        if name == "curand" and parse_version(self._environment.torch_version) < (2, 0):
            return not package_folders(self._environment, "nvidia/curand/lib")
        return any(item.travels for item in _PACKAGES if item.library == name)

    def _header_folder(self, package: Package) -> Path:
        for folder in chain(self._searched, self._search(package, "include")):
            if package in CUDA_PACKAGES and self._cuda_headers.are_foreign(folder):
                continue
            if (folder / package.header).is_file():
                return folder
            if (folder / "cccl" / package.header).is_file():  # CUDA 13 keeps Thrust one level down.
                return folder / "cccl"
        raise self._missing(package, f"the header {package.header}")

    def _library(self, name: str, recipe: Recipe) -> Path:
        package = next((item for item in _PACKAGES if item.library == name), Package("", name, "", "install it"))
        plain = f"lib{name}.so"
        wanted, on_host = self._libraries.torchs_soname(plain), []
        if self._may_come_from_host(package):
            # torch's own copy comes first, because that is the one that nodes will have.
            folders = [*package_folders(self._environment, *PACKAGED_LIBRARIES, "torch/lib")]
            folders += [Path(flag[2:]) for flag in recipe.link_flags if flag.startswith("-L/")]
            folders += self._toolchain.toolkit.library_folders if self._toolchain.toolkit else ()
            loaded = self._libraries.find(wanted) if wanted != plain else None
            on_host = [*_libraries_in(name, folders), loaded, self._toolchain.compiler.library(plain)]
        for file in chain(filter(None, on_host), _libraries_in(name, self._search(package, "lib"))):
            soname = elf.linkage(file).soname
            if self._libraries.torchs_soname(soname) == soname and elf.machine_of(file) in (None, self._machine.name):
                return file.resolve()
        raise self._missing(package, f"the library {wanted}")

    def _search(self, package: Package, kind: str) -> Iterator[Path]:
        """Yield the `include` or `lib` folders where the package may be. If none will do, install the package."""
        if self._may_come_from_host(package):
            # A variable is the user's own choice, so it comes before what pip happens to have installed.
            root = os.environ.get(_ROOT_VARIABLES.get(package.header, ""))
            yield from [Path(root, kind).absolute()] if root else []
            yield from package_folders(self._environment, f"nvidia/*/{kind}", f"cutlass_library/source/{kind}")
            yield from _named_by_variables(kind)
            prefix = self._environment.prefix
            yield from (prefix / "targets" / self._machine.cuda_target / kind, prefix / kind)
        if self._conda and package.archive and self._cuda < FIRST_CONDA_NVCC:
            prefix = NvidiaArchives(self._conda.settings, self._environment).install(package.archive)
            yield from (prefix / kind, prefix / kind / "stubs")
        elif self._conda and package.conda:
            prefix = self._install(self._conda.for_machine(self._machine.name), package, kind)
            yield from (*prefix.glob(f"targets/*/{kind}"), prefix / kind, *prefix.glob("targets/*/lib/stubs"))

    def _may_come_from_host(self, package: Package) -> bool:
        """A library that is copied into a portable wheel must not be the host's, which needs the host's glibc."""
        return not (package.travels and self._toolchain.compiler.is_managed)

    def _install(self, conda: Conda, package: Package, kind: str) -> Path:
        cuda = self._cuda
        if package is _CUTLASS:
            major = 4 if cuda >= (13, 0) else 3
            return conda.install(f"cutlass-{major}", [f"cutlass {major}.*"], alone=True)
        if package not in CUDA_PACKAGES:
            return conda.install(package.conda, [package.conda], alone=True)
        # The -dev package has only the headers, and the library is a hundred times their size.
        name = package.conda if kind == "include" else removesuffix(package.conda, "-dev")
        name = name.format(platform=self._machine.conda_platform)
        cuda = max(cuda, FIRST_CONDA_NVCC) if package is DRIVER else cuda  # The driver has one soname for all.
        return conda.install(f"{name}-cuda-{cuda[0]}.{cuda[1]}", *for_cuda(name, cuda), alone=True)

    def _python(self) -> Path:
        abi, version = self._environment.abi, self._environment.python_version
        cause, fix = f"Python.h is missing for {self._environment.python}:", "install python3-dev or python3-devel."
        if not self._conda or not abi[2:].isdigit():
            raise BuildError(cause, fix=fix)
        choices = [[f"python {version}.* *_{build}"] for build in (abi, "cpython")]
        try:
            conda = self._conda.for_machine(self._machine.name)
            return conda.install(f"python-{version}", *choices, alone=True) / f"include/python{version}"
        except Unavailable as error:
            raise BuildError(cause, fix=f"{fix} {error}") from None

    def _missing(self, package: Package, what: str) -> BuildError:
        other = ", or use --toolchain auto" if package.conda and not self._conda else ""
        return BuildError(f"{what} is missing:", fix=package.fix + other)


def _libraries_in(name: str, folders: Iterable[Path]) -> Iterator[Path]:
    """pip's packages have only the versioned name, and older torch wheels add a hash to it."""
    for folder in folders:
        for pattern in (f"lib{name}.so*", f"lib{name}-????????.so*"):
            yield from (file for file in sorted(folder.glob(pattern)) if file.is_file())


def _stamp(folder: Path) -> str:
    """Return a digest of the path, the size and the time of each file in a folder."""
    files = []
    for parent, _, names in os.walk(folder.resolve()):
        for file in (os.path.join(parent, name) for name in names):
            with suppress(OSError):  # A link may lead nowhere.
                status = os.stat(file)
                files.append((file, status.st_size, status.st_mtime_ns))
    return fingerprint(sorted(files))


def _named_by_variables(kind: str) -> list[Path]:
    """Return the folders that environment modules set, and those that DeepSpeed's advice for libaio sets."""
    listing, flags, option = ("CPATH", "CFLAGS", "-I") if kind == "include" else ("LIBRARY_PATH", "LDFLAGS", "-L")
    folders = os.environ.get(listing, "").split(":")
    folders += [flag[2:] for flag in shlex.split(os.environ.get(flags, "")) if flag.startswith(option)]
    return [Path(folder).absolute() for folder in folders if folder]
