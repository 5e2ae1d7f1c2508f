"""The environments that a worker builds for: those that it was given, and those that it is allowed to make."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..cache.storage.location import without_credentials
from ..errors import DsprebuildError, UsageError
from ..fleet.file import read_fleet
from ..fleet.matrix import lay_out
from ..messages import say
from ..misses.report import MissReport, release_of
from ..node.environment import Environment
from ..node.finding import find_environment
from ..providers.catalog import providers_in, require_support
from ..settings import Settings, load_settings
from .allowed import read_allowed
from .unlisted import Served, Unlisted

_FRESH_SECONDS = 60


class Environments:
    """The listed ones are read again and again, since people upgrade torch in them while the worker runs."""

    def __init__(self, settings_by_python: Mapping[str, Settings], shared: Settings, allow: Path | None = None) -> None:
        self.settings = shared  # for the cache, and for the environments that the worker makes
        self.unlisted = Unlisted(read_allowed(allow), shared) if allow else None
        self.names = [*settings_by_python, f"what {allow} allows"] if allow else list(settings_by_python)
        self._settings = dict(settings_by_python)
        self._served: dict[str, Served] = {}
        self._problems: dict[str, str] = {}
        self._read = -float("inf")

    @classmethod
    def given(
        cls, pythons: Sequence[str], fleets: Sequence[Path], allow: Path | None, cache: str | None
    ) -> Environments:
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
        if not found and not allow:
            fix = "Name one with --python or --fleet, or let it make them with --allow."
            raise UsageError("The worker has no environment to build for.", fix=fix)
        if len(caches := {each.cache for each in found.values()}) > 1:
            raise UsageError(
                f"The environments use different caches: {', '.join(sorted(map(without_credentials, caches)))}.",
                fix="Choose one with --cache, or start a worker for each.",
            )
        return cls(found, next(iter(found.values()), None) or load_settings(Path(sys.prefix), cache=cache), allow)

    def serving(self, report: MissReport) -> Served | None:
        """Return the environment for a report, or None if it is yet to be made. Raise why there can be none."""
        if served := self._served.get(report.release):
            return served
        if not self.unlisted:
            raise UsageError("That is not one of this worker's environments, and it runs without --allow.")
        return self.unlisted.serving(report)

    def refresh(self, *, is_stale: bool = False) -> None:
        """Read the listed ones again if that is due. `is_stale` has them read at once."""
        if is_stale or time.monotonic() - self._read > _FRESH_SECONDS:
            self._served, self._read = {}, time.monotonic()
            for python, settings in self._settings.items():
                if environment := self._probe(python):
                    for provider in providers_in(environment):
                        self._served.setdefault(
                            release_of(provider.stack, provider.version), Served(provider, settings)
                        )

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
