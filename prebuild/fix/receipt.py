"""What `fix` remembers in an environment: for `--undo`, and for its own next run after an upgrade."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..cache.layout import NAME_PATTERN
from ..errors import CorruptError
from ..files import write_public_file
from ..installer.packages import Package, packages_in
from ..model import HOOK_PROJECT, document
from ..model.manifest import Artifact
from ..node.environment import Environment
from ..settings import fix_file
from .caches import installed_from

# Releases up to 0.2.0 left no receipt. They installed the hook and op wheels from a folder with such a name.
_SCRATCH_URL = re.compile(rf"file:.*/dsprebuild-\w{{8}}/{HOOK_PROJECT}[^/]*(%2B|\+)h[^/]*\.whl")


class Build(NamedTuple):
    """Where a cache lists an artifact."""

    stack: str  # the key
    op: str
    id: str

    @classmethod
    def of(cls, artifact: Artifact) -> Build:
        return cls(artifact.stack.key, artifact.op, artifact.id)


class Receipt(NamedTuple):
    had: frozenset[str] | None = None  # the packages from before `fix` brought the hook; None if it did not
    builds: frozenset[Build] = frozenset()  # of the ops that jobs have needed
    added: frozenset[str] = frozenset()  # the other packages that it brought, as `name==version` or at first as `name`

    @classmethod
    def read(cls, environment: Environment) -> Receipt:
        if not (file := receipt_file(environment)).exists():
            return cls._of_earlier_release(environment)
        try:
            with document.reading(file.read_bytes(), file) as fields:
                builds = [Build(*(document.matching(name, NAME_PATTERN) for name in each)) for each in fields["builds"]]
                had = None if fields["had"] is None else frozenset(fields["had"])
                return cls(had, frozenset(builds), frozenset(fields["added"]))
        except CorruptError as error:
            raise CorruptError(error.cause, fix="Delete it. `fix --undo` then leaves the hook installed.") from None

    @classmethod
    def _of_earlier_release(cls, environment: Environment) -> Receipt:
        """Work out what `fix` has added from where each wheel came. A bundle installs its hook by name."""
        packages = packages_in(environment)
        ours = {name: each for name, each in packages.items() if _SCRATCH_URL.fullmatch(installed_from(each.record))}
        if ours.pop(HOOK_PROJECT, None):
            return cls(had=frozenset(packages.keys() - {HOOK_PROJECT}), added=pins_of(ours))
        is_bundled = (hook := packages.get(HOOK_PROJECT)) and hook.is_from_a_cache and not installed_from(hook.record)
        return cls() if is_bundled else cls(added=pins_of(ours))

    def still_added(self, packages: Mapping[str, Package]) -> set[str]:
        """Return the names in `added`, less those that the user has replaced or removed since."""
        return {name for name, each in packages.items() if self.added & {name, f"{name}=={each.version}"}}

    def with_builds(self, artifacts: Iterable[Artifact]) -> Receipt:
        """Add these. An op's builds for an earlier torch give way to them."""
        new = set(map(Build.of, artifacts))
        stacks = {build.op: build.stack for build in new}
        return self._replace(
            builds=frozenset(new | {old for old in self.builds if stacks.get(old.op) in (None, old.stack)})
        )

    def write(self, environment: Environment) -> None:
        if not os.access(environment.prefix, os.W_OK):
            return
        had = None if self.had is None else sorted(self.had)
        data = document.dump(had=had, builds=sorted(self.builds), added=sorted(self.added))
        write_public_file(receipt_file(environment), data)


def pins_of(packages: Mapping[str, Package]) -> frozenset[str]:
    return frozenset(f"{name}=={each.version}" for name, each in packages.items())


def receipt_file(environment: Environment) -> Path:
    return fix_file(environment.prefix).with_suffix(".json")


def lock_file(environment: Environment) -> Path:
    return fix_file(environment.prefix).with_suffix(".lock")
