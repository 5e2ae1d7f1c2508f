"""What to build and for which hardware, as values. The command line, fleets, misses and `doctor` all make them."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, NamedTuple

from ..accelerators.arch import Arch, format_archs
from .cpu import level_name
from .ops import ALL, OpChoice

if TYPE_CHECKING:
    from .package import Spec

PLACEHOLDER = "COMMAND"  # It stands for a job's command line, which may hold a token, and so is never printed.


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


class BuildRequest(NamedTuple):
    """An empty field is left to the defaults of `dsprebuild build`, and so is a target's CPU level of 0."""

    ops: OpChoice = OpChoice()
    targets: tuple[Target, ...] = ()
    accelerator: str = ""
    toolchain: str = "auto"
    python: str = ""
    record: tuple[str, ...] = ()  # If there is a command here, what it loads is built, and `ops` does not count.
    packages: tuple[Spec, ...] = ()

    @property
    def archs(self) -> list[Arch]:
        return sorted({arch for target in self.targets for arch in target.gpus})

    @property
    def cpu_levels(self) -> list[int]:
        return sorted({target.cpu_level for target in self.targets} - {0})

    @property
    def is_mixed(self) -> bool:
        return any(len(target.gpus) > 1 for target in self.targets)

    def arguments(self, cache: str = "") -> list[str]:
        """Return the words that follow `dsprebuild` in the command that carries this out."""
        values = {
            "--ops": ALL if self.ops.is_everything else ",".join(self.ops.names),
            "--arch": format_archs(self.archs),
            "--cpu": ",".join(map(level_name, self.cpu_levels)),
            "--accelerator": self.accelerator,
            "--toolchain": self.toolchain if self.toolchain != "auto" else "",
            "--python": self.python,
            "--cache": cache,
        }
        if self.record:
            values.update({"--ops": "", "--accelerator": ""})
        words = ["build", *(word for spec in self.packages for word in ("--package", str(spec)))]
        for flag, value in values.items():
            words += [flag, value] if value else []
            if flag == "--accelerator" and self.is_mixed:
                words.append("--mixed")
        return [*words, "--record", "--", *self.record] if self.record else words

    def command(self, cache: str = "", program: str = "dsprebuild", start: tuple[str, ...] = ("build",)) -> str:
        """A lone arch is quoted too, so that the command stays right when someone adds `;9.0`."""
        words, archs = [*start, *self.arguments(cache)[1:]], format_archs(self.archs)
        return " ".join([program, *(f"'{word}'" if word == archs else shlex.quote(word) for word in words)])
