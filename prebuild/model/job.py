"""What the builder needs in order to compile a job's own code as that job would, and what it observes meanwhile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..accelerators.arch import Arch
from ..accelerators.cuda.archs import buildable_for, why_cuda_cannot_build
from ..versions import Version
from .selection import Caller


class Observation(NamedTuple):
    lookups: Mapping[str, bool]  # each path that a compiler looked for, and whether a file was there
    tools: Mapping[str, str]  # the toolchain's folders, each with the place that it stands for, if any
    binary: bytes
    run_paths: Sequence[str]  # where the binary tells the dynamic loader to look


class Job(Caller, Protocol):
    """A job's call for code that we don't know."""

    folder: str  # The compilers run there.
    variables: Mapping[str, str]  # those of the job's that compilers obey

    def inputs_of(self, observation: Observation) -> dict[str, str]:
        """Return the inputs by which a node can tell, with no compiler, that its own compile would read the same."""

    def differences(self, inputs: Mapping[str, str]) -> Iterator[str]:
        """Say how the job's files differ from a build's inputs."""


def best_code(archs: Iterable[Arch], gpu: Arch) -> Arch | None:
    """Return the arch whose code a GPU takes from a binary that has these. Any cubin beats PTX."""
    fits = [(arch.cubin_runs_on(gpu), arch) for arch in archs]
    usable = [(is_cubin, arch) for is_cubin, arch in fits if is_cubin or (arch.ptx and arch.ptx_runs_on(gpu))]
    return max(usable)[1] if usable else None


class AskedArchs(NamedTuple):
    """The GPU code that a job asks its own compile for."""

    named: tuple[Arch, ...] = ()
    has_visible: bool = True  # It also asks for the archs of the GPUs that it sees.

    def code_for(self, gpu: Arch, cuda: Version) -> Arch:
        """Return the arch whose code the job's build would run on a GPU or, if it would have none, the GPU's own."""
        own = (buildable_for(cuda, gpu.gpu) or gpu.gpu)._replace(ptx=gpu.ptx)
        archs = [arch for arch in self.named if not why_cuda_cannot_build(cuda, arch)]
        return best_code([*archs, own] if self.has_visible else archs, gpu.gpu) or own
