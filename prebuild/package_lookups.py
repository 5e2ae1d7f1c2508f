"""The questions that commands ask about packages that compile in their `setup.py`."""

from __future__ import annotations

from collections.abc import Sequence

from .accelerators import has_gpus
from .errors import MissError
from .load.store import LocalArtifact
from .lookups import Lookup
from .misses.advice import Advice
from .model.manifest import describe_hardware
from .model.ops import OpChoice
from .model.package import Spec, name_of, op_of
from .model.request import BuildRequest, combine
from .model.wheel import Record
from .resolver.packages import digest_at, find_package, gpus_of, installed_packages, source_of, why_misfit, why_unfit
from .resolver.resolver import Resolver


def look_up_packages(resolver: Resolver, request: BuildRequest) -> list[Lookup]:
    """Say which wheel serves each of the request's packages: the installed one, or else one of the cache's."""
    return [_look_up(resolver, spec, request) for spec in request.packages]


def _look_up(resolver: Resolver, spec: Spec, request: BuildRequest) -> Lookup:
    digest = digest_at(spec)
    if spec.can_change and isinstance(latest := find_package(resolver, spec, request), Record):
        digest = source_of(latest.artifact)  # The installed wheel may be of a branch's earlier commit.
    for local in installed_packages(resolver.environment):
        artifact = local.artifact
        is_named = spec.names(artifact.manifest, digest)
        if is_named and not why_misfit(artifact, resolver.node, request) and not why_unfit(resolver, artifact):
            return Lookup(artifact.op, _hardware(resolver, request), local)
    return _in_cache(resolver, spec, request, digest)


def _in_cache(resolver: Resolver, spec: Spec, request: BuildRequest, digest: str = "") -> Lookup:
    found, hardware = find_package(resolver, spec, request, digest), _hardware(resolver, request)
    if isinstance(found, Record):
        return Lookup(found.artifact.op, hardware, found)
    op = op_of(spec.name) if spec.name else str(spec)
    build = request._replace(ops=OpChoice(), packages=(spec,), python=resolver.environment.python)
    if has_gpus(request.accelerator) and not request.archs:  # The builder may see other GPUs, or none.
        build = build._replace(targets=combine(tuple(request.cpu_levels) or (0,), resolver.node.gpus))
    lead = "To build it" if build.archs or not has_gpus(request.accelerator) else "To build it, add your --arch to"
    return Lookup(op, hardware, miss=Advice(op, hardware, str(resolver.cache), found, lead, build))


def required_packages(resolver: Resolver, request: BuildRequest) -> list[Record]:
    """Return the cache's wheel for each of the request's packages. A miss is raised."""
    lookups = [_in_cache(resolver, spec, request) for spec in request.packages]
    for spec, lookup in zip(request.packages, lookups):
        if lookup.miss:
            raise MissError(f"No wheel of {spec} fits: {lookup.miss.reason}.", fix=lookup.miss.fix)
    return [lookup.found for lookup in lookups if isinstance(lookup.found, Record)]


def look_up_installed(resolvers: Sequence[Resolver]) -> list[Lookup]:
    """Say of each package that we have installed whether it still fits these nodes, as after an upgrade of torch."""
    packages = installed_packages(resolvers[0].environment)
    return [_judged(resolver, local) for local in packages for resolver in resolvers]


def _judged(resolver: Resolver, local: LocalArtifact) -> Lookup:
    op, hardware = local.artifact.op, resolver.node.hardware(local.artifact.manifest.identity.accelerator)
    if not (reason := why_unfit(resolver, local.artifact)):
        return Lookup(op, hardware, local)
    targets = combine((0,), resolver.node.gpus if gpus_of(local.artifact) else ())
    request = BuildRequest(targets=targets, python=resolver.environment.python, packages=(Spec(name_of(op)),))
    fix = request.command(start=("fix",))
    advice = Advice(op, hardware, "", f"the installed wheel no longer fits: {reason}", "To replace it", BuildRequest())
    return Lookup(op, hardware, miss=advice._replace(command=fix))


def _hardware(resolver: Resolver, request: BuildRequest) -> str:
    if not request.archs:
        return resolver.node.hardware(request.accelerator)
    return describe_hardware(tuple(request.archs), min(request.cpu_levels, default=None))
