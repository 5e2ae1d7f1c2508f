"""How an op is compiled, as a provider tells the builder, and what the builder observes of a job's own code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Tuple

from ..accelerators.cuda.archs import AskedArchs
from .defects import Defect
from .request import Target
from .selection import Caller

Flags = Tuple[str, ...]


class Observation(NamedTuple):
    lookups: Mapping[str, bool]  # each path that a compiler looked for, and whether a file was there
    tools: Mapping[str, str]  # the toolchain's folders, each with the place that it stands for, if any
    binary: bytes
    run_paths: Sequence[str]  # where the binary tells the dynamic loader to look


class JobCall(Caller, Protocol):
    """A job's call for code that we don't know."""

    folder: str  # The compilers run there.
    variables: Mapping[str, str]  # those of the job's that compilers obey

    def inputs_of(self, observation: Observation) -> dict[str, str]:
        """Return the inputs by which a node can tell, with no compiler, that its own compile would read the same."""

    def differences(self, inputs: Mapping[str, str]) -> Iterator[str]:
        """Say how the job's files differ from a build's inputs."""


class Source(NamedTuple):
    """A file to compile. Paths are relative to the provider's root."""

    path: str
    files: tuple[str, ...] = ()  # itself, and the provider's headers that it includes
    outside_headers: frozenset[str] = frozenset()
    starts_with_torch: bool = False  # it includes torch's header before it defines anything that could affect it

    @property
    def is_cuda(self) -> bool:
        return self.path.endswith((".cu", ".cuh"))

    @property
    def includes_torch(self) -> bool:
        return any(header.startswith(("torch/", "ATen/")) for header in self.outside_headers)


class Recipe(NamedTuple):
    op: str
    builder: str
    builder_files: tuple[str, ...] = ()
    loads_first: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    cxx_flags: Flags = ()
    nvcc_flags: Flags = ()  # empty if no source is for the GPU
    link_flags: Flags = ()
    cpu_level: int | None = None  # None if the code is the same for every level
    mends: tuple[Defect, ...] = ()

    @property
    def source_files(self) -> list[str]:
        return sorted({file for source in self.sources for file in source.files})

    @property
    def uses_cuda(self) -> bool:
        """A recipe may need a toolkit for its headers alone."""
        return bool(self.nvcc_flags) or any(flag.endswith("cuda/include") for flag in self.cxx_flags)

    @property
    def libraries(self) -> list[str]:
        return [flag[2:] for flag in self.link_flags if flag.startswith("-l")]


class Curable(str):
    """This reason for having no recipe is one that the user can cure, unlike the hardware's or the release's."""


class Capture(NamedTuple):
    recipes: dict[str, dict[Target, Recipe | str]]  # a string says why there is no recipe
    python_headers: Path


class Recorded(NamedTuple):
    """A job has asked for this op."""

    op: str
    has_gpu_code: bool = False
    archs: AskedArchs = AskedArchs()
    cpu_level: int = 0  # the one that its flags need, or 0 if they suit any target
