"""The questions that commands ask about several ops. Each answer also covers the ops that they load first."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from .accelerators.arch import Arch
from .cache.reader import Cache
from .errors import MissError, UnreachableError
from .load.store import LocalArtifact
from .misses.advice import Advice, merged_fixes
from .misses.explain import explain
from .misses.reporting import report_miss
from .model.defects import lacking_mends
from .model.manifest import Artifact
from .model.ops import in_load_order
from .model.providers import kind_of
from .model.request import combine
from .model.selection import OpRequest, identity_misfits
from .model.wheel import Record
from .node.environment import Environment
from .node.facts import Description
from .providers.catalog import choose_ops, provider_of, providers_in
from .resolver.records import records_for
from .resolver.resolver import FAULTS_OF_ONE_OP, Miss, Resolver, open_resolver
from .settings import Settings


class Lookup(NamedTuple):
    """The answer for one op: where an artifact was found, or a miss, or the fault of a file."""

    op: str
    hardware: str
    found: LocalArtifact | Record | None = None
    miss: Advice | None = None
    fault: str = ""

    @property
    def artifact(self) -> Artifact | None:
        return self.found.artifact if self.found else None

    @property
    def source(self) -> str:
        return self.found.source if isinstance(self.found, LocalArtifact) else "cache" if self.found else ""

    @property
    def reason(self) -> str:
        """Why there is no artifact."""
        return self.miss.reason if self.miss else self.fault


def resolvers_for(
    environment: Environment, settings: Settings, levels: tuple[int, ...], archs: tuple[Arch, ...], *, mixed: bool
) -> list[Resolver]:
    """Return a resolver for each kind of node that the hardware describes or, with none given, for this node."""
    if not archs and not levels:
        return [open_resolver(environment, settings)]
    nodes = [Description(gpus or None, level or None) for level, gpus in combine(levels or (0,), archs, mixed=mixed)]
    return [open_resolver(environment, settings, other_node=node) for node in nodes]


def built_ops(resolver: Resolver, accelerator: str) -> list[str]:
    """Return the known ops, or none if nobody has built for this accelerator.

    Most providers have one build for all accelerators, which only shows that the default one is in use.
    """
    environment, known = resolver.environment, resolver.known_ops(accelerator)
    differing = {kind for kind in environment.providers if kind.accelerator_variable}
    is_in_use = accelerator == environment.default_accelerator or any(kind_of(op) in differing for op in known)
    return known if is_in_use or not differing else []


def usual_ops(resolver: Resolver, accelerator: str, *, may_be_empty: bool = False) -> list[str]:
    """Return the ops that were built for this environment or, if none was, its training set.

    An op that jobs may compile counts only if it fits the node, since its lack is no miss.
    """
    environment, known, ops = resolver.environment, resolver.known_ops(accelerator), []
    for provider in providers_in(environment):
        own = [op for op in known if kind_of(op) is provider.kind]
        if provider.kind.is_optional:
            ops += [lookup.op for lookup in look_up(resolver, accelerator, own) if lookup.found]
        else:
            available = provider.available_ops(accelerator)
            ops += [op for op in own if op in available] or provider.default_ops(accelerator)
    if ops or known or may_be_empty:
        return ops or known
    return list(choose_ops(environment, accelerator, None).names)


def usual_anywhere(resolvers: Iterable[Resolver], accelerator: str, *, may_be_empty: bool = False) -> list[str]:
    """Return the usual ops of all of these nodes."""
    ops = [op for each in resolvers for op in usual_ops(each, accelerator, may_be_empty=may_be_empty)]
    return list(dict.fromkeys(ops))


def look_up(resolver: Resolver, accelerator: str, ops: Iterable[str]) -> list[Lookup]:
    """Say what a job would load, with no download and no write."""
    return _each(lambda request: resolver.local(request) or resolver.published(request), resolver, accelerator, ops)


def without_other_packs(lookups: Iterable[Lookup]) -> list[Lookup]:
    """Leave out the packs of kernels that do not fit. Each serves one arch, and no build could change that."""
    return [each for each in lookups if not (each.miss and kind_of(each.op).needs_exact_arch)]


def look_up_mended(resolver: Resolver, accelerator: str, ops: Iterable[str]) -> list[Lookup]:
    """As `look_up`, but the cache's mended build takes the place of a local one that lacks a mend."""

    def find(request: OpRequest) -> LocalArtifact | Record | Miss:
        local = resolver.local(request)
        if local and not lacking_mends(local.artifact.manifest):
            return local
        published = resolver.published(request)
        is_mended = isinstance(published, Record) and not lacking_mends(published.artifact.manifest)
        return local if local and not is_mended else published

    return _each(find, resolver, accelerator, ops)


