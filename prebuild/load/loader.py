"""Loading ops into this process. Only an op that the node lacks leads beyond this package."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from ..errors import (
    CorruptError,
    DsprebuildError,
    UsageError,
    only_our_errors,
)
from ..lazy import cached_property
from ..messages import say
from ..model.document import Document
from ..model.selection import OpRequest, select
from ..node.facts import Node
from ..node.libraries import ProcessLibraries
from ..providers.base import Provider
from ..providers.loading import RECORDER, WAY_OUT, Holdings, T, import_binary
from ..settings import Settings
from .journal import Journal
from .local import LocalOps, best
from .store import LocalArtifact

if TYPE_CHECKING:
    from .supplier import Supplier

_loaded: dict[OpRequest, Any] = {}  # Some ops abort the process if they load twice.
_compiled: set[OpRequest] = set()  # The package has loaded its own build of these, so ours would be a second load.
_lock = threading.RLock()


def _renew_lock() -> None:
    """The thread that holds the lock does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Loader:
    """The `OpLoader` that providers' patches are handed. It calls `on_failure` before a load raises."""

    def __init__(
        self,
        provider: Provider,
        settings: Settings,
        supplier_for: Callable[[Loader], Supplier],
        on_failure: Callable[[], None],
    ) -> None:
        self.provider = provider
        self.settings = settings
        self.may_compile = settings.on_miss != "error"
        self._libraries = ProcessLibraries(provider.environment)
        self.node = Node(provider.environment, settings.read_keys(), libraries=self._libraries)
        self._supplier_for = supplier_for
        self._on_failure = on_failure
        self._journal = Journal(settings)
        self._warm: LocalOps | None = None  # where probes look, once they have found any op there

    @cached_property
    def _supplier(self) -> Supplier:
        return self._supplier_for(self)

    @cached_property
    def holdings(self) -> Holdings:
        from .holdings import NodeHoldings  # Most providers never need it.

        return NodeHoldings(self.provider.kind, self.node, self.settings, lambda: self._supplier)

    def is_available(self, request: OpRequest) -> bool:
        """Answer a package's probes, which run in every process. Only a node with no ops at all asks the cache."""
        with suppress(Exception):  # A load reports the fault. A probe must not fail an import.
            local = self._warm or LocalOps.of(self.node.environment, self.settings)
            if not self._warm and not local.names(self.provider.kind):
                return self._supplier.is_listed(request.op)
            self._warm = local
            if local.was_listed(request.op):
                return True
            return bool(select(request, self.node, [each.artifact for each in local.artifacts(request.op)]).choice)
        return False

    def load(self, request: OpRequest, *, is_error_swallowed: bool = False) -> ModuleType | None:
        def open_binary(binary: Path) -> ModuleType:
            return import_binary(f"dsprebuild_ops.{request.op}", binary)  # A bare `utils` stays out of sys.modules.

        self._load(request, open_binary, None, is_error_swallowed)
        return _loaded.get(request)

    def serve(
        self, request: OpRequest, open_binary: Callable[[Path], T], stock: Callable[[], T], call: Document | None = None
    ) -> T:
        def load() -> bool:
            self._load(request, open_binary, call, False)
            return request in _loaded

        if request not in _compiled and load():
            return cast("T", _loaded[request])
        try:
            result = stock()
        except Exception:
            if self._supplier.retry(load):
                return cast("T", _loaded[request])
            self._supplier.say_fix(request)
            raise
        _compiled.add(request)
        return result

    def pass_over(self, name: str, reason: str) -> None:
        if RECORDER in os.environ or self.settings.on_miss != "jit" or self.settings.log == "info":
            say(f"{name} cannot be prebuilt, so torch compiles it: {reason}.")

    def _load(
        self, request: OpRequest, open_binary: Callable[[Path], object], call: Document | None, is_swallowed: bool
    ) -> None:
        """Put the opened binary into `_loaded`, unless the package is to compile the op."""
        with _lock:
            if request in _loaded:
                return
            try:
                with only_our_errors(WAY_OUT):
                    local = self._obtain(request, call)
                    _loaded[request] = self._open(local, open_binary)
            except DsprebuildError as error:
                # Nobody has asked for extensions to be served, so even a wrong setting must not stop their job.
                is_fatal = isinstance(error, UsageError) and not self.provider.kind.is_optional
                compiles = self.settings.on_miss == "jit" and not is_fatal
                self._journal.failed(request, error, compiles=compiles, is_swallowed=is_swallowed)
                if compiles:
                    return
                self._on_failure()
                raise error.with_traceback(None) from error.__cause__  # Our frames would bury the message.
            self._journal.loaded(local)

    def _obtain(self, request: OpRequest, call: Document | None) -> LocalArtifact:
        # A recording asks the builder even if this node has the op, since other targets may lack it.
        held = [] if RECORDER in os.environ else LocalOps.of(self.node.environment, self.settings).artifacts(request.op)
        return best(request, self.node, held) or self._supplier.obtain(request, call)

    def _open(self, local: LocalArtifact, open_binary: Callable[[Path], object]) -> object:
        try:
            for soname in local.artifact.manifest.requirements.libraries:
                self._libraries.preload(soname)
            return open_binary(local.main_file)
        except (ImportError, OSError) as error:
            raise CorruptError(
                f"{local.artifact} fits this node by its manifest, but does not load: {error}.",
                fix="Run `dsprebuild doctor` here.",
            ) from None
