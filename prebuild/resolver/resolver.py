"""Getting the right artifact onto a node. The hook, `status`, `fetch` and the prologs all come here."""

from __future__ import annotations

import time
from contextlib import suppress

from ..cache.chain import open_chain
from ..cache.index import OpIndex
from ..cache.reader import Cache
from ..errors import CorruptError, DiskError, DsprebuildError, ForbiddenError, NewerFormatError, UnreachableError
from ..lazy import NamedTuple, cached_property
from ..load.local import LocalOps, best
from ..load.store import LocalArtifact
from ..messages import say
from ..model.manifest import Artifact
from ..model.providers import kind_of
from ..model.revocation import is_revoked
from ..model.selection import OpRequest, Rejection, select
from ..model.wheel import Record
from ..node.environment import Environment
from ..node.facts import Description, Node
from ..settings import Settings
from .stores import WritableStore, turn_to_fetch, writable_store

FAULTS_OF_ONE_OP = (CorruptError, NewerFormatError)  # They say nothing about the other ops.


class Miss(NamedTuple):
    """The answer that nothing fits a node. `misses/` puts it into words."""

    request: OpRequest
    listed: OpIndex  # the cache's index of the op
    rejections: list[Rejection]  # of the builds that are not revoked, the nearest first


def open_resolver(
    environment: Environment,
    settings: Settings,
    *,
    other_node: Description | None = None,
    store: WritableStore | None = None,
) -> Resolver:
    """Return the resolver for this node or for another. `store` replaces the stores that the settings give."""
    node = Node(environment, settings.read_keys(), other_node)
    return Resolver(settings, node, store, is_elsewhere=other_node is not None)


