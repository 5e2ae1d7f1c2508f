"""The one place that decides which artifact a node loads, or why none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import chain
from typing import Protocol

from ..accelerators.arch import Arch, format_archs
from ..lazy import NamedTuple
from ..versions import Version, dotted
from .cpu import level_name, runs_on
from .defects import lacking_mends, why_wrong
from .manifest import Artifact, Identity, Manifest, Requirements, Stack
from .providers import kind_of
from .support import is_portable


class Caller(Protocol):
    """A job's call for an op that it describes itself. Only the call can tell whether a build of that op fits it."""

    def misfits(self, manifest: Manifest, node: Facts) -> Iterator[tuple[Obstacle, str]]: ...


class OpRequest(NamedTuple):
    """An op to be loaded. Only the hook knows the builder; the accelerator implies it for the others."""

    op: str
    accelerator: str
    builder: str | None = None
    caller: Caller | None = None


class Facts(Protocol):
    """What selection asks about a node. It asks only about the dimensions that an artifact uses."""

    def stack(self, provider: str) -> Stack: ...
    @property
    def cpu_level(self) -> int: ...
    @property
    def gpus(self) -> tuple[Arch, ...]: ...
    @property
    def driver(self) -> Version | None:
        """The newest CUDA that the driver supports, if known."""

    def digest(self, provider: str, path: str) -> str | None:
        """Return the SHA-256 of a file of the provider's package."""

    def symbol_version(self, family: str) -> Version: ...
    def has_library(self, soname: str) -> bool: ...
    def torchs_soname(self, soname: str) -> str:
        """Return the version of this CUDA library that torch needs, or `soname` itself if torch needs none."""

    def distrust(self, artifact: Artifact) -> str | None:
        """Say why the node may not load this artifact, whether it fits or not."""


class Obstacle(IntEnum):
    """These are checked in this order, so an artifact with a later obstacle came nearer to fitting."""

    ENVIRONMENT = 1
    BUILDER = 2
    INPUTS = 3
    WRONG = 4
    UNKNOWN_REQUIREMENT = 5
    CUDA = 6
    GPU = 7
    CPU = 8
    SYMBOLS = 9
    LIBRARY = 10
    TRUST = 11


class Rejection(NamedTuple):
    artifact: Artifact
    obstacle: Obstacle
    reason: str


class Selection(NamedTuple):
    choice: Artifact | None
    rejections: list[Rejection]  # nearest first


def select(request: OpRequest, node: Facts, artifacts: Iterable[Artifact]) -> Selection:
    """Choose the fastest artifact that `node` can and may load."""
    fitting, rejections = [], []
    for artifact in sorted(artifacts, key=lambda artifact: artifact.id):
        if misfit := next(_misfits(request, node, artifact), None):
            rejections.append(Rejection(artifact, *misfit))
        else:
            fitting.append(artifact)
    choice = None
    for artifact in sorted(fitting, key=lambda artifact: _merit(artifact, node), reverse=True):
        if not (reason := node.distrust(artifact)):
            choice = artifact
            break
        rejections.append(Rejection(artifact, Obstacle.TRUST, reason))
    rejections.sort(key=lambda each: (-each.obstacle, each.artifact.manifest.requirements.cpu_level or 0))
    return Selection(choice, rejections)


def _misfits(request: OpRequest, node: Facts, artifact: Artifact) -> Iterator[tuple[Obstacle, str]]:
    yield from identity_misfits(request, node, artifact.manifest.identity)
    if reason := why_wrong(artifact.manifest):
        yield Obstacle.WRONG, reason
    if request.caller:
        yield from request.caller.misfits(artifact.manifest, node)
    needs = artifact.manifest.requirements
    for name in needs.unknown:
        yield Obstacle.UNKNOWN_REQUIREMENT, f"this dsprebuild does not understand its requirement {name[:64]!r}"
    yield from cuda_misfits(needs, node)
    newer = [each.gpu for each in needs.cubins[1:2]]
    if artifact.manifest.provenance.mixed and node.gpus and any(min(node.gpus) >= each for each in newer):
        yield Obstacle.GPU, f"it is for nodes that also have arch {needs.cubins[0]}, and lacks newer GPUs' features"
    if not kind_of(request.op).needs_exact_arch:
        yield from _unmet(needs, node)
    elif node.gpus and not set(node.gpus) & set(needs.cubins):
        yield Obstacle.GPU, f"it serves only arch {format_archs(needs.cubins)}"


