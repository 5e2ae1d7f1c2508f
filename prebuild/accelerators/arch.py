"""A GPU's architecture as manifests store it, and where its code runs."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..lazy import NamedTuple

SUFFIXES = ("a", "f")
# CUDA promises neither that their cubins run on another GPU, nor that another GPU's cubins run on them.
_EMBEDDED = {"5.3", "6.2", "7.2", "8.7", "8.8", "10.1", "11.0"}


class Arch(NamedTuple):
    """A compute capability. As a build target it may also have a suffix or ask for PTX."""

    major: int
    minor: int
    suffix: str = ""  # `a` adds the instructions of this GPU alone, and `f` those that its family shares.
    ptx: bool = False

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}{'+PTX' if self.ptx else ''}"

    @property
    def number(self) -> str:
        """This is what follows `sm_` in nvcc's flags."""
        return f"{self.major}{self.minor}{self.suffix}"

    @property
    def gpu(self) -> Arch:
        """The GPU that this target is meant for."""
        return Arch(self.major, self.minor)

    @property
    def cubin(self) -> Arch:
        return self._replace(ptx=False)

    def cubin_runs_on(self, gpu: Arch) -> bool:
        if self.suffix == "a" or {str(self.gpu), str(gpu.gpu)} & _EMBEDDED:
            return self.gpu == gpu.gpu
        return self.major == gpu.major and self.minor <= gpu.minor

    def ptx_runs_on(self, gpu: Arch) -> bool:
        return self.cubin_runs_on(gpu) if self.suffix else self.gpu <= gpu.gpu


class Code(NamedTuple):
    """The code that a GPU takes from a binary. The greater is the better: any cubin beats PTX, then the newer arch."""

    is_cubin: bool
    arch: Arch


def best_code(cubins: Iterable[Arch], ptx: Iterable[Arch], gpu: Arch) -> Code | None:
    fits = [Code(True, arch) for arch in cubins if arch.cubin_runs_on(gpu)]
    return max([*fits, *(Code(False, arch) for arch in ptx if arch.ptx_runs_on(gpu))], default=None)


def each_once(archs: Collection[Arch]) -> tuple[Arch, ...]:
    """Sort the archs. One that is there both with and without PTX is kept with it."""
    return tuple(sorted({arch for arch in archs if arch.ptx or arch._replace(ptx=True) not in archs}))


def format_archs(archs: Iterable[Arch]) -> str:
    return ";".join(map(str, archs))
