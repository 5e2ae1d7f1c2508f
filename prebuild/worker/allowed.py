"""Read the file of `worker --allow`, and turn the versions in a report into requirements that it allows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ..cache.maintenance.retention import parse_size
from ..errors import UsageError
from ..fleet.described import python_version_of
from ..fleet.requirements import Requirements
from ..machines import HOST
from ..misses.report import MissReport
from ..settings.textfile import known_keys, read_toml
from ..versions import parse_version

_DEFAULTS = {"python": ">=3.8", "max_size": "30GB"}
_EXAMPLES = {"python": ">=3.10,<3.13", "torch": ">=2.4,<2.10", "deepspeed": ">=0.15", "max_size": "50GB"}
_MAX_VALUE_LENGTH = 200
# Each release has one spelling here, so that no two spellings get an environment each.
_RELEASE = r"\.".join(["(0|[1-9][0-9]{0,2})"] * 3)
_PATTERNS = {"python": r"3\.[1-9][0-9]?", "torch": rf"{_RELEASE}(\+(cpu|cu[0-9]{{3}}))?", "deepspeed": _RELEASE}
# Releases before these fail to import with the newest numpy or setuptools, and their metadata does not say so.
_PINS_BEFORE = {"torch": ((2, 3), ["numpy<2", "setuptools<70"]), "deepspeed": ((0, 14, 4), ["numpy<2"])}


class Candidate(NamedTuple):
    """An install that may give the environment of a report."""

    python: str
    requirements: Requirements

    def __str__(self) -> str:
        return f"{' and '.join(self.requirements.wanted)} for Python {self.python}"


class Allowed(NamedTuple):
    ranges: Mapping[str, SpecifierSet]
    max_size: int  # in bytes, for all the environments together

    def candidates(self, report: MissReport) -> list[Candidate]:
        """Return what to try, in order, or raise why nothing may be. Only numbers come from the report."""
        stack = report.stack
        if stack.provider != "deepspeed" or stack.machine != HOST:
            raise UsageError(f"This worker makes environments only for DeepSpeed's ops on {HOST}.")
        if not report.sources:
            raise UsageError("Its report does not state its sources. Upgrade dsprebuild in the job's environment.")
        versions = {"python": re.sub("^cp3", "3.", stack.python), "torch": stack.torch, "deepspeed": report.version}
        pins = set()
        for name, version in versions.items():
            if not re.fullmatch(_PATTERNS[name], version):
                raise UsageError(f"Its {name} is not a plain release, and this worker installs no other.")
            if version not in self.ranges[name]:
                raise UsageError(f"This worker allows {name}{self.ranges[name]}, and not {version}.")
        for name, (first_without, needed) in _PINS_BEFORE.items():
            if parse_version(versions[name]) < first_without:
                pins.update(needed)
        # PyPI names a torch without the label that the torch itself states, and `===` matches only such a name.
        torches = dict.fromkeys([stack.torch, stack.torch.partition("+")[0]])
        python, deepspeed = python_version_of(versions["python"]), f"deepspeed==={report.version}"
        return [
            Candidate(python, Requirements((f"torch==={each}", deepspeed), tuple(sorted(pins)))) for each in torches
        ]


def read_allowed(file: Path) -> Allowed:
    table = {**_DEFAULTS, **known_keys(read_toml(file), _EXAMPLES, str(file))}

    def error(key: str, problem: str) -> UsageError:
        return UsageError(f"{file}: {key!r} {problem}.", fix=f'Write it as in `{key} = "{_EXAMPLES[key]}"`.')

    def text(key: str) -> str:
        if not isinstance(value := table.get(key), str) or len(value) > _MAX_VALUE_LENGTH:
            raise error(
                key, f"must be text of at most {_MAX_VALUE_LENGTH} characters" if key in table else "is missing"
            )
        return value

    def versions(key: str) -> SpecifierSet:
        with suppress(InvalidSpecifier):
            if found := SpecifierSet(text(key)):  # An empty one would allow everything.
                return found
        raise error(key, "is not a range of versions")

    def size(key: str) -> int:
        given = text(key)
        with suppress(UsageError):
            if (found := parse_size(given)) and not given.strip().isdecimal():
                return found
        raise error(key, "is not a size with a unit")

    return Allowed({name: versions(name) for name in _PATTERNS}, size("max_size"))
