"""The managed compilers are those that we install ourselves."""

from __future__ import annotations

from pathlib import Path

from ...model.words import Version, dotted
from .conda import Conda
from .folders import Unavailable
from .runtime import make_runtime
from .tools import Compiler, Toolkit, compiler_at, toolkit_at

FIRST_CONDA_NVCC = (12, 0)
COMPILER_BYTES, TOOLKIT_BYTES = 650 * 10**6, 270 * 10**6  # roughly, once installed
_TOOL = "bin/x86_64-conda-linux-gnu-"


def compiler_name(major: int, glibc: str) -> str:
    return f"g++-{major}-glibc-{glibc}"


def toolkit_name(cuda: Version) -> str:
    return f"nvcc-{dotted(cuda)}"


def managed_compiler(conda: Conda, major: int, glibc: str) -> Compiler:
    def add_runtime(prefix: Path) -> None:
        old = conda.install("libstdc++-8", ["libstdcxx-ng 8.5.*"], alone=True)
        static = next(prefix.glob("lib/gcc/*/*/libstdc++.a"), None) or next(prefix.rglob("libstdc++.a"))
        make_runtime(prefix / "runtime", old / "lib/libstdc++.so.6", static, prefix / f"{_TOOL}ranlib")

    specs = [f"gxx_impl_linux-64 {major}.*", f"sysroot_linux-64 {glibc}.*"]
    prefix = conda.install(compiler_name(major, glibc), specs, finish=add_runtime)
    if not (compiler := compiler_at(prefix / f"{_TOOL}g++")):
        raise _broken(prefix)
    return compiler._replace(runtime=prefix / "runtime")


def managed_toolkit(conda: Conda, cuda: Version) -> Toolkit:
    return toolkit_in(conda.install(toolkit_name(cuda), *for_cuda("cuda-nvcc-impl", cuda)))


def toolkit_in(prefix: Path) -> Toolkit:
    if not (toolkit := toolkit_at(prefix / "bin/nvcc")):
        raise _broken(prefix)
    return toolkit._replace(is_managed=True)


def for_cuda(package: str, cuda: Version) -> list[list[str]]:
    """Ask for the package of torch's own CUDA or, failing that, of the newest earlier one of that major version."""
    return [[package, f"cuda-version >={cuda[0]}.{first},<={dotted(cuda)}"] for first in (cuda[1], 0)]


def _broken(prefix: Path) -> Unavailable:
    return Unavailable(
        f"The compiler in {prefix} does not run.",
        fix="Delete that folder to install it again; if its filesystem "
        "is mounted noexec, set DSPREBUILD_BUILD_DIR to another.",
    )
