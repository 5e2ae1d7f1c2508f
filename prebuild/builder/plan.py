"""The plan lists the binaries that a build request needs and the cache lacks. The outcome says what became of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..accelerators.arch import Arch, format_archs
from ..backports import cache
from ..cache.index import OpIndex
from ..errors import DsprebuildError
from ..model.cpu import with_any_vectors
from ..model.defects import lacking_mends
from ..model.document import fingerprint
from ..model.manifest import Identity, describe_hardware
from ..model.ops import in_load_order
from ..model.recipe import Capture, Curable, Recipe
from ..model.request import BuildRequest, Target
from ..model.selection import OpRequest, cuda_misfits, identity_misfits
from ..model.support import is_portable
from ..model.wheel import Record
from ..node.environment import Environment
from ..node.facts import Node
from ..providers.base import Provider
from ..providers.catalog import default_ops
from ..text import table
from .packing import has_licences
from .targets import with_newer_gpus


class Build(NamedTuple):
    """A build is one binary on its way to being published."""

    recipe: Recipe
    identity: Identity
    archs: tuple[Arch, ...]
    mixed: bool
    generation: int
    reused: Record | None = None  # an artifact of the same recipe, which saves the compile

    @property
    def op(self) -> str:
        return self.recipe.op

    @property
    def source_digests(self) -> dict[str, str]:
        return {file: self.identity.inputs[file] for file in self.recipe.source_files}

    @property
    def recipe_digest(self) -> str:
        """This leaves out the op builder's files, since a release that changes only those gives the same binary."""
        recipe = self.recipe
        order = [source.path for source in recipe.sources]
        flags, edits = (recipe.cxx_flags, recipe.nvcc_flags, recipe.link_flags), (each.edits for each in recipe.mends)
        return fingerprint([order, self.source_digests, *flags, *edits])

    @property
    def hardware(self) -> str:
        return describe_hardware(self.archs, self.recipe.cpu_level)

    def __str__(self) -> str:
        return f"{self.op} ({self.hardware})"


class Refusal(NamedTuple):
    """A refusal says why an op cannot be built, for all targets or for some."""

    op: str
    hardware: str  # empty if for all
    reason: str
    is_error: bool

    def __str__(self) -> str:
        return f"Cannot build {self.op}{self.hardware and f' for {self.hardware}'}: {self.reason}."


@dataclass
class Plan:
    cached: list[Record] = field(default_factory=list)
    builds: list[Build] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)


class Failure(NamedTuple):
    op: str
    hardware: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op} ({self.hardware}) was not built: {self.reason}"


@dataclass
class Outcome:
    """What became of a build request."""

    plan: Plan = field(default_factory=Plan)
    published: list[Record] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    log: Path | None = None  # None if nothing was compiled
    error: DsprebuildError | None = None  # what stopped it, where other requests had to go on

    @property
    def records(self) -> list[Record]:
        return [*self.plan.cached, *self.published]

    @property
    def problems(self) -> list[Failure | Refusal]:
        return [*self.failures, *(refusal for refusal in self.plan.refusals if refusal.is_error)]

    @property
    def succeeded(self) -> bool:
        return not self.problems and not self.error

    def merged(self, other: Outcome) -> Outcome:
        ours, theirs = self.plan, other.plan
        plan = Plan(ours.cached + theirs.cached, ours.builds + theirs.builds, ours.refusals + theirs.refusals)
        log, error = self.log if self.failures else other.log or self.log, self.error or other.error
        return Outcome(plan, self.published + other.published, self.failures + other.failures, log, error)


