"""Text that people type or read: lists, misspelt names, counts, sizes and tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence


def split_list(text: str) -> list[str]:
    """Split at commas, semicolons and white space. Quotes that a shell left in place are dropped."""
    return re.findall(r"[^,;\s'\"]+", text)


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
