"""The flags that the builder adds for nvcc."""

from __future__ import annotations

from collections.abc import Iterable

from ...accelerators.arch import Arch
from ...model.recipe import Flags

_NVCC_WITH_THREADS = (11, 2)


def gencode(archs: Iterable[Arch]) -> Flags:
    """Return nvcc's arch flags. PTX must be asked for, so that an unplanned GPU is a miss and not a slow start."""
    codes = [(arch.number, kind) for arch in archs for kind in (("sm", "compute") if arch.ptx else ("sm",))]
    return tuple(f"-gencode=arch=compute_{number},code={kind}_{number}" for number, kind in codes)


def thread_flags(nvcc_version: tuple[int, ...], spare_jobs: int, cuda_units: int) -> Flags:
    """nvcc reads a file anew for each arch. With threads, it compiles for several at once."""
    threads = 1 + spare_jobs // cuda_units
    return (f"--threads={threads}",) if threads > 1 and nvcc_version >= _NVCC_WITH_THREADS else ()
