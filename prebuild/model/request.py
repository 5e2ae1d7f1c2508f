"""What to build, as a value. The command line, fleets, misses and `doctor` all make one."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from ..accelerators.arch import Arch, format_archs
from .cpu import level_name
from .ops import ALL, OpChoice
from .target import Target


class BuildRequest(NamedTuple):
    """An empty field is left to the defaults of `dsprebuild build`, and so is a target's CPU level of 0."""

    ops: OpChoice = OpChoice()
    targets: tuple[Target, ...] = ()
    accelerator: str = ""
    toolchain: str = "auto"
    python: str = ""
    record: tuple[str, ...] = ()  # If there is a command here, what it loads is built, and `ops` does not count.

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
        words = ["build"]
        for flag, value in values.items():
            words += [flag, value] if value else []
            if flag == "--accelerator" and self.is_mixed:
                words.append("--mixed")
        return [*words, "--record", "--", *self.record] if self.record else words

    def command(self, cache: str = "", program: str = "dsprebuild", verb: str = "build") -> str:
        """A lone arch is quoted too, so that the command stays right when someone adds `;9.0`."""
        words, archs = [verb, *self.arguments(cache)[1:]], format_archs(self.archs)
        return " ".join([program, *(f"'{word}'" if word == archs else shlex.quote(word) for word in words)])