class Resolver:
    """A lookup is one pass: look locally, read the index, select, download."""

    def __init__(
        self, settings: Settings, node: Node, store: WritableStore | None = None, *, is_elsewhere: bool = False
    ) -> None:
        self.settings = settings
        self.node = node
        self.environment = node.environment
        self.is_elsewhere = is_elsewhere  # It answers for another node, whose stores are out of reach.
        self.reporting_seconds = 0.0  # what reports of its misses have cost
        self._store = store
        self._listed: set[str] = set()  # the keys whose list of ops it has noted in the store

    @cached_property
    def cache(self) -> Cache:
        return open_chain(self.settings)

    @property
    def local_ops(self) -> LocalOps:
        if self._store or self.is_elsewhere:
            return LocalOps(self.environment, [self._store] if self._store else [])
        return LocalOps.of(self.environment, self.settings)

    def writable_store(self) -> WritableStore:
        return self._store or writable_store(self.settings)

    def close(self) -> None:
        """Give up the connection to the cache, if there is one. The next question opens it again."""
        if "cache" in vars(self):
            self.cache.close()

    def request_for(self, op: str, accelerator: str) -> OpRequest:
        return OpRequest(op, self.environment.accelerator_for(kind_of(op), accelerator))

    def index(self, op: str) -> OpIndex:
        return self.cache.index(self.environment.key_of(op), op)

    def revoked(self, op: str) -> set[str]:
        """Return the ids and binaries that this node, or any of its caches, knows to be revoked."""
        return self.local_ops.revoked(op) | self.index(op).barred

    def unrevoked(self, op: str, index: OpIndex) -> list[Record]:
        revoked = self.local_ops.revoked(op) | index.barred
        return [record for record in index.records if not is_revoked(record.artifact, revoked)]

    def local(self, request: OpRequest) -> LocalArtifact | None:
        """Return the best that the node has. On this node, that takes no lock, subprocess, write or request."""
        candidates = self.local_ops.artifacts(request.op)
        if candidates and self.is_elsewhere:
            revoked = self.index(request.op).barred
            candidates = [each for each in candidates if not is_revoked(each.artifact, revoked)]
        return best(request, self.node, candidates)

    def published(self, request: OpRequest, index: OpIndex | None = None) -> Record | Miss:
        """Return the best that the cache has for this node. An index that was just read saves a request."""
        index = self.index(request.op) if index is None else index
        return best(request, self.node, self.unrevoked(request.op, index)) or self._miss(request, index)

    def obtain(self, request: OpRequest) -> LocalArtifact | Miss:
        """Return an artifact to load. However many ranks ask at once, one downloads."""
        return self.local(request) or self._download(request, takes_local=True)

    def fetch(self, request: OpRequest) -> LocalArtifact | Miss:
        """As `obtain`, but a warm node asks too: for revocations, and for a better build."""
        try:
            return self._download(request, takes_local=False)
        except UnreachableError as error:
            if not (local := self.local(request)):
                raise
            say(f"Keeping this node's {request.op}. {error}")
            return local

    def drop_revoked(self) -> None:
        """Check every op on this node. An index that can't be read does not keep the others from being checked."""
        store = self.writable_store()
        for op in sorted(self.local_ops.names()):
            with suppress(*FAULTS_OF_ONE_OP, ForbiddenError, DiskError):
                if not self._take_revocations(store, op, self.index(op)):
                    say(f"There is no cache at {self.cache}, so revocations were not checked.")
                    return

    def known_ops(self, accelerator: str) -> list[str]:
        """Return the ops of which this node or the cache has some build for this environment, or may have."""
        environment, local, unreadable = self.environment, self.local_ops, set()
        stacks = [environment.stack(provider.name) for provider in environment.providers]
        artifacts = [each.artifact for op in local.names() for each in local.artifacts(op)]
        artifacts = [artifact for artifact in artifacts if artifact.stack in stacks]
        try:
            for op in (op for stack in stacks for op in self.cache.ops(stack.key)):
                try:
                    artifacts += self.index(op).artifacts
                except FAULTS_OF_ONE_OP:
                    unreadable.add(op)
        except UnreachableError as error:
            if not artifacts:
                raise
            say(f"Going by this node's own ops. {error}")
        versions = {stack.provider: environment.version_of(stack.provider) for stack in stacks}

        def counts(artifact: Artifact) -> bool:
            """A build for another release is of interest only where its miss would stop a job."""
            provider, manifest = kind_of(artifact.op), artifact.manifest
            is_current = not provider.is_optional or manifest.provenance.version == versions.get(provider.name)
            return is_current and manifest.identity.accelerator == environment.accelerator_for(provider, accelerator)

        return sorted({artifact.op for artifact in artifacts if counts(artifact)} | unreadable)

    def note_listed(self, key: str, ops: list[str]) -> None:
        """Keep a stack's list of ops, so that neither a probe nor the next download asks for it."""
        self.writable_store().keep_note("listed", ops, key)
        self._listed.add(key)

    def _download(self, request: OpRequest, *, takes_local: bool) -> LocalArtifact | Miss:
        store, key = self.writable_store(), self.environment.key_of(request.op)
        with turn_to_fetch(store, key, request.op, str(self.cache)):
            if takes_local and (fetched_meanwhile := self.local(request)):
                return fetched_meanwhile
            index = self.index(request.op)
            has_cache = self._take_revocations(store, request.op, index)
            found = self._unpack_best(store, request, index)
        if found and has_cache and key not in self._listed:
            with suppress(DsprebuildError):
                self.note_listed(key, self.cache.ops(key))
        return found or self._miss(request, index)

    def _unpack_best(self, store: WritableStore, request: OpRequest, index: OpIndex) -> LocalArtifact | None:
        """Take the best of the node's builds and the cache's. A damaged wheel gives way to the next best."""
        candidates: list[LocalArtifact | Record] = [*self.local_ops.artifacts(request.op)]
        candidates += self.unrevoked(request.op, index)
        damage: CorruptError | None = None
        while choice := best(request, self.node, candidates):
            try:
                found = choice if isinstance(choice, LocalArtifact) else store.add(self.cache, choice)
            except CorruptError as error:
                candidates.remove(choice)
                damage = damage or error
                continue
            if damage:
                say(f"Warning: taking {found.artifact} in place of a damaged build. {damage}")
            return found
        if damage:
            raise damage
        return None

    def _miss(self, request: OpRequest, index: OpIndex) -> Miss:
        held = [each.artifact for each in self.local_ops.artifacts(request.op) if each.is_intact()]
        builds = [record.artifact for record in self.unrevoked(request.op, index)]
        builds += [artifact for artifact in held if not is_revoked(artifact, index.barred)]
        return Miss(request, index, select(request, self.node, builds).rejections)

    def _take_revocations(self, store: WritableStore, op: str, index: OpIndex) -> bool:
        """Note the index's revocations. Return False if the index is empty only because there is no cache."""
        if not (index.records or index.revoked or index.incomplete or self.cache.exists()):
            return False
        store.remember_revoked(self.environment.key_of(op), op, index.barred)
        if not index.incomplete:
            with suppress(DiskError):
                store.keep_note("checked", [str(int(time.time()))], self.environment.key_of(op), op)
        return True
