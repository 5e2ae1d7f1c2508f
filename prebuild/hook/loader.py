"""Loading ops into this process."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, cast

from ..backports import cache
from ..errors import (
    CorruptError,
    DsprebuildError,
    MissError,
    UnreachableError,
    UntrustedError,
    UsageError,
    only_our_errors,
)
from ..machines import HOST, MACHINES
from ..messages import say, send_to
from ..model.document import Document
from ..model.manifest import DEEPSPEED
from ..model.selection import OpRequest
from ..model.wheel import INSTALLED_FOLDER
from ..node.installation import Installation
from ..node.libraries import ProcessLibraries
from ..providers import find_installation
from ..providers.loading import RECORDER, WAY_OUT, T, import_binary
from ..resolver.resolver import open_resolver
from ..resolver.setup import is_set_up
from ..settings import Settings, is_disabled_by_variable, load_settings, variable_name
from ..store.store import LocalArtifact
from .journal import Journal, to_standard_error

send_to(to_standard_error)

_STARTED = time.time()
_LIST_SECONDS = 60  # how long a process goes by the cache's list of ops
_loaded: dict[OpRequest, Any] = {}  # Some ops abort the process if they load twice.
_compiled: set[OpRequest] = set()  # The package has loaded its own build of these, so ours would be a second load.
_lock = threading.RLock()


def _renew_lock() -> None:
    """The thread that holds the lock does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _State(NamedTuple):
    loader: Loader | None = None
    awaits_setup: bool = False  # The hook could serve this environment, but nobody has set it up.


def loader(is_loading: bool = False, provider: str = DEEPSPEED) -> Loader | None:
    """Return None where the hook is off or not set up, or where `build` could make nothing, as for ROCm."""
    if is_loading and _state(provider).awaits_setup:
        _states.pop(provider, None)  # A notebook's user may have run `fix` since the import.
        if _state(provider).awaits_setup:
            _suggest_fix()
    return _state(provider).loader


def is_wanted() -> bool:
    """Tell whether DeepSpeed should be patched."""
    try:
        return any(_state(DEEPSPEED))
    except DsprebuildError:  # The first load reports a faulty setting.
        return True


_states: dict[str, _State] = {}


def _state(provider: str) -> _State:
    if provider not in _states:
        _states[provider] = _find_state(provider)
    return _states[provider]


def _find_state(provider: str) -> _State:
    if is_disabled_by_variable() or HOST not in MACHINES:
        return _State()
    on_miss = "error" if provider == DEEPSPEED else os.environ.get(variable_name("on_extension_miss"), "jit")
    try:
        with only_our_errors(WAY_OUT):
            settings = load_settings(Path(sys.prefix))
            if provider != DEEPSPEED:
                settings = settings._replace(on_miss=(on_miss := settings.on_extension_miss))
            return _State() if settings.disable else _state_with(settings, provider)
    except DsprebuildError as error:
        if on_miss != "jit":
            raise
        say(f"not serving this job's {provider} modules. {error}")
        return _State()


def _state_with(settings: Settings, provider: str) -> _State:
    is_chosen = provider != DEEPSPEED and "on_extension_miss" in settings.origins
    if not is_chosen and not is_set_up(settings, sys.path, provider):
        with suppress(Exception):  # Nothing may break a job that has not asked for us.
            if provider == DEEPSPEED:
                return _State(awaits_setup=_is_supported(find_installation(provider=provider), settings))
        return _State()
    if not _is_supported(installation := find_installation(provider=provider), settings):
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
        self._provider = installation.provider
        self._listed: list[str] = []
        self._listed_until = 0.0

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
                is_fatal = isinstance(error, UsageError) and self._provider.package == DEEPSPEED
                compiles = self.settings.on_miss == "jit" and not is_fatal
                self._journal.failed(request, error, compiles=compiles, is_swallowed=is_swallowed)
                if compiles:
                    return
                _states.clear()  # A notebook's user may change a setting, and try again.
                raise error.with_traceback(None) from error.__cause__  # Our frames would bury the message.
            self._journal.loaded(local)

    def _obtain(self, request: OpRequest, call: Document | None) -> LocalArtifact:
        if RECORDER in os.environ:
            from .extensions import obtain_recorded

            return obtain_recorded(self.resolver, request, call)
        try:
            return self._obtain_listed(request) if call else self.resolver.obtain(request)
        except (MissError, UntrustedError) as error:
            if not (miss := error.miss) or (miss.is_untrusted and not call):
                raise
        # A job imports these only when it misses.
        if self.settings.on_miss in ("build", "wait") and not miss.is_untrusted:
            from .extensions import question_for
            from .on_miss import build_missing

            build = (
                miss.request._replace(record=question_for(self.resolver, request, call).command())
                if call
                else miss.request
            )
            return build_missing(self.resolver, request, miss._replace(request=build), _STARTED)
        from ..resolver.explain import for_whole_job
        from .extensions import with_its_cure

        if self._provider.package == DEEPSPEED:
            raise for_whole_job(miss, self.node, self.resolver.cache).error()
        raise with_its_cure(miss, self.resolver).error()

    def _obtain_listed(self, request: OpRequest) -> LocalArtifact:
        """People edit extensions, and a job may have hundreds of launchers, so a miss that compiles is quick."""
        if local := self.resolver.local(request):
            return local
        if self.settings.on_miss == "jit" and request.op not in self._listed_ops():
            raise MissError("The cache has no build of it.")
        return self.resolver.obtain(request)

    def _listed_ops(self) -> list[str]:
        """A cache that does not answer is not asked again by this process."""
        if time.monotonic() >= self._listed_until:
            try:
                self._listed = self.resolver.cache.ops(self.node.environment.key)
            except UnreachableError:
                self._listed_until = float("inf")
                raise
            finally:
                self._listed_until = max(self._listed_until, time.monotonic() + _LIST_SECONDS)
        return self._listed

    def _say_cure(self, request: OpRequest) -> None:
        """A compile has failed, perhaps for want of a compiler, so the miss that led to it is worth telling."""
        from .extensions import with_its_cure

        if RECORDER in os.environ or self._listed_until == float("inf"):
            return
        with suppress(Exception), closing(self.resolver):
            try:
                self.resolver.obtain(request)  # This also reports the miss.
            except MissError as error:
                say(str(with_its_cure(error.miss, self.resolver).error() if error.miss else error))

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
