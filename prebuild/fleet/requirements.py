"""Reads a file that lists an environment's packages, for those that decide the ops."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..errors import UsageError
from ..model.support import Versions, why_unsupported
from ..providers.catalog import why_release_unsupported
from .listings import NEEDED, read_listing

# Only torch, DeepSpeed, these and what they require are installed. The other lines give their versions.
_OPTIONAL = ("deepspeed-kernels", "nvidia-cutlass", "setuptools", "triton")


class Requirements(NamedTuple):
    wanted: tuple[str, ...]
    pins: tuple[str, ...] = ()
    index_options: tuple[str, ...] = ()  # whole lines, such as `--extra-index-url URL`


def read_requirements(file: Path, python_version: str, machine: str) -> Requirements:
    """Return the file's lines for this Python on this type of machine."""
    markers = {"python_version": python_version, "python_full_version": f"{python_version}.99"}
    markers["platform_machine"] = machine
    listing = read_listing(file, markers)
    found: dict[str, Requirement] = {}
    options = []
    for where, line in listing.lines:
        if line.startswith("-"):
            options.append(" ".join(line.split()))
        elif requirement := _requirement(where, line, markers):
            earlier = found.setdefault(name := canonicalize_name(requirement.name), requirement)
            if not (earlier.url or _is_pinned(earlier)):
                found[name] = requirement
            elif name in NEEDED and _is_pinned(requirement) and requirement.specifier != earlier.specifier:
                raise UsageError(f"{where}: this is a second version of {name}.", fix="Leave only the installed one.")
    for needed in [name for name in NEEDED if name == "torch" or name in found]:
        _require_exact(file, needed, found.get(needed), listing.how_to_pin)
    release = _version(found["deepspeed"]) if "deepspeed" in found else ""
    if error := why_unsupported(_versions(found["torch"], machine)) or why_release_unsupported(release):
        raise error  # It would come all the same, but only after gigabytes of downloads.
    wanted = [_plain(found[name]) for name in (*NEEDED, *_OPTIONAL) if name in found and not _is_local(found[name])]
    pins = [_plain(each) for each in found.values() if _is_pinned(each)]
    return Requirements(tuple(wanted), tuple(sorted(pins)), tuple(dict.fromkeys(options)))


def _requirement(where: str, line: str, markers: Mapping[str, str]) -> Requirement | None:
    """Return None for a line that is for other machines, or that is not understood and is about another package.

    Such are a path to the user's own project, and a version as Ubuntu spells it. No line is quoted in an error,
    since it may hold a password.
    """
    try:
        requirement = Requirement(line)
        return requirement if not requirement.marker or requirement.marker.evaluate(dict(markers)) else None
    except (InvalidRequirement, UndefinedComparison, UndefinedEnvironmentName, RecursionError):
        if not re.match(rf"(?i)({'|'.join(NEEDED)})(?![\w.-])", line):
            return None
        raise UsageError(
            f"{where}: this is not a requirement.",
            fix="Give the output of `pip freeze`, `pip list --format=freeze` or `uv export`.",
        ) from None


def _require_exact(file: Path, name: str, requirement: Requirement | None, how_to_pin: str) -> None:
    """An op fits one build of torch and one release's sources, so a guess at either would give useless wheels."""
    if requirement and _is_local(requirement):
        raise UsageError(
            f"{file} takes {name} from a folder, as it does for a checkout, or when conda installed it.",
            fix="An op fits only that very build. Copy the environment here, and name it with --python.",
        )
    if not requirement or not (requirement.url or _is_pinned(requirement)):
        raise UsageError(
            f"{file} has no exact version of {name} for this Python and machine.",
            fix=how_to_pin.format(name=name),
        )


def _versions(torch: Requirement, machine: str) -> Versions:
    return Versions(machine=machine, accelerator="rocm" if "+rocm" in _version(torch) else "", torch=_version(torch))


def _version(requirement: Requirement) -> str:
    return next((each.version for each in requirement.specifier if each.operator.startswith("==")), "")


def _is_local(requirement: Requirement) -> bool:
    url = requirement.url or ""
    return url.startswith("file:") and not os.path.isfile(url2pathname(urlsplit(url).path))


def _is_pinned(requirement: Requirement) -> bool:
    return any(each.operator in ("==", "===") and "*" not in each.version for each in requirement.specifier)


def _plain(requirement: Requirement) -> str:
    """Leave out the marker, which has been evaluated, and the extras, which no op depends on."""
    name = canonicalize_name(requirement.name)
    return f"{name} @ {requirement.url}" if requirement.url else f"{name}{requirement.specifier}"
