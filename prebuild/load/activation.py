"""Whether the hook serves this process. It decides once for each provider, and then keeps that provider's loader."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..backports import cache
from ..errors import DsprebuildError, UsageError, only_our_errors
from ..machines import HOST, MACHINES
from ..messages import say, send_to
from ..model.manifest import provider_of
from ..node.environment import Environment
from ..providers import PRIMARY, find_environment
from ..providers.loading import WAY_OUT
from ..settings import Settings, is_disabled_by_variable, load_settings, variable_name
from .journal import to_standard_error
from .setup import is_set_up, keys_with_ops

if TYPE_CHECKING:
    from .loader import Loader

send_to(to_standard_error)


class _Decision(NamedTuple):
    loader: Loader | None = None
    awaits_setup: bool = False  # The hook could serve this environment, but nobody has set it up.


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
        _decisions[provider] = _decide(provider)
    return _decisions[provider]


def _decide(provider: str) -> _Decision:
    if is_disabled_by_variable() or HOST not in MACHINES:
        return _Decision()
    if provider != PRIMARY:
        return _Decision(_further_loader(provider))
    with only_our_errors(WAY_OUT):
        settings = load_settings(Path(sys.prefix))
        if settings.disable:
            return _Decision()
        if is_set_up(settings, sys.path, provider):
            return _Decision(_new_loader(provider, settings))
    with suppress(Exception):  # Nothing may break a job that has not asked for us.
        environment = find_environment(provider=provider)
        if environment.stack.key in keys_with_ops(settings):
            return _Decision(_new_loader(provider, settings._replace(on_miss="jit")))
        return _Decision(awaits_setup=_is_supported(environment, settings))
    return _Decision()


def _further_loader(provider: str) -> Loader | None:
    """These providers follow `on_extension_miss`. While that lets the job compile, no fault of ours stops it."""
    on_miss = os.environ.get(variable_name("on_extension_miss"), "jit")
    try:
        with only_our_errors(WAY_OUT):
            settings = load_settings(Path(sys.prefix))
            on_miss, is_chosen = settings.on_extension_miss, "on_extension_miss" in settings.origins
            if not settings.disable and (
                is_chosen
                or is_set_up(settings, sys.path, provider)
                or provider in map(provider_of, keys_with_ops(settings))
            ):
                return _new_loader(provider, settings._replace(on_miss=on_miss))
    except DsprebuildError as error:
        if on_miss != "jit":
            raise
        say(f"not serving this job's {provider} modules. {error}")
    return None


def _new_loader(provider: str, settings: Settings) -> Loader | None:
    from .loader import Loader  # A job that has not asked for us never imports the resolver.

    if not _is_supported(environment := find_environment(provider=provider), settings):
        return None
    _require_running_torch(environment)
    # After a failed load, a notebook's user may change a setting and try again.
    return Loader(settings, environment, on_failure=_decisions.clear)


@cache
def _suggest_fix() -> None:
    say("not set up for this environment, so ops are compiled as usual. `dsprebuild fix` prebuilds them.")


def _is_supported(environment: Environment, settings: Settings) -> bool:
    try:
        environment.require_support("cpu")
    except UsageError as error:
        if settings.log == "info":
            say(f"not serving this job's ops. {error}")
        return False
    return True


def _require_running_torch(environment: Environment) -> None:
    """The identity is read from files, which an upgrade may have replaced since this process imported torch."""
    running, on_disk = getattr(sys.modules.get("torch.version"), "__version__", None), environment.stack.torch
    if running and running != on_disk:
        raise UsageError(
            f"This process runs torch {running}, but {environment.torch} now holds torch {on_disk}.",
            fix="Start the process or the notebook's kernel again.",
        )
