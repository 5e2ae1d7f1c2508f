"""What a provider needs in order to make recipes for another type of machine."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from ..machines import MACHINES, Machine
from ..model.recipe import Source
from ..node import elf
from ..node.environment import Environment
from .sources import text_of

_PYBIND_TAG = re.compile(rb"__pybind11_internals_v\d+(_[a-z]+)(_[a-z]+)(_cxxabi\d+)")


def facts_of_torch(environment: Environment) -> dict[str, object]:
    """Return what `torch.utils.cpp_extension` asks torch's binaries for, since they cannot be imported here."""
    with elf.mapped(environment.torch / "lib/libtorch_python.so") as image:
        tag = _PYBIND_TAG.search(image)
        words = [word.decode() for word in tag.groups()] if tag else [None] * 3
    names = ("_PYBIND11_COMPILER_TYPE", "_PYBIND11_STDLIB", "_PYBIND11_BUILD_ABI")
    constants = {**dict(zip(names, words)), "_GLIBCXX_USE_CXX11_ABI": environment.cxx11_abi}
    return {"folder": str(environment.torch), "constants": constants, "path": list(map(str, environment.path))}


def why_for_other_machine(root: Path, sources: Iterable[Source], machine: Machine) -> str | None:
    """Find a source that includes another machine's intrinsics outside any `#if`."""
    owners = {header: each.name for each in MACHINES.values() if each != machine for header in each.own_headers}
    for source in sources:
        depth = 0
        for word, header in re.findall(r"(?m)^\s*#\s*(if|endif|include)(?:\s*<(.*?)>)?", text_of(root / source.path)):
            depth += {"if": 1, "endif": -1}.get(word, 0)
            if not depth and header in owners:
                return f"its sources are for {owners[header]} only: {source.path} includes {header}"
    return None