class Planner:
    def __init__(
        self, request: BuildRequest, provider: Provider, host: Node, read_index: Callable[[str], OpIndex]
    ) -> None:
        self._request = request
        self._targets = with_newer_gpus(request.targets)
        self._host = host
        self._index = cache(read_index)
        self._stack, self._job = provider.stack, provider.job

    def without_recipes(self) -> Plan | None:
        """Return the plan if the cache covers the whole request. Finding that out needs no import of torch."""
        found: list[Record | None] = []

        def prerequisites(op: str) -> list[str]:
            found.extend(records := [self._covering(op, target) for target in self._targets])
            return [first for record in records if record for first in record.artifact.manifest.loads_first]

        in_load_order(self._request.ops.names, prerequisites)
        cached = {record.artifact.id: record for record in found if record}
        return Plan(list(cached.values())) if all(found) else None

    def targets_to_capture(self) -> list[Target]:
        """Return the targets and each of their GPUs alone, which shows whether mixing GPUs changes a recipe."""
        return list(dict.fromkeys([*self._targets, *(alone for target in self._targets for alone in _singles(target))]))

    def with_recipes(self, capture: Capture) -> Plan:
        plan = Plan()
        for op, recipes in sorted(capture.recipes.items()):
            groups: dict[tuple[Recipe, bool, Arch | None], set[Arch]] = defaultdict(set)
            refused: dict[Target, str] = {}
            for target in self._targets:
                recipe, alone = recipes[target], [recipes[single] for single in _singles(target)]
                if record := self._covering(op, target):
                    if record not in plan.cached:
                        plan.cached.append(record)
                elif reasons := [found for found in (recipe, *alone) if isinstance(found, str)]:
                    refused[target] = reasons[0]
                elif isinstance(recipe, Recipe):
                    mixed = any(found != recipe for found in alone)
                    gpus = target.gpus if recipe.nvcc_flags else ()
                    groups[recipe, mixed, min(gpus) if mixed and gpus else None].update(gpus)
            for (recipe, mixed, _), archs in groups.items():
                plan.builds.extend(self._builds(recipe, mixed, archs))
            plan.refusals.extend(self._refusals(op, refused, recipes))
        return plan

    def _covering(self, op: str, target: Target) -> Record | None:
        """Find an artifact that was built for this very target. One that merely runs there may lack features."""
        op_request = OpRequest(op, self._request.accelerator)
        for record in self._usable(op):
            manifest = record.artifact.manifest
            needs = manifest.requirements
            if (
                not any(identity_misfits(op_request, self._host, manifest.identity))
                and with_any_vectors(needs.cpu_level or target.cpu_level) == with_any_vectors(target.cpu_level)
                and (not needs.gpu_code or all(_has(record, arch) for arch in target.gpus))
                and _suits_oldest(record, target.gpus)
            ):
                return record
        return None

    def _usable(self, op: str) -> Iterator[Record]:
        for record in self._index(op).understood:
            symbols = record.artifact.manifest.requirements.symbols
            is_portable_enough = self._request.toolchain != "managed" or is_portable(symbols)
            is_faulty = self._is_outdated(record) or lacking_mends(record.artifact.manifest)
            if is_portable_enough and not is_faulty and not self._host.distrust(record.artifact):
                yield record

    def _is_outdated(self, record: Record) -> bool:
        """Tell whether a build links another CUDA, or comes from other files than the recorded job has."""
        manifest = record.artifact.manifest
        is_stale = self._job and any(self._job.differences(manifest.identity.inputs))
        return bool(is_stale) or any(cuda_misfits(manifest.requirements, self._host))

    def _generation(self, op: str) -> int:
        """Return a number that gives a rebuild new objects and a new id, and makes nodes prefer it."""
        index = self._index(op)
        wrong = [each.artifact.manifest.provenance.generation for each in index.records if self._is_outdated(each)]
        return len(index.revoked) + max(wrong, default=-1) + 1

    def _builds(self, recipe: Recipe, mixed: bool, archs: set[Arch]) -> Iterator[Build]:
        inputs = {
            file: self._host.digest(self._stack.provider, file) or ""
            for file in (*recipe.source_files, *recipe.builder_files)
        }
        identity = Identity(recipe.op, self._request.accelerator, recipe.builder, self._stack, inputs)
        build = Build(recipe, identity, (), mixed, self._generation(recipe.op))
        shares_a_node = any(len(target.gpus) > 1 for target in self._targets)
        for reused in self._usable(recipe.op) if not self._job else ():  # Only a compile shows a job's inputs.
            manifest = reused.artifact.manifest
            covered = {arch for arch in archs if _has(reused, arch)}
            is_twin = (manifest.provenance.recipe, manifest.provenance.mixed) == (build.recipe_digest, mixed)
            is_reusable = is_twin and _suits_oldest(reused, archs) and has_licences(manifest.files)
            if is_reusable and (covered == archs or (covered and not shares_a_node)):
                yield build._replace(archs=manifest.requirements.gpu_code, reused=reused)
                if not (archs := archs - covered):
                    return
        yield build._replace(archs=tuple(sorted(archs)))

    def _refusals(self, op: str, refused: dict[Target, str], recipes: dict[Target, Recipe | str]) -> Iterator[Refusal]:
        # What works for one target and fails for another is a matter of the hardware.
        is_broken = all(isinstance(each, Curable) for each in recipes.values())
        required = required_ops(self._host.environment, self._request)
        is_total = len(refused) == len(self._targets)
        for reason in dict.fromkeys(refused.values()):
            targets = [target for target in refused if refused[target] == reason]
            archs = sorted({arch for target in targets for arch in target.gpus})
            hardware = f"GPU {format_archs(archs)}" if 0 < len(archs) < len(self._request.archs) else ""
            hardware = hardware or ("" if is_total else ", ".join(map(str, targets)))
            is_error = (is_total and op in self._request.ops.named) or (is_broken and op in required)
            yield Refusal(op, hardware, reason, is_error)


def required_ops(environment: Environment, request: BuildRequest) -> set[str]:
    """Return the ops whose loss for a curable reason fails the build, because jobs would miss them later."""
    return {*request.ops.named, *default_ops(environment, request.accelerator)}


def _singles(target: Target) -> list[Target]:
    return [target._replace(gpus=(arch,)) for arch in target.gpus]


def _suits_oldest(record: Record, gpus: Collection[Arch]) -> bool:
    """A mixed artifact lacks the features of its newer archs, so only a job that has its oldest arch loads it."""
    manifest, oldest = record.artifact.manifest, tuple(arch.cubin for arch in sorted(gpus)[:1])
    return not manifest.provenance.mixed or manifest.requirements.cubins[:1] == oldest


def _has(record: Record, arch: Arch) -> bool:
    needs = record.artifact.manifest.requirements
    return arch.cubin in needs.cubins and (not arch.ptx or arch.cubin in needs.ptx)


def plan_table(plan: Plan) -> str:
    rows = [(build.op, build.hardware, _work(build)) for build in plan.builds]
    rows += [(each.artifact.op, each.artifact.manifest.requirements.hardware, "in the cache") for each in plan.cached]
    return table(sorted(rows), indent="  ")


def _work(build: Build) -> str:
    mends = [f"mend: {defect.name}" for defect in build.recipe.mends]
    return "; ".join(["republish" if build.reused else "compile", *mends])
