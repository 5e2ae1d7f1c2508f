"""The hardware that an op is built for."""

from __future__ import annotations

from typing import NamedTuple

from ..accelerators.arch import Arch, format_archs
from .cpu import level_name


class Target(NamedTuple):
    """One kind of node. It has no GPUs on the cpu accelerator, and several where one node mixes them."""

    cpu_level: int
    gpus: tuple[Arch, ...] = ()

    def __str__(self) -> str:
        level = level_name(self.cpu_level)
        return f"GPU {format_archs(self.gpus)} on {level}" if self.gpus else level


def combine(levels: tuple[int, ...], archs: tuple[Arch, ...], *, mixed: bool = False) -> tuple[Target, ...]:
    """Pair every CPU level with every arch or, for `mixed`, with all the archs in one node."""
    groups = [archs] if mixed or not archs else [(arch,) for arch in archs]
    return tuple(Target(level, gpus) for level in levels for gpus in groups)


def targets_to_build(levels: tuple[int, ...], archs: tuple[Arch, ...], *, mixed: bool) -> tuple[Target, ...]:
    """A job may be given just one of a mixed node's GPUs, so each arch is a target alone too."""
    return tuple(dict.fromkeys(combine(levels, archs) + combine(levels, archs, mixed=mixed)))