def fits_environment(request: OpRequest, node: Facts, manifest: Manifest) -> bool:
    """Tell whether a build is right for the node's packages, whatever hardware it needs."""
    misfits = chain(identity_misfits(request, node, manifest.identity), cuda_misfits(manifest.requirements, node))
    return not any(misfits) and not why_wrong(manifest)


_FIELD_LABELS = {
    "python": "Python",
    "machine": "machine",
    "torch": "torch",
    "cuda": "torch's CUDA",
    "cxx11_abi": "torch's C++11 ABI",
    "torch_build": "torch's build ID",
}


def identity_misfits(request: OpRequest, node: Facts, identity: Identity) -> Iterator[tuple[Obstacle, str]]:
    provider = kind_of(request.op).name
    for field, label in _FIELD_LABELS.items():
        theirs, ours = getattr(identity.stack, field), getattr(node.stack(provider), field)
        if theirs != ours:
            yield Obstacle.ENVIRONMENT, f"{label} differs: it is for {theirs!r}, and here it is {ours!r}"
    if identity.op != request.op:
        yield Obstacle.BUILDER, f"it is another op, {identity.op}"
    if identity.accelerator != request.accelerator:
        yield Obstacle.BUILDER, f"it is for the {identity.accelerator} accelerator, not {request.accelerator}"
    if request.builder not in (None, identity.builder):
        yield Obstacle.BUILDER, f"it comes from the builder {identity.builder}, not {request.builder}"
    for path, digest in identity.package_inputs.items():
        if node.digest(provider, path) != digest:
            yield Obstacle.INPUTS, f"{provider}/{path} differs from the file that it was built from"


def cuda_misfits(needs: Requirements, node: Facts) -> Iterator[tuple[Obstacle, str]]:
    """An op shares streams and handles with torch, so another version of a CUDA library is wrong even if it is here."""
    for soname in needs.libraries:
        if (wanted := node.torchs_soname(soname)) != soname:
            yield Obstacle.CUDA, f"it was linked with {soname}, and this torch uses {wanted}"


def _unmet(needs: Requirements, node: Facts) -> Iterator[tuple[Obstacle, str]]:
    for gpu in node.gpus if needs.gpu_code else ():
        if not needs.code_for(gpu, node.driver):
            reason = f"it has GPU code for {format_archs(needs.gpu_code)}, which does not run on arch {gpu}"
            if node.driver and needs.code_for(gpu):
                reason += f" (its PTX needs a CUDA {dotted(needs.ptx_cuda)} driver, not {dotted(node.driver)})"
            yield Obstacle.GPU, reason
    if needs.cpu_level and not runs_on(needs.cpu_level, node.cpu_level):
        yield (
            Obstacle.CPU,
            f"it needs CPU level {level_name(needs.cpu_level)}, not {level_name(node.cpu_level)}",
        )
    for family, version in needs.symbols.items():
        if version > (found := node.symbol_version(family)):
            here = f"stops at {dotted(found)}" if found else "has none"
            yield Obstacle.SYMBOLS, f"it needs {family}_{dotted(version)}, and this node {here}"
    for soname in needs.libraries:
        if not node.has_library(soname):
            yield Obstacle.LIBRARY, f"it needs the library {soname}, which this node lacks"


def _merit(artifact: Artifact, node: Facts) -> tuple[object, ...]:
    needs, provenance = artifact.manifest.requirements, artifact.manifest.provenance
    fits = sorted(filter(None, (needs.code_for(gpu, node.driver) for gpu in needs.gpu_code and node.gpus)))
    return (
        not lacking_mends(artifact.manifest),
        all(code.is_cubin for code in fits),
        not provenance.mixed,
        fits,
        needs.cpu_level or 0,
        needs.cubins[-1:],  # With no GPU in sight, the build with the most features wins.
        standing(artifact),
    )


def standing(artifact: Artifact) -> tuple[bool, bool, int, int, int]:
    """Return a sort key for builds for the same hardware. The greater key is the better build."""
    needs, provenance = artifact.manifest.requirements, artifact.manifest.provenance
    is_mended = not lacking_mends(artifact.manifest)
    return (
        is_mended,
        is_portable(needs.symbols),
        provenance.generation,
        len(artifact.signatures),
        len(provenance.checks),
    )
