"""Choose the artifacts that `gc` removes from a cache or from a store. Nothing here reads or writes."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...errors import UsageError
from ...model.manifest import Artifact
from ...model.ops import in_load_order

# Unfinished work that is younger than this may still be going on.
GRACE_SECONDS = 24 * 3600

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?"


class Limits(NamedTuple):
    older_than: float | None = None  # seconds
    max_size: int | None = None


class Brief(NamedTuple):
    """A brief holds all that the choice needs of an artifact, in far less memory."""

    id: str
    stack: str
    op: str
    loads_first: tuple[str, ...]
    hardware: str

    def __str__(self) -> str:
        return f"{self.op} {self.id} ({self.hardware})"

    @classmethod
    def of(cls, artifact: Artifact) -> Brief:
        op, hardware = sys.intern(artifact.op), sys.intern(artifact.manifest.requirements.hardware)
        return cls(artifact.id, artifact.stack.key, op, artifact.manifest.loads_first, hardware)


class Candidate(NamedTuple):
    artifact: Brief
    size: int
    time: float  # when it was published or last used
    is_spared: bool = False


class Removal(NamedTuple):
    what: str
    size: int
    reason: str


class GcReport(NamedTuple):
    """A report says what `gc` removed from one place, or would remove."""

    location: str
    removals: list[Removal]
    kept: list[Candidate]


def parse_age(text: str) -> float:
    if not (found := re.fullmatch(_NUMBER + r"([smhdw])", text.strip())):
        raise UsageError(
            f"{text[:40]!r} is not an age.", fix="Give a number with s, m, h, d or w, as in --older-than 30d."
        )
    return float(found[1]) * _SECONDS[found[2]]


def parse_size(text: str) -> int:
    """G and GB are powers of 1000, as in our output; GiB is a power of 1024."""
    if not (found := re.fullmatch(_NUMBER + r"(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise UsageError(f"{text[:40]!r} is not a size.", fix="Give a number with K, M, G or T, as in --max-size 10G.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def choose(candidates: Sequence[Candidate], limits: Limits, now: float) -> dict[str, str]:
    """Return the reason for each id that goes. The oldest go first, and a prerequisite never before its op."""
    total, chosen = sum(candidate.size for candidate in candidates), {}
    for time, candidate in sorted(_with_effective_times(candidates), key=lambda pair: pair[0]):
        artifact = candidate.artifact
        if time == float("inf"):
            break
        if limits.older_than is not None and now - time >= limits.older_than:
            chosen[artifact.id] = "too old"
        elif limits.max_size is not None and total > limits.max_size:
            chosen[artifact.id] = "over the size limit"
        else:
            break
        total -= candidate.size
    return chosen


def _with_effective_times(candidates: Sequence[Candidate]) -> Iterator[tuple[float, Candidate]]:
    """Yield each op before its prerequisites, which count as at least as young. A spared one is forever young."""
    builds = defaultdict(list)
    for candidate in candidates:
        builds[candidate.artifact.stack, candidate.artifact.op].append(candidate)

    def prerequisites(place: tuple[str, str]) -> list[tuple[str, str]]:
        return [(place[0], op) for candidate in builds[place] for op in candidate.artifact.loads_first]

    needed_until: dict[tuple[str, str], float] = defaultdict(lambda: float("-inf"))
    for place in reversed(in_load_order(reversed(builds), prerequisites)):
        for candidate in builds[place]:
            time = float("inf") if candidate.is_spared else max(candidate.time, needed_until[place])
            for op in candidate.artifact.loads_first:
                needed_until[place[0], op] = max(needed_until[place[0], op], time)
            yield time, candidate
