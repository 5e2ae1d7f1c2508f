"""Questions about several ops at once. Each answer also covers the ops that they load first."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from ..backports import zip_strict
from ..errors import MissError, UnreachableError, UntrustedError
from ..load.store import LocalArtifact
from ..misses.advice import Miss, merged_fixes
from ..model.defects import lacking_mends
from ..model.gpu import Arch
from ..model.manifest import Artifact
from ..model.ops import in_load_order
from ..model.revocation import is_revoked
from ..model.selection import OpRequest, cuda_misfits, identity_misfits
from ..model.target import combine
from ..model.wheel import Record
from ..model.wrong import why_wrong
from ..node.environment import Environment
from ..node.facts import Description
from ..settings import Settings
from .resolver import FAULTS_OF_ONE_OP, Resolver, open_resolver

if TYPE_CHECKING:
    from ..cache.reader import Cache


class Lookup(NamedTuple):
    """The answer for one op: where an artifact was found, or a miss, or the fault of a file."""

    op: str
    hardware: str
    found: LocalArtifact | Record | None = None
    miss: Miss | None = None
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


def usual_ops(resolver: Resolver, accelerator: str) -> list[str]:
    """Return DeepSpeed's ops that were built for this environment or, if none was, its training set.

    Other providers' ops follow if they fit the node. Jobs may compile those, so one that does not fit is no miss.
    """
    environment, known = resolver.node.environment, resolver.known_ops(accelerator)
    further = [op for op in known if not environment.for_op(op).provider.is_primary]
    further = [lookup.op for lookup in look_up(resolver, accelerator, further) if lookup.found]
    if not environment.provider.is_primary:
        return further or known or environment.default_ops(accelerator)
    available = environment.provider.available_ops(accelerator)
    return ([op for op in known if op in available] or environment.provider.default_ops(accelerator)) + further


def look_up(resolver: Resolver, accelerator: str, ops: Iterable[str]) -> list[Lookup]:
    """Say what a job would load, with no download and no write."""
    return _each(_local_or_published, resolver, accelerator, ops)


def look_up_mended(resolver: Resolver, accelerator: str, ops: Iterable[str]) -> list[Lookup]:
    """As `look_up`, but the cache's mended build takes the place of a local one that lacks a mend."""

    def find(owner: Resolver, request: OpRequest) -> LocalArtifact | Record:
        found = _local_or_published(owner, request)
        if lacking_mends(found.artifact.manifest):
            with suppress(MissError, UntrustedError):
                if not lacking_mends((record := owner.published(request)).artifact.manifest):
                    return record
        return found

    return _each(find, resolver, accelerator, ops)


def _local_or_published(resolver: Resolver, request: OpRequest) -> LocalArtifact | Record:
    return resolver.local(request) or resolver.published(request)


def for_job_from_here(lookup: Lookup, environment: Environment) -> Lookup:
    """A build is no hit if a job with this process's variables would pass it over."""
    if not lookup.artifact:
        return lookup
    has_gpu_code = bool(lookup.artifact.manifest.requirements.gpu_code)
    reason = environment.for_op(lookup.op).provider.why_passed_over(has_gpu_code=has_gpu_code)
    return lookup._replace(found=None, fault=reason) if reason else lookup


def obtain_ops(resolver: Resolver, accelerator: str, ops: Iterable[str]) -> list[Lookup]:
    return _each(Resolver.obtain, resolver, accelerator, ops)


def fetch_ops(resolver: Resolver, accelerator: str, ops: Iterable[str]) -> list[Lookup]:
    """Revocations come first, so that a download that fails or drags on can't keep a revoked op in service."""
    with suppress(UnreachableError):  # Each op's own fetch reports that.
        for each in (resolver, *resolver.others):
            each.drop_revoked()
    return _each(Resolver.fetch, resolver, accelerator, ops)


def fixes_for(lookups: Iterable[Lookup]) -> list[str]:
    return merged_fixes(lookup.miss for lookup in lookups if lookup.miss)


def _each(
    find: Callable[[Resolver, OpRequest], LocalArtifact | Record],
    resolver: Resolver,
    accelerator: str,
    ops: Iterable[str],
) -> list[Lookup]:
    lookups, hardware = [], resolver.node.hardware(accelerator)

    def visit(op: str) -> Iterable[str]:
        try:
            lookup = Lookup(op, hardware, find(*resolver.for_op(op, accelerator)))
        except (MissError, UntrustedError) as error:
            lookup = Lookup(op, hardware, miss=error.miss)
        except FAULTS_OF_ONE_OP as error:
            lookup = Lookup(op, hardware, fault=str(error))
        lookups.append(lookup)
        return lookup.artifact.manifest.loads_first if lookup.artifact else ()

    in_load_order(ops, visit)
    return lookups


def records_for(resolver: Resolver, accelerator: str, ops: Iterable[str]) -> list[Record]:
    """Return what the resolver's node would take from the cache. A miss raises."""
    return _with_prerequisites(ops, lambda op: [Resolver.published(*resolver.for_op(op, accelerator))])


def records_for_any_hardware(
    resolver: Resolver, accelerator: str, ops: Iterable[str], *, must_exist: bool
) -> list[Record]:
    """Return every trusted build for the resolver's environment."""

    def builds_of(op: str) -> list[Record]:
        owner, request = resolver.for_op(op, accelerator)
        node = owner.node
        index = owner.cache.index(node.stack.key, op)
        revoked = owner.local_ops.revoked(op) | index.barred
        records = [
            record
            for record in index.understood
            if not any(identity_misfits(request, node, record.artifact.manifest.identity))
            and not any(cuda_misfits(record.artifact.manifest.requirements, node))
            and not why_wrong(record.artifact.manifest)
            and not node.distrust(record.artifact)
            and not is_revoked(record.artifact, revoked)
        ]
        return records or ([owner.published(request)] if must_exist else [])  # That raises the miss.

    return _with_prerequisites(ops, builds_of)


def require_fitting_ops(environment: Environment, settings: Settings, cache: Cache) -> None:
    """Raise a miss if the cache's ops for this torch are all for other sources, as after an upgrade."""
    resolver = open_resolver(environment, settings, other_node=Description())
    resolver.cache, key = cache, environment.stack.key
    artifacts = [artifact for op in cache.ops(key) for artifact in cache.index(key, op).artifacts]
    requests = [OpRequest(each.op, each.manifest.identity.accelerator) for each in artifacts]
    pairs = zip_strict(requests, artifacts)
    if artifacts and all(
        any(identity_misfits(request, resolver.node, each.manifest.identity)) for request, each in pairs
    ):
        misses = [lookup.miss for lookup in look_up(resolver, requests[0].accelerator, cache.ops(key)) if lookup.miss]
        if misses:
            raise MissError(
                f"None of the ops in {cache} fits {environment}: {misses[0].reason}.",
                fix="\n".join(merged_fixes(misses)),
            )


def _with_prerequisites(ops: Iterable[str], builds_of: Callable[[str], list[Record]]) -> list[Record]:
    found: dict[str, list[Record]] = {}

    def prerequisites(op: str) -> list[str]:
        found[op] = builds_of(op)
        return [first for record in found[op] for first in record.artifact.manifest.loads_first]

    return [record for op in in_load_order(ops, prerequisites) for record in found[op]]
