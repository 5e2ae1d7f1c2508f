"""Loading ops into this process."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from ..errors import (
    CorruptError,
    DsprebuildError,
    MissError,
    UntrustedError,
    UsageError,
    only_our_errors,
)
from ..messages import say
from ..model.document import Document
from ..model.selection import OpRequest
from ..model.wheel import INSTALLED_FOLDER
from ..node.environment import Environment
from ..node.libraries import ProcessLibraries
from ..providers.loading import RECORDER, WAY_OUT, T, import_binary
from ..resolver.resolver import open_resolver
from ..settings import Settings
from .journal import Journal
from .store import LocalArtifact

if TYPE_CHECKING:
    from ..resolver.listing import Listing

_STARTED = time.time()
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

    def __init__(self, settings: Settings, environment: Environment, on_failure: Callable[[], None]) -> None:
        self._on_failure = on_failure
        self.settings = settings
        self.may_compile = settings.on_miss != "error"
        self._libraries = ProcessLibraries(environment)
        self.resolver = open_resolver(environment, settings, libraries=self._libraries)
        self.node = self.resolver.node
        self._journal = Journal(settings)
        self._provider = environment.provider
        self._is_patient = settings.on_miss != "jit" or self._provider.is_primary
        self._has_waited = False

    @cached_property
    def _listing(self) -> Listing:
        from ..resolver.listing import Listing  # A warm node never needs it.

        return Listing(self.resolver)

    def is_available(self, request: OpRequest) -> bool:
        return self.resolver.is_available(request)

    def load(self, request: OpRequest, *, is_error_swallowed: bool = False) -> ModuleType | None:
        def open_binary(binary: Path) -> ModuleType:
            return import_binary(f"{INSTALLED_FOLDER}.{request.op}", binary)  # A bare `utils` stays out of sys.modules.

        self._load(request, open_binary, None, is_error_swallowed)
        return _loaded.get(request)

    def serve(
        self, request: OpRequest, open_binary: Callable[[Path], T], stock: Callable[[], T], call: Document | None = None
    ) -> T:
        if request not in _compiled:
            self._load(request, open_binary, call, False)
        if request in _loaded:
            return cast("T", _loaded[request])
        try:
            result = stock()
        except Exception:
            # A job that can't compile waits for a slow cache after all, until that has once been in vain.
            if self._listing.is_silent and not self._has_waited:
                self._is_patient = self._has_waited = True
                self._load(request, open_binary, call, False)
                self._is_patient = request in _loaded
            if request in _loaded:
                return cast("T", _loaded[request])
            self._say_cure(request)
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
                with only_our_errors(WAY_OUT), closing(self.resolver):
                    local = self._obtain(request, call)
                    _loaded[request] = self._open(local, open_binary)
            except DsprebuildError as error:
                # Nobody has asked for extensions to be served, so even a wrong setting must not stop their job.
                is_fatal = isinstance(error, UsageError) and self._provider.is_primary
                compiles = self.settings.on_miss == "jit" and not is_fatal
                self._journal.failed(request, error, compiles=compiles, is_swallowed=is_swallowed)
                if compiles:
                    return
                self._on_failure()
                raise error.with_traceback(None) from error.__cause__  # Our frames would bury the message.
            self._journal.loaded(local)

    def _obtain(self, request: OpRequest, call: Document | None) -> LocalArtifact:
        if RECORDER in os.environ:
            from ..hook.recording import obtain_recorded

            return obtain_recorded(self.resolver, request, call)
        try:
            return self.resolver.obtain(request) if self._is_patient else self._obtain_listed(request, call)
        except (MissError, UntrustedError) as error:
            if not (miss := error.miss) or (miss.is_untrusted and not call):
                raise
        from ..hook.on_miss import answer_miss  # A job imports this only when it misses.

        return answer_miss(self.resolver, request, call, miss, _STARTED)

    def _obtain_listed(self, request: OpRequest, call: Document | None) -> LocalArtifact:
        """People edit extensions, and a job may have hundreds of launchers, so a miss that compiles is quick."""
        if local := self.resolver.local(request):
            return local
        if not self._listing.has(request.op) and (call or self._listing.is_silent):
            raise MissError("The cache has no build of it.")
        return self.resolver.obtain(request)

    def _say_cure(self, request: OpRequest) -> None:
        """A compile has failed, perhaps for want of a compiler, so the miss that led to it is worth telling."""
        from ..hook.cure import with_cure

        if RECORDER in os.environ or self._listing.is_silent:
            return
        with suppress(Exception), closing(self.resolver):
            try:
                self.resolver.obtain(request)  # This also reports the miss.
            except MissError as error:
                say(str(with_cure(self.resolver, error.miss).error() if error.miss else error))

    def _open(self, local: LocalArtifact, open_binary: Callable[[Path], object]) -> object:
        try:
            for soname in local.artifact.manifest.requirements.libraries:
                self._libraries.preload(soname)
            return open_binary(local.binary)
        except (ImportError, OSError) as error:
            raise CorruptError(
                f"{local.artifact} fits this node by its manifest, but does not load: {error}.",
                fix="Run `dsprebuild doctor` here.",
            ) from None
