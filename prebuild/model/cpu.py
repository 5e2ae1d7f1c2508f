"""CPU levels: how people write them, and where their code runs. `machines/` lists them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Set

from ..errors import UsageError
from ..machines import MACHINES, Machine
from ..text import split_list

_LEVELS = {level.number: level for machine in MACHINES.values() for level in machine.levels}
LEVELS_BY_NAME = {level.name: number for number, level in _LEVELS.items()}
_SPELLINGS = {name: number for number, level in _LEVELS.items() for name in (level.name, *level.aliases)}
_NATIVE = r"-m(?:arch|cpu)=native(?![\w+])"  # nvcc passes it on inside a flag of its own.


def level_name(level: int) -> str:
    return _LEVELS[level].name


def short_name(level: int) -> str:
    """Return the shortest spelling, such as `v3` or `sve`."""
    return min((_LEVELS[level].name, *_LEVELS[level].aliases), key=len)


def march_of(level: int) -> str:
    return _LEVELS[level].march


def is_native(flags: Iterable[str]) -> bool:
    """Tell whether a compiler's flags ask for the CPU of the host that compiles."""
    return any(re.search(_NATIVE, flag) for flag in flags)


def for_level(flag: str, level: int) -> str:
    """Put a level in place of the build host's CPU, whose code would die on an older one."""
    return re.sub(_NATIVE, f"-march={march_of(level)}", flag).replace("-mtune=native", "-mtune=generic")


def machine_of(level: int) -> Machine:
    return next(machine for machine in MACHINES.values() if _LEVELS[level] in machine.levels)


def features_of(level: int) -> set[str]:
    below = [each for each in machine_of(level).levels if each.number <= level]
    return {feature for each in below for feature in each.added_features.split()}


def level_of(features: Set[str], machine: str = "x86_64", vector_bits: int = 0) -> int:
    """Return the highest level of a CPU that has these features."""
    first, *others = MACHINES[machine].levels
    fitting = [each for each in others if features_of(each.number) <= features and each.vector_bits in (0, vector_bits)]
    return max(each.number for each in (first, *fitting))


def runs_on(needed: int, level: int) -> bool:
    """Tell whether code for the level `needed` runs on a CPU of `level`."""
    are_kin = machine_of(needed) is machine_of(level)
    return needed == level or (needed < level and are_kin and not _LEVELS[needed].vector_bits)


def with_any_vectors(level: int) -> int:
    """Return the level with these features whose code runs with vectors of any length."""
    return level_of(features_of(level), machine_of(level).name) if _LEVELS[level].vector_bits else level


def required_level(target: int, flags: Iterable[str]) -> int:
    """Return the level that a compile for `target` gives. It fixes the vectors' length only if a flag says so."""
    bits = [int(found[1]) for flag in flags if (found := re.search(r"-msve-vector-bits=(\d+)", flag))]
    return level_of(features_of(target), machine_of(target).name, *bits[-1:])


def parse_levels(text: str) -> tuple[int, ...]:
    """Read a list such as `x86-64-v3,v4`. The result is sorted, each level once."""
    levels = set()
    for word in split_list(text) or [text]:
        if not (level := _SPELLINGS.get(word.lower().replace("_", "-"))):
            raise UsageError(
                f"{word[:40]!r} is not a CPU level.",
                fix="Choose from x86-64, x86-64-v2, x86-64-v3 (AVX2) and x86-64-v4 (AVX-512), or for Arm neon and sve.",
            )
        levels.add(level)
    return tuple(sorted(levels))


def parse_machine(text: str) -> str:
    for machine in MACHINES.values():
        if text.strip().lower() in (machine.name, *machine.aliases):
            return machine.name
    raise UsageError(f"{text[:40]!r} is not a type of machine.", fix=f"Choose from {' and '.join(MACHINES)}.")


def require_levels_of(machine: str, levels: Iterable[int]) -> None:
    for level in levels:
        if (other := machine_of(level).name) != machine:
            raise UsageError(
                f"{level_name(level)} is a CPU level of {other}, and this environment is for {machine}.",
                fix=f"Name an {other} environment, as with --requirements FILE --machine {other}.",
            )
