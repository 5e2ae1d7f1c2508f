"""Deciding which packages that compile in their `setup.py` are to be installed, and which have to be built first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packaging.version import Version

from ..accelerators import accelerator_with, has_gpus
from ..accelerators.arch import Arch, each_once
from ..accelerators.cuda.archs import why_cuda_cannot_build
from ..builder.targets import check_request, choose_targets
from ..doctor.log.installs import Package
from ..errors import DsprebuildError, UsageError
from ..installer.packages import packages_in
from ..load.store import LocalArtifact
from ..messages import say
from ..model.manifest import Artifact
from ..model.ops import OpChoice
from ..model.package import FORMS, Spec, name_of
from ..model.request import BuildRequest, combine
from ..model.wheel import Record
from ..node.environment import Environment
from ..package_lookups import look_up_packages
from ..resolver.packages import digest_at, gpus_of, installed_packages, source_of, why_unfit
from ..resolver.resolver import Resolver, open_resolver
from ..settings import Settings
from ..versions import parse_version
from .room import require_room


class PackagePlan(NamedTuple):
    """What to do for one package that the environment lacks."""

    request: BuildRequest
    found: Record | None  # None if it has to be built

    @property
    def spec(self) -> Spec:
        return self.request.packages[0]


def spec_in_log(environment: Environment, package: Package) -> Spec:
    """Return the spec of the package that a log blames. Only a name and a version come from the log."""
    if any(name_of(each.artifact.op) == package.name for each in installed_packages(environment)):
        return Spec(package.name)
    if not package.is_published:
        raise DsprebuildError(
            f"The log does not show where {package.name} came from, so nothing was changed.",
            fix="Name its release, folder, archive or git address with --package.",
        )
    installed = packages_in(environment).get(package.name)
    version = package.version or (installed and Version(installed.version).public)
    return Spec.parse(f"{package.name}=={version}" if version else package.name)


def plan_packages(environment: Environment, settings: Settings, given: BuildRequest) -> list[PackagePlan]:
    """Plan for the given packages or, if there are none, for those of ours that no longer fit."""
    resolver = open_resolver(environment, settings)
    ours = [each.artifact for each in installed_packages(environment)]
    specs = given.packages or [Spec.of(each.manifest) for each in ours if why_unfit(resolver, each)]
    plans = [plan for spec in specs for plan in _plan(resolver, spec, given, ours)]
    if plans:
        require_room(environment)
    return plans


def _plan(resolver: Resolver, spec: Spec, given: BuildRequest, ours: Sequence[Artifact]) -> Iterator[PackagePlan]:
    """Plan a package that is lacking. One that replaces ours keeps its release, and its GPUs beside this node's."""
    environment, archs, accelerator = resolver.environment, given.archs, given.accelerator
    for earlier in (each for each in ours if spec.name == name_of(each.op) or _is_from(spec, each)):
        spec = Spec.of(earlier.manifest) if spec == Spec(name_of(earlier.op)) else spec
        cuda = parse_version(environment.cuda)
        here = resolver.node.gpus if gpus_of(earlier) and not given.archs else ()
        served = [*gpus_of(earlier), *here]
        archs = [*archs, *(arch for arch in served if cuda and not why_cuda_cannot_build(cuda, arch))]
        had_gpus = has_gpus(earlier.manifest.identity.accelerator)
        if had_gpus and cuda and not (archs or gpus_of(earlier) or resolver.node.gpus):
            archs = [Arch(8, 0)]  # It has no GPU code, so any GPU will do for its setup.py.
        accelerator = accelerator or accelerator_with(archs or (had_gpus and cuda))
    accelerator = accelerator or (accelerator_with(archs) if archs else environment.default_accelerator)
    gpus, levels = each_once(archs) if has_gpus(accelerator) else (), tuple(given.cpu_levels)
    request = BuildRequest(OpChoice(), combine(levels or (0,), gpus), accelerator, given.toolchain, packages=(spec,))
    [lookup] = look_up_packages(resolver, request)
    if isinstance(lookup.found, Record):
        yield PackagePlan(request, lookup.found)
    elif not isinstance(lookup.found, LocalArtifact) and _may_build(spec, given, ours):
        request = request._replace(targets=choose_targets(environment, accelerator, levels, gpus, mixed=False))
        check_request(environment, request)
        yield PackagePlan(request, None)


def _is_from(spec: Spec, artifact: Artifact) -> bool:
    """Tell whether the wheel was built from this source, whose folder may have been edited or moved since."""
    return spec.names(artifact.manifest) or spec.names(artifact.manifest, digest_at(spec))


def _may_build(spec: Spec, given: BuildRequest, ours: Sequence[Artifact]) -> bool:
    """Tell whether its source may be run. A path that only a wheel names must still hold that wheel's source."""
    if not spec.path:
        return True
    if given.packages and not digest_at(spec):
        raise UsageError(f"Cannot read {spec.path}, and the cache has no wheel of it that fits.", fix=FORMS)
    if given.packages or digest_at(spec) in map(source_of, ours):
        return True
    say(f"Warning: a package no longer fits, and {spec.path} has changed or is gone. Name its source with --package.")
    return False
