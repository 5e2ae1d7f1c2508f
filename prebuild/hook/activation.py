"""Whether the hook serves this process. It decides once for each provider, and then keeps that provider's loader."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..backports import cache
from ..errors import DsprebuildError, UsageError, only_our_errors
from ..formats import provider_in_key
from ..lazy import NamedTuple
from ..load.journal import to_standard_error
from ..load.loader import Loader
from ..load.local import is_set_up
from ..load.store import names_in, ops_in, readable_stores
from ..machines import HOST, MACHINES
from ..messages import say, send_to
from ..model.providers import PROVIDERS, ProviderKind
from ..node.environment import Environment, current_environment
from ..providers.base import provider_in
from ..providers.loading import WAY_OUT
from ..settings import Settings, is_disabled_by_variable, load_settings, variable_name

if TYPE_CHECKING:
    from ..load.supplier import Supplier

send_to(to_standard_error)


class _Decision(NamedTuple):
    loader: Loader | None = None
    awaits_setup: bool = False  # The hook could serve this environment, but nobody has set it up.


_STARTED = time.time()
_decisions: dict[str, _Decision] = {}


def loader_for(provider: str, is_loading: bool = False) -> Loader | None:
    """Return None where the hook is off or not set up, or where `build` could make nothing, as for ROCm."""
    if is_loading and _decision(provider).awaits_setup:
        _decisions.pop(provider, None)  # A notebook's user may have run `fix` since the import.
        if _decision(provider).awaits_setup:
            _suggest_fix()
    return _decision(provider).loader


def is_wanted(provider: str) -> bool:
    """Tell whether the provider's package should be patched."""
    try:
        return any(_decision(provider))
    except DsprebuildError:  # The first load reports a faulty setting.
        return True


def _decision(provider: str) -> _Decision:
    if provider not in _decisions:
        _decisions[provider] = _decide(PROVIDERS[provider])
    return _decisions[provider]


def _decide(provider: ProviderKind) -> _Decision:
    if is_disabled_by_variable() or HOST not in MACHINES:
        return _Decision()
    on_miss = os.environ.get(variable_name(provider.miss_setting), "jit")
    try:
        with only_our_errors(WAY_OUT):
            settings = load_settings(Path(sys.prefix))
            on_miss = getattr(settings, provider.miss_setting)
            if settings.disable:
                return _Decision()
            if is_set_up(settings, sys.path, provider):
                return _Decision(_new_loader(provider, settings._replace(on_miss=on_miss)))
    except DsprebuildError as error:
        if not provider.is_optional or on_miss != "jit":
            raise
        say(f"not serving this job's {provider.name} modules. {error}")  # No fault of ours stops such a job.
        return _Decision()
    with suppress(Exception):  # Nothing may break a job that has not asked for us.
        return _unasked(provider, settings._replace(on_miss="jit"))
    return _Decision()


def _unasked(provider: ProviderKind, settings: Settings) -> _Decision:
    """Decide for an environment that nobody has set up. It takes ops that happen to be there, and never waits."""
    keys = {key for key in _keys_with_ops(settings) if provider_in_key(key) == provider.name}
    if provider.is_optional and not keys:
        return _Decision()
    loader = _new_loader(provider, settings)
    if not loader or loader.provider.stack.key in keys:
        return _Decision(loader)
    return _Decision(awaits_setup=not provider.is_optional)


def _keys_with_ops(settings: Settings) -> Iterator[str]:
    """Yield the keys that have ops in a store or in the default cache. Any environment may have put those there."""
    for store in readable_stores(settings):
        yield from (key for key in store.stacks() if ops_in(store.folder(key)))
    from ..cache import layout  # A node that has ops never needs it.

    for top in layout.in_every_root(layout.MANIFESTS):
        yield from names_in(Path(settings.cache, top))


def _new_loader(kind: ProviderKind, settings: Settings) -> Loader | None:
    """Return None if the environment is not supported."""
    provider = provider_in(current_environment(), kind)
    try:
        provider.environment.require_support("cpu")
        provider.require_support()
    except UsageError as error:
        if settings.log == "info":
            say(f"not serving this job's ops. {error}")
        return None
    _require_running_torch(provider.environment)
    # After a failed load, a notebook's user may change a setting and try again.
    return Loader(provider, settings, _supplier_for, on_failure=_decisions.clear)


def _supplier_for(loader: Loader) -> Supplier:
    from .supplier import CacheSupplier  # A warm node never needs it.

    return CacheSupplier(loader, _STARTED)


@cache
def _suggest_fix() -> None:
    say("not set up for this environment, so ops are compiled as usual. `dsprebuild fix` prebuilds them.")


def _require_running_torch(environment: Environment) -> None:
    """The identity is read from files, which an upgrade may have replaced since this process imported torch."""
    running, on_disk = getattr(sys.modules.get("torch.version"), "__version__", None), environment.torch_version
    if running and running != on_disk:
        raise UsageError(
            f"This process runs torch {running}, but {environment.torch} now holds torch {on_disk}.",
            fix="Start the process or the notebook's kernel again.",
        )
