"""What the builder needs in order to compile a job's own code as that job would, and what it observes meanwhile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..accelerators.arch import Arch, best_code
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


class AskedArchs(NamedTuple):
    """The GPU code that a job asks its own compile for."""

    named: tuple[Arch, ...] = ()
    has_visible: bool = True  # It also asks for the archs of the GPUs that it sees.

    def code_for(self, gpu: Arch, cuda: Version) -> Arch:
        """Return the arch whose code the job's build would run on a GPU or, if it would have none, the GPU's own."""
        own = (buildable_for(cuda, gpu.gpu) or gpu.gpu)._replace(ptx=gpu.ptx)
        archs = [arch for arch in self.named if not why_cuda_cannot_build(cuda, arch)]
        archs += [own] if self.has_visible else []
        code = best_code(archs, [arch for arch in archs if arch.ptx], gpu.gpu)
        return code.arch if code else own
