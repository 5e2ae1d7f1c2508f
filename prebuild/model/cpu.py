"""The x86-64 microarchitecture levels, 1 to 4."""

from __future__ import annotations

import re
from collections.abc import Set

from ..errors import UsageError
from .words import split_list

# What each level adds to the one below, as Linux names the features.
_ADDED_FEATURES = {
    2: {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"},
    3: {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    4: {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}
_ALIASES = {"x86-64": "v1", "avx2": "v3", "avx512": "v4", "avx-512": "v4"}


def features_of(level: int) -> set[str]:
    return {feature for added, features in _ADDED_FEATURES.items() if added <= level for feature in features}


def level_of(features: Set[str]) -> int:
    return max(level for level in (1, 2, 3, 4) if features_of(level) <= features)


def level_name(level: int) -> str:
    """Return the name that gcc's `-march` takes."""
    return "x86-64" if level == 1 else f"x86-64-v{level}"


def parse_levels(text: str) -> tuple[int, ...]:
    """Read a list such as `x86-64-v3,v4`. The result is sorted, each level once."""
    levels = set()
    for word in split_list(text) or [text]:
        name = word.lower().replace("_", "-")
        found = re.fullmatch(r"(?:x86-64-)?v([1-4])", _ALIASES.get(name, name))
        if not found:
            raise UsageError(
                f"{word[:40]!r} is not a CPU level.",
                fix="Choose from x86-64, x86-64-v2, x86-64-v3 (AVX2) and x86-64-v4 (AVX-512).",
            )
        levels.add(int(found[1]))
    return tuple(sorted(levels))
