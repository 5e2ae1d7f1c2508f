"""The packages that an environment has, and installing more so that none of those changes its version."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from email.parser import BytesHeaderParser
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from ..errors import DsprebuildError
from ..messages import say
from ..model import HOOK_PROJECT
from ..node.environment import Environment
from .programs import Installer

# A constraint alone lets in `2.5.1+cu124` for `2.5.1`, and any torch for one that no installer has registered.
_WHEELS_BUT_NO_TORCH = ("--only-binary=:all:", "--no-binary=torch")


class Package(NamedTuple):
    version: str
    record: Path  # its `.dist-info` or `.egg-info`

    @property
    def is_from_a_cache(self) -> bool:
        """Whether its version holds a digest, as that of a dsprebuild packed for a cache or a project does."""
        return "+h" in self.version


def packages_in(environment: Environment) -> dict[str, Package]:
    """Return the packages by name. Of two with one name, the one that Python imports counts."""
    packages: dict[str, Package] = {}
    for record in environment.package_folders("*.dist-info", "*.egg-info"):
        name, *rest = record.stem.split("-")
        # `setup.py develop` leaves the version out of the name.
        version = rest[0] if rest else _stated_version(record)
        if re.fullmatch(VERSION_PATTERN, version, re.VERBOSE | re.IGNORECASE):
            packages.setdefault(canonicalize_name(name), Package(version, record))
    return packages


def _stated_version(record: Path) -> str:
    with suppress(OSError):
        return str(BytesHeaderParser().parsebytes((record / "PKG-INFO").read_bytes())["Version"])
    return ""


def constraints_for(environment: Environment) -> str:
    """Return the lines that hold an installer to the versions which are there, except dsprebuild's."""
    packages = packages_in(environment)
    return "".join(f"{name}=={each.version}\n" for name, each in packages.items() if name != HOOK_PROJECT)


def requirements_in(lines: Iterable[str], python_version: str, extra: str = "") -> list[Requirement]:
    """Return the requirements that hold for this Python. Old packages have some that can't be parsed."""
    requirements = []
    facts = {"python_version": python_version, "python_full_version": f"{python_version}.0", "extra": extra}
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


def install_beside(installer: Installer, environment: Environment, arguments: Sequence[str | Path]) -> None:
    """Install more packages, and hold the installer to the versions that are there."""
    with tempfile.NamedTemporaryFile("w", prefix="dsprebuild-", suffix=".txt") as constraints:
        constraints.write(constraints_for(environment))
        constraints.flush()
        installer.install(["--constraint", Path(constraints.name).as_uri(), *arguments])


def lacking_for(environment: Environment, wheels: Iterable[bytes]) -> list[Requirement]:
    """Return what wheels with this metadata require, less each other and what the environment has."""
    headers = list(map(BytesHeaderParser().parsebytes, wheels))
    there = {"torch", *packages_in(environment), *(canonicalize_name(each.get("Name", "")) for each in headers)}
    lines = sorted({str(line) for each in headers for line in each.get_all("Requires-Dist", [])})
    required = requirements_in(lines, environment.python_version)
    return [each for each in required if canonicalize_name(each.name) not in there]


def install_packages(
    installer: Installer, environment: Environment, wheels: Sequence[str | Path], lacking: Iterable[Requirement]
) -> None:
    """Install what the wheels lack, with no compiler. They come last themselves, so a run that is cut is repeated."""
    if texts := list(map(str, lacking)):
        try:
            install_beside(installer, environment, [*_WHEELS_BUT_NO_TORCH, *texts])
        except DsprebuildError as error:
            say(f"Warning: these are required too, and could not be added: {', '.join(texts)}. {error.cause}")
    installer.install(["--no-deps", *wheels])
