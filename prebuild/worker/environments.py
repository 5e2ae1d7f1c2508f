"""The environments that a worker was given. It builds for no other."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..cache.storage.location import without_credentials
from ..errors import DsprebuildError, UsageError
from ..fleet.file import read_fleet
from ..fleet.matrix import lay_out
from ..messages import say
from ..misses.report import release_of
from ..node.environment import Environment
from ..node.finding import find_environment
from ..providers.base import Provider
from ..providers.catalog import providers_in, require_support
from ..settings import Settings, load_settings

_FRESH_SECONDS = 60


class Served(NamedTuple):
    """One provider in an environment that the worker builds for."""

    provider: Provider
    settings: Settings


class Environments:
    """They are read again and again, since people upgrade torch in them while the worker runs."""

    def __init__(self, settings_by_python: Mapping[str, Settings]) -> None:
        self._settings = dict(settings_by_python)
        self._served: dict[str, Served] = {}
        self._problems: dict[str, str] = {}
        self._read = -float("inf")

    @classmethod
    def given(cls, pythons: Sequence[str], fleets: Sequence[Path], cache: str | None) -> Environments:
        """Each environment has the settings that `build` would take for it. They must agree on the cache."""
        found = {}
        for python in pythons:
            environment = find_environment(python)
            require_support(environment, "cpu")
            found[os.path.abspath(environment.python)] = load_settings(
                environment.prefix, environment.path, cache=cache
            )
        for file in fleets:
            cells, gaps = lay_out(read_fleet(file), cache, may_install=True)
            found.update({cell.environment.python: cell.settings for cell in cells})
            for name, reason in dict.fromkeys((gap.environment, gap.reason) for gap in gaps):
                say(f"Warning: {name}: {reason}")
        if not found:
            raise UsageError("The worker has no environment to build for.", fix="Name one with --python or --fleet.")
        if len(caches := {each.cache for each in found.values()}) > 1:
            raise UsageError(
                f"The environments use different caches: {', '.join(sorted(map(without_credentials, caches)))}.",
                fix="Choose one with --cache, or start a worker for each.",
            )
        return cls(found)

    @property
    def settings(self) -> Settings:
        """These are for what the environments share, which is the cache."""
        return next(iter(self._settings.values()))

    @property
    def names(self) -> list[str]:
        return list(self._settings)

    def by_release(self, *, is_stale: bool = False) -> dict[str, Served]:
        """Return them by the name that a report gives its stack. `is_stale` has them read again at once."""
        if is_stale or time.monotonic() - self._read > _FRESH_SECONDS:
            self._served, self._read = {}, time.monotonic()
            for python, settings in self._settings.items():
                if environment := self._probe(python):
                    for provider in providers_in(environment):
                        self._served.setdefault(
                            release_of(provider.stack, provider.version), Served(provider, settings)
                        )
        return self._served

    def _probe(self, python: str) -> Environment | None:
        """An environment is broken for a while during an upgrade, and that must not stop the others' builds."""
        try:
            environment = find_environment(python)
        except DsprebuildError as error:
            if self._problems.get(python) != str(error):
                say(f"Warning: passing over {python} for now. {error}")
            self._problems[python] = str(error)
            return None
        self._problems.pop(python, None)
        return environment
