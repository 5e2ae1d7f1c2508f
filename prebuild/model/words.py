"""Text that people type or read: lists, versions, misspelt names, counts, sizes and tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Tuple

Version = Tuple[int, ...]


def split_list(text: str) -> list[str]:
    """Split at commas, semicolons and white space. Quotes that a shell left in place are dropped."""
    return re.findall(r"[^,;\s'\"]+", text)


def parse_version(text: str) -> Version:
    """Return a version's leading numbers, if it has any: `2.5.1+cu124` gives (2, 5, 1)."""
    found = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})*", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def suggestion(word: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the nearest valid name, or all of them when none is near."""
    import difflib

    names = sorted(valid)
    nearest = difflib.get_close_matches(word.lower()[:100], names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    """Lay out plain columns that never wrap or cut, so that `grep` and pasting work."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def size(number: float) -> str:
    unit = next((unit for unit in (3, 2, 1) if number >= 1000**unit), 0)
    return f"{number / 1000**unit:.{int(unit > 1)}f} {('B', 'kB', 'MB', 'GB')[unit]}"
