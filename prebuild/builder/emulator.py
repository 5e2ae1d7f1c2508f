"""Where QEMU is at hand, it runs the checks of ops that were built for another type of machine."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import NamedTuple

from ..machines import MACHINES
from ..messages import say
from ..node.environment import Environment
from .tool_folders import Unavailable
from .toolchain.conda import Conda
from .toolchain.managed import managed_python

_GLIBC = "2.28"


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
