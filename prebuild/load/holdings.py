"""All of a provider's ops on this node, for a provider that searches them and does not ask for one by its name."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import DsprebuildError, only_our_errors
from ..model.selection import OpRequest
from ..providers.loading import WAY_OUT, HeldFile
from .journal import Journal
from .local import LocalOps, best
from .store import REVOKED, names_in, readable_stores

if TYPE_CHECKING:
    from ..model.providers import ProviderKind
    from ..node.facts import Node
    from ..settings import Settings
    from .supplier import Supplier


class NodeHoldings:
    """The `Holdings` of a job. The job can do without any of these ops, so a fault is told and never raised."""

    def __init__(self, kind: ProviderKind, node: Node, settings: Settings, supplier: Callable[[], Supplier]) -> None:
        self._kind, self._node, self._settings, self._supplier = kind, node, settings, supplier
        self._journal = Journal(settings)
        self._told: set[OpRequest] = set()

    def ops(self) -> list[str]:
        return sorted(self._local().names(self._kind))

    def revoked(self) -> list[str]:
        key, stores = self._node.environment.stack(self._kind.name).key, readable_stores(self._settings)
        ops = {(store, op) for store in stores for op in names_in(store.folder(key))}
        return sorted({op for store, op in ops if os.path.exists(store.folder(key, op, f".{REVOKED}"))})

    def file_of(self, op: str) -> HeldFile | None:
        request = self._request(op)
        try:
            with only_our_errors(WAY_OUT):
                local = best(request, self._node, self._local().artifacts(op))
        except DsprebuildError as error:
            self._tell(request, error)
            return None
        if not local:
            return None
        self._journal.loaded(local)
        manifest = local.artifact.manifest
        return HeldFile(local.main_file, manifest.files[manifest.main_file].sha256)

    def fetch(self, prefix: str, since: float) -> list[str]:
        try:
            with only_our_errors(WAY_OUT):
                return self._supplier().obtain_all(self._request(prefix), since, self._tell)
        except DsprebuildError as error:
            self._tell(self._request(self._kind.name), error)
            return []

    def stores(self) -> list[Path]:
        return [store.root for store in readable_stores(self._settings)]

    def writable_store(self) -> Path:
        return self._supplier().writable_store()

    def turn(self, name: str) -> AbstractContextManager[Path]:
        return self._supplier().turn(name)

    def _tell(self, request: OpRequest, error: DsprebuildError) -> None:
        if request not in self._told:
            self._told.add(request)
            self._journal.failed(request, error, compiles=True, is_swallowed=False)

    def _local(self) -> LocalOps:
        return LocalOps.of(self._node.environment, self._settings)

    def _request(self, op: str) -> OpRequest:
        return OpRequest(op, self._node.environment.accelerator_for(self._kind))
