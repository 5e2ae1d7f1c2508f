"""The headers and libraries that recipes need from outside DeepSpeed: found, installed, or named as missing."""

import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import BuildError
from ..model.words import parse_version
from ..node.installation import Installation
from ..node.libraries import PACKAGED_LIBRARIES
from .recipe import Recipe
from .toolchain import Toolchain
from .toolchain.conda import Conda, Unavailable
from .toolchain.managed import for_cuda


class Package(NamedTuple):
    header: str
    library: str
    conda: str  # the conda-forge package that has them, if one does
    fix: str
    travels: bool = False  # nodes often lack it, and it is small: a copy goes into the wheel


def _cuda_library(name: str, header: str) -> Package:
    return Package(header, name, f"lib{name}-dev", f"install the CUDA toolkit's lib{name} development files")


# torch's CUDA headers include these, whatever the op does.
_INCLUDED_BY_TORCH = (
    _cuda_library("cublas", "cublas_v2.h"),
    _cuda_library("cusparse", "cusparse.h"),
    _cuda_library("cusolver", "cusolverDn.h"),
)
_CUDA_PACKAGES = (
    *_INCLUDED_BY_TORCH,
    _cuda_library("curand", "curand.h"),
    _cuda_library("curand", "curand_kernel.h"),
    _cuda_library("cufile", "cufile.h"),
    Package("", "cuda", "cuda-driver-dev_linux-64", "install the CUDA toolkit's stub of the driver"),
    Package("cuda_profiler_api.h", "", "cuda-profiler-api", "install the CUDA toolkit's profiler API"),
    Package("nccl.h", "nccl", "nccl", "install NCCL's development files"),
)
_CUTLASS = Package("cutlass/cutlass.h", "", "cutlass", "set CUTLASS_PATH to a checkout of CUTLASS 3.1 or newer")
_OTHER_PACKAGES = (
    _CUTLASS,
    Package("libaio.h", "aio", "libaio", "install libaio-dev (Debian, Ubuntu) or libaio-devel (RHEL)", True),
    Package("oneapi/ccl.hpp", "ccl", "", "install oneCCL and set CCL_ROOT"),
)
_PACKAGES = _CUDA_PACKAGES + _OTHER_PACKAGES

_ALWAYS_THERE = ("c10", "torch", "pthread", "rt", "dl")  # torch or the compiler has these


class Provisions(NamedTuple):
    """What one recipe gets."""

    include_folders: tuple[Path, ...]
    libraries: dict[str, Path]  # by the name after -l
    travelling: tuple[Path, ...]


