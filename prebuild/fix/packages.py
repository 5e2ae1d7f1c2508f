"""The packages that an environment has, read from their metadata. `fix` changes the version of none."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from ..errors import DsprebuildError
from ..model.wheel import HOOK_PROJECT
from ..node.environment import Environment


class Package(NamedTuple):
    version: str
    record: Path  # its `.dist-info` or `.egg-info`

    @property
    def is_from_a_cache(self) -> bool:
        """A plain dsprebuild that was packed for a cache or a project has a digest in its version."""
        return "+h" in self.version


def packages_in(environment: Environment) -> dict[str, Package]:
    """Return the packages by name. Of two with one name, the one that Python imports counts."""
    packages: dict[str, Package] = {}
    for record in environment.package_folders("*-*.dist-info", "*-*.egg-info"):
        name, version, *_ = record.stem.split("-")
        if re.fullmatch(VERSION_PATTERN, version, re.VERBOSE | re.IGNORECASE):
            packages.setdefault(canonicalize_name(name), Package(version, record))
    return packages


def constraints_for(environment: Environment) -> str:
    """Return the lines that hold an installer to the versions which are there, except dsprebuild's."""
    packages = packages_in(environment)
    return "".join(f"{name}=={each.version}\n" for name, each in packages.items() if name != HOOK_PROJECT)


def require_room_for_hook(environment: Environment) -> None:
    """Raise if the hook needs a later release of a package than the environment has."""
    packages = packages_in(environment)
    for needed in requirements_in(metadata.requires(HOOK_PROJECT) or (), environment.python_version):
        found = packages.get(canonicalize_name(needed.name))
        if found and not needed.specifier.contains(found.version, prereleases=True):
            raise DsprebuildError(
                f"dsprebuild needs {needed.name}{needed.specifier}, and {environment.prefix} has {found.version}. "
                "Nothing was changed.",
                fix=f"Upgrade {needed.name} there, if its other packages allow that, and run this command again.",
            )


def requirements_in(lines: Iterable[str], python_version: str, extra: str = "") -> list[Requirement]:
    """Return the requirements that hold for this Python. Old packages have some that can't be parsed."""
    requirements, facts = [], {"python_version": python_version, "extra": extra}
    for line in lines:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if not requirement.marker or requirement.marker.evaluate(facts):
            requirements.append(requirement)
    return requirements


def with_requirements(environment: Environment, names: Collection[str]) -> set[str]:
    """Return those of these packages that are installed, and all that they require."""
    packages, found, queue = packages_in(environment), set(), list(names)
    for name in queue:
        if name in packages and name not in found:
            found.add(name)
            lines = metadata.PathDistribution(packages[name].record).requires or ()
            queue += [canonicalize_name(each.name) for each in requirements_in(lines, environment.python_version)]
    return found
