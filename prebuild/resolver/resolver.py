"""Getting the right artifact onto a node. The hook, `status`, `fetch` and the prologs all come here."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, TypeVar, Union

from ..errors import CorruptError, DiskError, DsprebuildError, ForbiddenError, NewerFormatError, UnreachableError
from ..lazy import cached_property
from ..load.local import INSTALLED_WHEEL, LocalOps
from ..load.store import LocalArtifact, Store
from ..messages import say
from ..model.revocation import is_revoked
from ..model.selection import OpRequest, select
from ..model.wheel import Record
from ..node.environment import Environment
from ..node.facts import Description, Node
from ..node.libraries import Libraries
from ..settings import Settings
from ..settings.keys import read_trusted_keys
from .revocations import remember_revoked
from .stores import readable_stores, refused_stores, writable_store

if TYPE_CHECKING:
    from ..cache.index import OpIndex
    from ..cache.reader import Cache
    from ..misses.advice import Miss

FAULTS_OF_ONE_OP = (CorruptError, NewerFormatError)  # They say nothing about the other ops.
_PROBE_SECONDS = 2
Candidate = TypeVar("Candidate", bound=Union[LocalArtifact, Record])


def open_resolver(
    environment: Environment,
    settings: Settings,
    *,
    other_node: Description | None = None,
    store: Store | None = None,
    libraries: Libraries | None = None,
) -> Resolver:
    """Return the resolver for this node or for another. `store` replaces the stores that the settings give."""
    node = Node(environment, read_trusted_keys(settings.trusted_keys), other_node, libraries)
    resolver = Resolver(settings, node, [] if other_node else [store] if store else None)
    for provider in environment.others:
        other = open_resolver(environment.of(provider), settings, other_node=other_node, store=store)
        other.main = resolver
        resolver.others.append(other)
    return resolver


class Resolver:
    """A lookup is one pass: look locally, read the index, select, download. A miss is explained afterwards."""

    def __init__(self, settings: Settings, node: Node, stores: list[Store] | None = None) -> None:
        """Without `stores`, the settings give them. The last is written to, and another node has none."""
        self.settings = settings
        self.node = node
        self._stores = stores
        self._stack = node.stack.key
        self._reporting_seconds = 0.0
        self.others: list[Resolver] = []  # those of the environment's further providers
        self.main: Resolver | None = None  # the one whose cache this one shares

    @cached_property
    def cache(self) -> Cache:
        from ..cache.chain import open_chain  # A warm node never needs it.

        return self.main.cache if self.main else open_chain(self.settings)

    def for_op(self, op: str, accelerator: str) -> tuple[Resolver, OpRequest]:
        """Return the resolver of the op's provider, and what to ask it."""
        provider = self.node.environment.for_op(op).provider
        resolver = next((each for each in self.others if each.node.environment.provider is provider), self)
        accelerator = accelerator if provider.is_primary else resolver.node.environment.default_accelerator
        return resolver, OpRequest(op, accelerator)

    @property
    def local_ops(self) -> LocalOps:
        """The stores are looked for each time, since another rank may just have made one."""
        if self._stores is not None:
            return LocalOps(self.node.environment, self._stores)
        return LocalOps(self.node.environment, readable_stores(self.settings), refused_stores(self.settings))

    def close(self) -> None:
        """Give up the connection to the cache, if there is one. The next question opens it again."""
        if "cache" in vars(self):
            self.cache.close()

    def local(self, request: OpRequest) -> LocalArtifact | None:
        """Return the best that the node has. On this node, that takes no lock, subprocess, write or request."""
        candidates = self.local_ops.artifacts(request.op)
        if candidates and self._stores == []:  # What another node knows to be revoked is out of reach.
            revoked = self._index(request.op).barred
            candidates = [each for each in candidates if not is_revoked(each.artifact, revoked)]
        return self._best(request, candidates)

    def published(self, request: OpRequest) -> Record:
        """Return the best that the cache has for this node."""
        index = self._index(request.op)
        if record := self._best(request, self._unrevoked(request.op, index)):
            return record
        raise self._miss(request, index)

    def revoked(self, op: str) -> set[str]:
        """Return the ids and binaries that this node, or any of its caches, knows to be revoked."""
        return self.local_ops.revoked(op) | self._index(op).barred

    def obtain(self, request: OpRequest) -> LocalArtifact:
        """Return an artifact to load. However many ranks ask at once, one downloads."""
        return self.local(request) or self._download(request, takes_local=True)

    def fetch(self, request: OpRequest) -> LocalArtifact:
        """As `obtain`, but a warm node asks too: for revocations, and for a better build."""
        try:
            return self._download(request, takes_local=False)
        except UnreachableError as error:
            if not (local := self.local(request)):
                raise
            say(f"Keeping this node's {request.op}. {error}")
            return local

    def report(self, miss: Miss, index: OpIndex, *, is_waiting: bool = False) -> None:
        """Leave a report of this node's miss in the caches. Whatever goes wrong with that is no fault of the job."""
        if self.settings.report_misses and self.node.environment.provider.reports_misses_of(miss.op):
            from ..misses.reporting import report_of, send_report

            main, started = self.main or self, time.monotonic()
            with suppress(Exception):
                report, spent = report_of(miss, self.node, index), 0 if is_waiting else main._reporting_seconds
                send_report(report, self.cache, self._writable_store(), self.settings, spent)
            if not is_waiting:  # A rank that waits for a worker loses no time by reporting.
                main._reporting_seconds += time.monotonic() - started

    def drop_revoked(self) -> None:
        """Check every op on this node. An index that can't be read does not keep the others from being checked."""
        store = self._writable_store()
        for op in sorted(self.local_ops.names()):
            with suppress(*FAULTS_OF_ONE_OP, ForbiddenError, DiskError):
                if not self._take_revocations(store, op, self._index(op)):
                    say(f"There is no cache at {self.cache}, so revocations were not checked.")
                    return

    def is_available(self, request: OpRequest) -> bool:
        """Answer DeepSpeed's probes, which run in every process. A warm node never asks the cache for them."""
        with suppress(Exception):  # A load reports the fault. A probe must not fail `import deepspeed`.
            return bool(self.local(request)) or request.op in self._ops_last_listed
        return False

    def known_ops(self, accelerator: str) -> list[str]:
        """Return the ops of which this node or the cache has some build for this environment, or may have."""
        environment, further = self.node.environment, self.others
        if not environment.provider.is_primary:
            return [op for each in (self, *further) for op in each._current_ops()]
        own = self._known_ops(accelerator)
        if own or accelerator == environment.default_accelerator:
            with suppress(UnreachableError):  # The node's own ops of DeepSpeed's are enough to go by.
                return own + [op for each in further for op in each._current_ops()]
        return own

    def _current_ops(self) -> list[str]:
        """Another provider's builds for a release that is not installed are of no interest."""
        environment = self.node.environment
        return self._known_ops(environment.default_accelerator, environment.provider.version)

    def _known_ops(self, accelerator: str, release: str | None = None) -> list[str]:
        local, unreadable = self.local_ops, set()
        artifacts = [each.artifact for op in local.names() for each in local.artifacts(op)]
        artifacts = [artifact for artifact in artifacts if artifact.stack == self.node.stack]
        try:
            for op in self.cache.ops(self._stack):
                try:
                    artifacts += self._index(op).artifacts
                except FAULTS_OF_ONE_OP:
                    unreadable.add(op)
        except UnreachableError as error:
            if not artifacts:
                raise
            say(f"Going by this node's own ops. {error}")
        artifacts = [each for each in artifacts if release in (None, each.manifest.provenance.version)]
        return sorted({each.op for each in artifacts if each.manifest.identity.accelerator == accelerator} | unreadable)

    def _download(self, request: OpRequest, *, takes_local: bool) -> LocalArtifact:
        from .turns import turn_to_fetch

        store = self._writable_store()
        with turn_to_fetch(store, self._stack, request.op, str(self.cache)):
            if takes_local and (fetched_meanwhile := self.local(request)):
                return fetched_meanwhile
            index = self._index(request.op)
            has_cache = self._take_revocations(store, request.op, index)
            found = self._unpack_best(store, request, index)
        if not found:
            error = self._miss(request, index)
            if error.miss:
                self.report(error.miss, index)
            raise error
        if has_cache:
            with suppress(DsprebuildError):
                store.keep_note("listed", self._ops_listed, self._stack)
        return found

    def _unpack_best(self, store: Store, request: OpRequest, index: OpIndex) -> LocalArtifact | None:
        """Take the best of the node's builds and the cache's. A damaged wheel gives way to the next best."""
        candidates: list[LocalArtifact | Record] = [*self.local_ops.artifacts(request.op)]
        candidates += self._unrevoked(request.op, index)
        damage: CorruptError | None = None
        while best := self._best(request, candidates):
            try:
                found = best if isinstance(best, LocalArtifact) else store.add(self.cache, best)
            except CorruptError as error:
                candidates.remove(best)
                damage = damage or error
                continue
            if damage:
                say(f"Warning: taking {found.artifact} in place of a damaged build. {damage}")
            return found
        if damage:
            raise damage
        return None

    def _best(self, request: OpRequest, candidates: Sequence[Candidate]) -> Candidate | None:
        """Of two copies of one build, the earlier wins. A damaged copy in a store is passed over."""
        remaining = list(candidates)
        while choice := select(request, self.node, [each.artifact for each in remaining]).choice:
            best = next(each for each in remaining if each.artifact is choice)
            if not isinstance(best, LocalArtifact) or best.is_intact():
                return best
            if best.source == INSTALLED_WHEEL:
                raise CorruptError(
                    f"The files in {best.folder} are not what their manifest says.",
                    fix="Install that wheel again with `pip install --force-reinstall`, or uninstall it.",
                )
            remaining.remove(best)
        return None

    def _miss(self, request: OpRequest, index: OpIndex) -> DsprebuildError:
        from ..cache.chain import why_incomplete
        from ..misses.explain import explain_miss
        from ..misses.origin import for_pip_route

        if cause := why_incomplete(index):
            return UnreachableError(
                f"No {request.op} within reach fits this node, and one cache could not be asked. {cause}",
                fix="Try again when it answers.",
            )
        local = self.local_ops
        intact = [each.artifact for each in local.artifacts(request.op) if each.is_intact()]
        revoked, builder_python = local.revoked(request.op), self.settings.python_that_builds
        miss = explain_miss(request, self.node, self.cache, index, intact, revoked, builder_python)
        miss = miss._replace(upstream=", ".join(map(str, self.cache.members[1:])))
        return (miss if self._stores == [] else for_pip_route(miss, request, self)).error()

    def _index(self, op: str) -> OpIndex:
        return self.cache.index(self._stack, op)

    def _unrevoked(self, op: str, index: OpIndex) -> list[Record]:
        revoked = self.local_ops.revoked(op) | index.barred
        return [record for record in index.records if not is_revoked(record.artifact, revoked)]

    def _take_revocations(self, store: Store, op: str, index: OpIndex) -> bool:
        """Returns False if the index is empty only because there is no cache, as on a disk that is not mounted."""
        from ..cache.chain import why_incomplete

        if not (index.records or index.revoked or why_incomplete(index) or self.cache.exists()):
            return False
        remember_revoked(store, self._stack, op, index.barred)
        if not why_incomplete(index):
            with suppress(DiskError):
                store.keep_note("checked", [str(int(time.time()))], self._stack, op)
        return True

    @cached_property
    def _ops_listed(self) -> list[str]:
        return self.cache.ops(self._stack)

    @cached_property
    def _ops_last_listed(self) -> list[str]:
        """What the cache had at the last fetch. Only a node with no ops at all asks it now."""
        if (local := self.local_ops).names():
            return local.last_listed()
        from ..cache.chain import open_chain

        with suppress(Exception), closing(open_chain(self.settings._replace(timeout=_PROBE_SECONDS))) as cache:
            return cache.ops(self._stack)
        return []

    def _writable_store(self) -> Store:
        return self._stores[-1] if self._stores else writable_store(self.settings)
