"""The commands that a `setup.py` has run, and the few changes that we make to them, each with its reason."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ...accelerators.arch import Arch, each_once
from ...model.cpu import for_level, is_native
from ...model.document import Document
from ...versions import Version
from ..extension import flags

# Each torch and its successors need this standard for their headers. torch keeps an older one that a package names.
_STANDARDS: dict[Version, int] = {(1, 12): 14, (2, 1): 17, (2, 14): 20}
_STANDARD = re.compile(r"(--?std=(?:c|gnu)\+\+)([12]\d)")
_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|cu|s)", re.IGNORECASE)
# Python's own flags write its folder on the build host into every binary.
_HOST_PATH = re.compile(r"-Wl,(--enable-new-dtags,)?(--?rpath(-link)?[,=]|-R,?)/[^,]*")
# The system's g++ searches these in any case, and ours must not take the host's C library from them.
_SYSTEM_FOLDER = re.compile(r"-I/usr/include/?|-L(/usr)?/lib(64)?(/\w+-linux-gnu)?/?")


class Step(NamedTuple):
    """One run of a compiler or of the linker."""

    tool: str  # gcc, g++ or nvcc
    words: tuple[str | Step, ...]  # A step stands for its output. Those that name our own output are left out.
    folder: str
    variables: tuple[tuple[str, str], ...]
    archs: tuple[Arch, ...] = ()  # They are taken out of nvcc's words.

    @classmethod
    def parse(cls, fields: Document) -> Step:
        """Read what `builder/package/scripts/recorder.py` has written."""
        inputs = {word: cls.parse(step) for word, step in fields["inputs"].items()}
        words, gpu_options = flags.split_nvcc(fields["words"]) if fields["tool"] == "nvcc" else (fields["words"], [])
        variables, archs = tuple(sorted(fields["variables"].items())), tuple(flags.archs_in(gpu_options))
        return cls(fields["tool"], tuple(inputs.get(word, word) for word in words), fields["folder"], variables, archs)

    @property
    def flags(self) -> list[str]:
        return [word for word in self.words if isinstance(word, str)]

    @property
    def source(self) -> str:
        """The file that it compiles, or nothing if it links."""
        return next(filter(_SOURCE.fullmatch, self.flags), "a file") if "-c" in self.flags else ""

    def walk(self) -> Iterator[Step]:
        """Yield the steps that it waits for, and then itself."""
        yield from (step for word in self.words if isinstance(word, Step) for step in word.walk())
        yield self

    def without_archs(self) -> Step:
        words = tuple(word.without_archs() if isinstance(word, Step) else word for word in self.words)
        return self._replace(words=words, archs=())


class Changes(NamedTuple):
    """What we change in a package's steps: the archs, the C++ standard, and whatever names the build host."""

    gpus: tuple[Arch, ...]
    unlisted: tuple[Arch, ...]  # those of `gpus` for which the package names no arch in any file
    avoided: tuple[Arch, ...]
    cpu_level: int
    torch: Version

    def applied(self, step: Step) -> Step:
        words = [self.applied(word) if isinstance(word, Step) else self._changed(word, step) for word in step.words]
        kept = [word for word in words if isinstance(word, Step) or not _is_dropped(word, step)]
        return step._replace(words=tuple(kept), archs=self._archs(step.archs) if step.tool == "nvcc" else ())

    def _changed(self, word: str, step: Step) -> str:
        if (standard := _STANDARD.fullmatch(word)) and any("torch/include" in flag for flag in step.flags):
            needed = _STANDARDS[max(first for first in _STANDARDS if first <= self.torch)]
            return f"{standard[1]}{max(int(standard[2]), needed)}"
        return for_level(word, self.cpu_level)

    def _archs(self, listed: Collection[Arch]) -> tuple[Arch, ...]:
        """A file that is only for other GPUs keeps one arch, because the other files call it."""
        if not listed:
            return self.gpus
        usable = [arch for arch in listed if arch.cubin not in self.avoided]
        # Code for one arch is written to work on later ones. On an earlier one, its kernels may be empty.
        later = [gpu for gpu in self.unlisted if any(arch.ptx_runs_on(gpu) for arch in listed)]
        chosen = [listed_for(gpu, usable) or _ptx_for(gpu, usable) for gpu in self.gpus if gpu not in later]
        return each_once([*filter(None, chosen), *later]) or (min(listed).cubin,)


def listed_for(gpu: Arch, listed: Iterable[Arch]) -> Arch | None:
    """Return the newest of a package's archs that runs on a GPU. Its authors have built and tried that one."""
    return max((arch._replace(ptx=gpu.ptx) for arch in listed if arch.cubin_runs_on(gpu.gpu)), default=None)


def _ptx_for(gpu: Arch, listed: Iterable[Arch]) -> Arch | None:
    """Return the arch whose PTX the driver would compile for a GPU, if a file has no cubin for it."""
    return max((arch for arch in listed if arch.ptx and arch.ptx_runs_on(gpu.gpu)), default=None)


def cpu_level_of(steps: Iterable[Step], native: int) -> int | None:
    """Return the CPU level that the unchanged steps need, where `native` stands in for the build host's."""
    words = [word for step in steps for word in step.flags]
    return max(flags.cpu_level_needed(words), native if is_native(words) else 0) or None


def _is_dropped(word: str, step: Step) -> bool:
    """A binary that links torch gets OpenMP from there. Any other needs the system's."""
    is_openmp_library = "-ltorch_cpu" in step.flags and not step.source and not flags.link_words([word])
    return is_openmp_library or bool(_SYSTEM_FOLDER.fullmatch(word) or _HOST_PATH.fullmatch(word))
