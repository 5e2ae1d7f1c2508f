"""Find what every user can write in a directory cache."""

from __future__ import annotations

import os
import shlex
import stat
from itertools import chain
from pathlib import Path

from ..misses_folder import MISSES


def why_open(root: Path) -> str:
    """Return the fault and its cure, or nothing. An owner may open the folder of reports on purpose."""
    parts = [each for each in sorted(root.glob("*")) if each != root / MISSES]
    found = [root] if _is_open(root.resolve()) else [each for each in parts if _holds_open(each)]
    if not found:
        return ""
    command = shlex.join(["chmod", "-R", "o-w", *map(str, found)])
    return f"Every user can change files of the cache at {root}. Have their owners run `{command}`."


def _holds_open(path: Path) -> bool:
    below = (Path(parent, name) for parent, folders, files in os.walk(path) for name in (*folders, *files))
    return any(map(_is_open, chain([path], below)))


def _is_open(path: Path) -> bool:
    try:
        mode = path.lstat().st_mode
    except OSError:  # It was removed meanwhile, or the checks of its content report it.
        return False
    return bool(mode & stat.S_IWOTH) and not stat.S_ISLNK(mode)
