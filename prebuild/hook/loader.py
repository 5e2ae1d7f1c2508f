"""Loading ops into this process."""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import closing, suppress
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ..backports import cache
from ..errors import CorruptError, DsprebuildError, MissError, UsageError, only_our_errors
from ..messages import say, send_to
from ..model.selection import OpRequest
from ..model.wheel import INSTALLED_FOLDER
from ..node.installation import Installation
from ..node.libraries import ProcessLibraries
from ..providers import find_installation
from ..providers.loading import WAY_OUT
from ..resolver.resolver import open_resolver
from ..resolver.setup import is_set_up
from ..settings import Settings, is_disabled_by_variable, load_settings
from ..store.store import LocalArtifact
from .journal import Journal, to_standard_error

send_to(to_standard_error)

_STARTED = time.time()
_modules: dict[OpRequest, ModuleType] = {}  # Some ops abort the process if they load twice.
_lock = threading.RLock()


def _renew_lock() -> None:
    """The thread that holds the lock does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _State(NamedTuple):
    loader: Loader | None = None
    awaits_setup: bool = False  # The hook could serve this environment, but nobody has set it up.


def loader(is_loading: bool = False) -> Loader | None:
    """Return None where the hook is off or not set up, or where `build` could make nothing, as for ROCm."""
    if is_loading and _state().awaits_setup:
        _state.cache_clear()  # A notebook's user may have run `fix` since the import.
        if _state().awaits_setup:
            _suggest_fix()
    return _state().loader


def is_wanted() -> bool:
    """Tell whether providers should patch their packages."""
    try:
        return any(_state())
    except DsprebuildError:  # The first load reports a faulty setting.
        return True


@cache
def _state() -> _State:
    if is_disabled_by_variable() or os.uname().machine != "x86_64":
        return _State()
    with only_our_errors(WAY_OUT):
        settings = load_settings(Path(sys.prefix))
        if settings.disable:
            return _State()
        if not is_set_up(settings, sys.path):
            with suppress(Exception):  # Nothing may break a job that has not asked for us.
                return _State(awaits_setup=_is_supported(find_installation(), settings))
            return _State()
        if not _is_supported(installation := find_installation(), settings):
            return _State()
        _require_running_torch(installation)
        return _State(Loader(settings, installation))


@cache
def _suggest_fix() -> None:
    say("not set up for this environment, so ops are compiled as usual. `dsprebuild fix` prebuilds them.")


def _is_supported(installation: Installation, settings: Settings) -> bool:
    try:
        installation.require_support("cpu")
    except UsageError as error:
        if settings.log == "info":
            say(f"not serving this job's ops. {error}")
        return False
    return True


def _require_running_torch(installation: Installation) -> None:
    """The identity is read from files, which an upgrade may have replaced since this process imported torch."""
    running, on_disk = getattr(sys.modules.get("torch.version"), "__version__", None), installation.environment.torch
    if running and running != on_disk:
        raise UsageError(
            f"This process runs torch {running}, but {installation.torch} now holds torch {on_disk}.",
            fix="Start the process or the notebook's kernel again.",
        )


class Loader:
    """The `OpLoader` that providers' patches are handed."""

    def __init__(self, settings: Settings, installation: Installation) -> None:
        self.settings = settings
        self.may_compile = settings.on_miss != "error"
        self._libraries = ProcessLibraries(installation)
        self.resolver = open_resolver(installation, settings, libraries=self._libraries)
        self.node = self.resolver.node
        self._journal = Journal(settings)

    def is_available(self, request: OpRequest) -> bool:
        return self.resolver.is_available(request)

    def load(self, request: OpRequest, *, is_error_swallowed: bool = False) -> ModuleType | None:
        with _lock:
            if request not in _modules:
                try:
                    with only_our_errors(WAY_OUT), closing(self.resolver):
                        local = self._obtain(request)
                        _modules[request] = self._import(local)
                except DsprebuildError as error:
                    compiles = self.settings.on_miss == "jit" and not isinstance(error, UsageError)
                    self._journal.failed(request, error, compiles=compiles, is_swallowed=is_error_swallowed)
                    if compiles:
                        return None
                    _state.cache_clear()  # A notebook's user may change a setting, and try again.
                    raise error.with_traceback(None) from error.__cause__  # Our frames would bury the message.
                self._journal.loaded(local)
            return _modules[request]

    def _obtain(self, request: OpRequest) -> LocalArtifact:
        try:
            return self.resolver.obtain(request)
        except MissError as error:
            if not (miss := error.miss):
                raise
        # A job imports these only when it misses.
        if self.settings.on_miss == "build":
            from .on_miss import build_missing

            return build_missing(self.resolver, request, miss, _STARTED)
        from ..resolver.explain import for_whole_job

        raise for_whole_job(miss, self.node, self.resolver.cache).error()

    def _import(self, local: LocalArtifact) -> ModuleType:
        """Python takes the init symbol from a name's last part, so a bare `utils` stays out of sys.modules."""
        name = f"{INSTALLED_FOLDER}.{local.artifact.op}"
        spec = spec_from_loader(name, ExtensionFileLoader(name, str(local.binary)))
        assert spec and spec.loader
        try:
            for soname in local.artifact.manifest.requirements.libraries:
                self._libraries.preload(soname)
            module = module_from_spec(spec)
            spec.loader.exec_module(module)
        except (ImportError, OSError) as error:
            raise CorruptError(
                f"{local.artifact} fits this node by its manifest, but does not load: {error}.",
                fix="Run `dsprebuild doctor` here.",
            ) from None
        return module
