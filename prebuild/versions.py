"""Versions as tuples of numbers, which compare as people expect."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Tuple

Version = Tuple[int, ...]


@lru_cache(maxsize=256)
def parse_version(text: str) -> Version:
    """Return a version's leading numbers, if it has any: `2.5.1+cu124` gives (2, 5, 1)."""
    found = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})*", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
