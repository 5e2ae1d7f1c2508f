"""The level of the CPU that we run on."""

from __future__ import annotations

from importlib import import_module

from .. import machines
from ..model.cpu import level_of


def cpu_level() -> int:
    features, vector_bits = import_module(f".{machines.HOST}.detect", machines.__name__).detect()
    return level_of(features, machines.HOST, vector_bits)


def level_to_assume(machine: str) -> int:
    """Return this CPU's level or, for another type of machine, the level that all of its CPUs have."""
    return cpu_level() if machine == machines.HOST else machines.MACHINES[machine].levels[0].number
