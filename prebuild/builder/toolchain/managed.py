"""We install the managed tools ourselves: compilers, Pythons, and a system for QEMU to run checks in."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import NamedTuple

from ...machines import HOST, MACHINES
from ...messages import say
from ...node.environment import Environment
from ...versions import Version, dotted
from ..tool_folders import Unavailable
from .conda import Conda
from .runtime import make_runtime
from .tools import Compiler, Toolkit, compiler_at, toolkit_at

FIRST_CONDA_NVCC = (12, 0)
COMPILER_BYTES, TOOLKIT_BYTES = 650 * 10**6, 270 * 10**6  # roughly, once installed

_GLIBC = "2.28"


def compiler_name(major: int, glibc: str, machine: str) -> str:
    return f"g++-{major}-glibc-{glibc}" + ("" if machine == HOST else f"-for-{machine}")


def toolkit_name(cuda: Version) -> str:
    return f"nvcc-{dotted(cuda)}"


def managed_compiler(conda: Conda, major: int, glibc: str, machine: str = HOST) -> Compiler:
    """Return a g++ that compiles for `machine`. It is of this major version or, failing that, of the one before."""
    tool, platform = f"bin/{machine}-conda-linux-gnu-", MACHINES[machine].conda_platform

    def compiler_in(prefix: Path) -> Compiler:
        if not (compiler := compiler_at(prefix / f"{tool}g++", machine)):
            raise _broken(prefix)
        return compiler._replace(runtime=prefix / "runtime")

    def add_runtime(prefix: Path) -> None:
        shared, static = (compiler_in(prefix).library(name) for name in ("libstdc++.so", "libstdc++.a"))
        if not shared or not static:
            raise _broken(prefix)
        make_runtime(prefix / "runtime", shared, static, prefix / f"{tool}ranlib")

    choices = [[f"gxx_impl_{platform} {each}.*", f"sysroot_{platform} {glibc}.*"] for each in (major, major - 1)]
    return compiler_in(conda.install(compiler_name(major, glibc, machine), *choices, finish=add_runtime))


def managed_python(conda: Conda, version: str) -> Path:
    """Return the prefix of a whole Python, such as 3.11, with the libraries that torch expects of a system."""
    return conda.install(f"interpreter-{version}", [f"python {version}.*", "libstdcxx", "libgomp"])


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


class Emulator(NamedTuple):
    command: tuple[str, ...]
    python: str  # one for that machine
    variables: dict[str, str]  # These lead it to the environment's packages.
    cpu_level: int


def find_emulator(environment: Environment, conda: Conda) -> Emulator | None:
    """The Python and the C library that QEMU runs are installed once."""
    machine = MACHINES[environment.machine]
    program = f"qemu-{machine.name}"
    if not (qemu := shutil.which(program) or shutil.which(f"{program}-static")):
        say(f"There is no {program} here, so the ops are audited but not loaded.")
        return None

    def add_cpuinfo(system: Path) -> None:
        if machine.emulated_cpuinfo:
            (folder := next(system.glob("*/sysroot")) / "proc").mkdir(exist_ok=True)
            (folder / "cpuinfo").write_text(machine.emulated_cpuinfo)

    try:
        prefix = managed_python(conda.for_machine(machine.name), environment.python_version)
        packages = [f"sysroot_{machine.conda_platform} {_GLIBC}.*"]
        system = conda.install(f"emulated-{_GLIBC}-for-{machine.name}", packages, finish=add_cpuinfo)
    except Unavailable as error:
        say(f"Warning: the ops are audited but not loaded. {error.cause}")
        return None
    command = (qemu, "-L", str(next(system.glob("*/sysroot"))))
    variables = {"PYTHONPATH": ":".join(map(str, environment.path)), "QEMU_CPU": machine.emulated_cpu}
    variables["G_SLICE"] = "always-malloc"  # With the allocator of older GLibs, a child that QEMU forks can hang.
    return Emulator(command, str(prefix / "bin/python"), variables, machine.emulated_level)
