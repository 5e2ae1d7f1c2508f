"""The `dsprebuild build` command for a log. It is made of validated names alone: people will run it."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...model.gpu import parse_archs
from .scan import Hit


class Command(NamedTuple):
    ops: tuple[str, ...]  # with none, `build` takes the training set
    archs: tuple[str, ...]
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        words = ["dsprebuild build"]
        if self.ops:
            words.append(f"--ops {shlex.quote(','.join(self.ops))}")
        if self.archs:
            # Quoted even when alone, so that it stays right when someone adds `;9.0`.
            words.append(f"--arch '{';'.join(self.archs)}'")
        return " ".join([*words, *map(shlex.quote, self.options)])


def build_command(hits: Mapping[str, Hit], reported: Sequence[Hit]) -> Command | None:
    """None when prebuilding DeepSpeed's ops would not cure the root cause, `reported[0]`."""
    root = reported[0]
    if not root.rule.prebuilding_helps:
        return None
    if root.rule.name == "dsprebuild-miss":
        return None if "suggested-no-build" in hits else _suggested(hits, root)
    ops = {op for hit in reported for op in hit.values("op")}
    ops.update(_values(hits, "op", "step-failed", "adam-kernel-failed", "inference-code"))
    if not ops and "any-build-failed" in hits:
        return None  # another project's extension
    ops = ops or unfinished_loads(hits) or set(_values(hits, "op", "op-loaded"))
    return Command(tuple(sorted(ops)), _archs(hits, root))


def _suggested(hits: Mapping[str, Hit], miss: Hit) -> Command:
    """The hook knew its node, so what a miss asks for beats anything else in the log."""
    options = []
    if levels := {level for text in _values(hits, "cpu", "suggested-cpu") for level in text.split(",")}:
        options += ["--cpu", ",".join(sorted(levels))]
    if accelerators := _values(hits, "accelerator", "suggested-accelerator"):
        options += ["--accelerator", accelerators[0]]
    options += ["--mixed"] * ("suggested-mixed" in hits) + ["--toolchain", "managed"] * ("suggested-managed" in hits)
    archs = _sorted_archs(_values(hits, "arch", "suggested-arch"))
    return Command(tuple(sorted(miss.values("op"))), archs, tuple(options))


def unfinished_loads(hits: Mapping[str, Hit]) -> set[str]:
    return set(_values(hits, "op", "op-building", "op-loading")).difference(_values(hits, "op", "op-loaded"))


def _archs(hits: Mapping[str, Hit], root: Hit) -> tuple[str, ...]:
    gpus = _values(hits, "arch", "gpu")
    if root.rule.name == "no-kernel-image":
        return _sorted_archs(gpus)  # what the compiler was given is exactly what didn't work
    return _sorted_archs(root.values("arch") or _values(hits, "arch", "compiled-arch") or gpus)


def _values(hits: Mapping[str, Hit], field: str, *rules: str) -> list[str]:
    return [value for rule in rules if rule in hits for value in hits[rule].values(field)]


def _sorted_archs(texts: Iterable[str]) -> tuple[str, ...]:
    joined = ";".join(texts)
    return tuple(map(str, parse_archs(joined))) if joined else ()