def for_job_from_here(lookup: Lookup, environment: Environment) -> Lookup:
    """Turn a hit into a fault if a job with this process's variables would pass its build over."""
    if not lookup.artifact:
        return lookup
    has_gpu_code = bool(lookup.artifact.manifest.requirements.gpu_code)
    reason = provider_of(environment, lookup.op).why_passed_over(has_gpu_code=has_gpu_code)
    return lookup._replace(found=None, fault=reason) if reason else lookup


def obtain_ops(resolver: Resolver, accelerator: str, ops: Iterable[str]) -> list[Lookup]:
    return _each(resolver.obtain, resolver, accelerator, ops, reports=True)


def fetch_ops(resolver: Resolver, accelerator: str, ops: Iterable[str]) -> list[Lookup]:
    """Fill the store. Revoked ops go first, so that a download that fails or drags on can't keep one in service."""
    with suppress(UnreachableError):  # Each op's own fetch reports that.
        resolver.drop_revoked()
    return _each(resolver.fetch, resolver, accelerator, ops, reports=True)


def fixes_for(lookups: Iterable[Lookup]) -> list[str]:
    return merged_fixes(lookup.miss for lookup in lookups if lookup.miss)


def _each(
    find: Callable[[OpRequest], LocalArtifact | Record | Miss],
    resolver: Resolver,
    accelerator: str,
    ops: Iterable[str],
    *,
    reports: bool = False,
) -> list[Lookup]:
    lookups, hardware = [], resolver.node.hardware(accelerator)

    def answer(op: str) -> Lookup:
        if not isinstance(found := find(resolver.request_for(op, accelerator)), Miss):
            return Lookup(op, hardware, found)
        advice = explain(resolver, found)
        if reports:
            report_miss(resolver, found, advice)
        return Lookup(op, hardware, miss=advice)

    def visit(op: str) -> Iterable[str]:
        try:
            lookup = answer(op)
        except FAULTS_OF_ONE_OP as error:
            lookup = Lookup(op, hardware, fault=str(error))
        lookups.append(lookup)
        return lookup.artifact.manifest.loads_first if lookup.artifact else ()

    in_load_order(ops, visit)
    return lookups


def required_records(
    resolver: Resolver, accelerator: str, ops: Iterable[str], *, any_hardware: bool = False
) -> list[Record]:
    """As `records_for`, but a miss is raised."""
    records, misses = records_for(resolver, accelerator, ops, any_hardware=any_hardware)
    if misses:
        raise explain(resolver, misses[0]).error()
    return records


def require_fitting_ops(environment: Environment, settings: Settings, cache: Cache) -> None:
    """Raise a miss if the cache's ops for this torch are all for other sources, as after an upgrade."""
    resolver = open_resolver(environment, settings, other_node=Description())
    resolver.cache, ops = cache, cache.ops(environment.key)
    identities = [artifact.manifest.identity for op in ops for artifact in resolver.index(op).artifacts]
    misfits = (any(identity_misfits(OpRequest(each.op, each.accelerator), resolver.node, each)) for each in identities)
    if identities and all(misfits):
        lookups = look_up(resolver, identities[0].accelerator, ops)
        if misses := [lookup for lookup in lookups if lookup.miss]:
            cause = f"None of the ops in {cache} fits {environment}: {misses[0].reason}."
            raise MissError(cause, fix="\n".join(fixes_for(misses)))