class Supplies:
    def __init__(
        self, installation: Installation, toolchain: Toolchain, python_headers: Path, conda: Conda | None
    ) -> None:
        """Without `conda`, nothing is downloaded."""
        self._installation = installation
        self._toolchain = toolchain
        self._conda = conda
        self._default_headers = toolchain.compiler.include_folders()
        self.python_headers = python_headers if (python_headers / "Python.h").is_file() else self._python()

    def provide(self, recipe: Recipe) -> Provisions:
        """Raises a BuildError that names what is missing."""
        included = {header for source in recipe.sources for header in source.outside_headers}
        included |= {package.header for package in _INCLUDED_BY_TORCH if recipe.nvcc_flags}
        # Without a toolkit in the recipe, its CUDA headers are in a branch that is not compiled.
        known = _PACKAGES if recipe.uses_cuda else _OTHER_PACKAGES
        folders = [self._header_folder(package) for package in known if package.header in included]
        folders += self._installation.package_folders("nvidia/*/include") if recipe.uses_cuda else []
        names = [name for name in recipe.libraries if name.partition("_")[0] not in _ALWAYS_THERE]
        libraries = {name: self._library(name, recipe) for name in names}
        travelling = [libraries[item.library] for item in _PACKAGES if item.travels and item.library in libraries]
        return Provisions(tuple(dict.fromkeys(filter(None, folders))), libraries, tuple(travelling))

    def _header_folder(self, package: Package) -> Path | None:
        """None if the compiler finds it by itself."""
        toolkit = self._toolchain.toolkit
        if _holding(package.header, [*self._default_headers, *([toolkit.headers] if toolkit else [])]):
            return None
        found = _holding(package.header, self._search(package, "include"))
        if not found:
            raise self._missing(package, f"the header {package.header}")
        return found

    def _library(self, name: str, recipe: Recipe) -> Path:
        package = next((item for item in _PACKAGES if item.library == name), Package("", name, "", "install it"))
        listed = [flag[2:] for flag in recipe.link_flags if flag.startswith("-L/")]
        toolkit = self._toolchain.toolkit
        # torch's own copy comes first, because that is the one that nodes will have.
        folders = [*self._installation.package_folders(*PACKAGED_LIBRARIES, "torch/lib"), *map(Path, listed)]
        folders += toolkit.library_folders if toolkit else ()
        found = _library_in(name, folders) or self._toolchain.compiler.library(f"lib{name}.so")
        if found and self._may_come_from_host(package):
            return found.resolve()
        if found := _library_in(name, self._search(package, "lib")):
            return found.resolve()
        raise self._missing(package, f"the library lib{name}.so")

    def _search(self, package: Package, kind: str) -> Iterator[Path]:
        """The folders of a kind, `include` or `lib`, where the package may be. The last is an install."""
        if self._may_come_from_host(package):
            yield from self._installation.package_folders(f"nvidia/*/{kind}", f"cutlass_library/source/{kind}")
            roots = [os.environ.get(name) for name in ("CUTLASS_PATH", "CCL_ROOT")]
            yield from (Path(root, kind) for root in roots if root)
            yield from _named_by_variables(kind)
            prefix = self._installation.prefix
            yield from (prefix / "targets/x86_64-linux" / kind, prefix / kind)
        if self._conda and package.conda:
            prefix = self._install(self._conda, package, kind)
            yield from (prefix / "targets/x86_64-linux" / kind, prefix / kind, *prefix.glob("targets/*/lib/stubs"))

    def _may_come_from_host(self, package: Package) -> bool:
        """The host's copy of a library that travels would tie a portable wheel to the host's glibc."""
        return not (package.travels and self._toolchain.compiler.is_managed)

    def _install(self, conda: Conda, package: Package, kind: str) -> Path:
        cuda = parse_version(self._installation.environment.cuda)[:2]
        if package is _CUTLASS:
            major = 4 if cuda >= (13, 0) else 3
            return conda.install(f"cutlass-{major}", [f"cutlass {major}.*"], alone=True)
        if package not in _CUDA_PACKAGES:
            return conda.install(package.conda, [package.conda], alone=True)
        # The -dev package has only the headers, and the library is a hundred times their size.
        name = package.conda if kind == "include" else package.conda.removesuffix("-dev")
        return conda.install(f"{name}-cuda-{cuda[0]}.{cuda[1]}", *for_cuda(name, cuda), alone=True)

    def _python(self) -> Path:
        abi = self._installation.environment.python
        problem = f"Python.h is missing for {self._installation.python}: install python3-dev or python3-devel."
        if not self._conda or not abi[2:].isdigit():
            raise BuildError(problem)
        version = f"3.{abi[3:]}"
        choices = [[f"python {version}.* *_{build}"] for build in (abi, "cpython")]
        try:
            return self._conda.install(f"python-{version}", *choices, alone=True) / f"include/python{version}"
        except Unavailable as error:
            raise BuildError(f"{problem} {error}") from None

    def _missing(self, package: Package, what: str) -> BuildError:
        other = ", or use --toolchain auto" if package.conda and not self._conda else ""
        return BuildError(f"{what} is missing: {package.fix}{other}")


def _holding(header: str, folders: Iterable[Path]) -> Path | None:
    return next((folder for folder in folders if (folder / header).is_file()), None)


def _library_in(name: str, folders: Iterable[Path]) -> Path | None:
    """pip's packages have only the versioned name."""
    files = (file for folder in folders for file in sorted(folder.glob(f"lib{name}.so*")) if file.is_file())
    return next(files, None)


def _named_by_variables(kind: str) -> list[Path]:
    """Where environment modules point, and where DeepSpeed's own advice for libaio does."""
    listing, flags, option = ("CPATH", "CFLAGS", "-I") if kind == "include" else ("LIBRARY_PATH", "LDFLAGS", "-L")
    folders = os.environ.get(listing, "").split(":")
    folders += [flag[2:] for flag in shlex.split(os.environ.get(flags, "")) if flag.startswith(option)]
    return [Path(folder).absolute() for folder in folders if folder]
