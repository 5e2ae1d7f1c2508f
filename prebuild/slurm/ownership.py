"""This module finds out whether a user other than root can change what a path leads to."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

_MOST_LINKS = 40  # as in the kernel


def open_to_others(paths: Iterable[Path]) -> list[Path]:
    """Return the topmost files, links and folders on the way to `paths` that someone other than root can change."""
    return sorted({found for path in paths if (found := first_open(path))})


def first_open(path: Path, *, is_passage: bool = False) -> Path | None:
    """Return the first such place on the way to `path`. A sticky folder such as /tmp is safe only to pass through."""
    steps = [step for step in _steps(path.absolute()) if os.path.lexists(step)]
    return next((step for step in steps if _is_open(step, is_passage or step != steps[-1])), None)


def _steps(path: Path) -> Iterator[Path]:
    """Yield every folder and link that the kernel passes, in order."""
    here, names, links = Path(), list(path.parts), 0
    while names and links <= _MOST_LINKS:
        step = Path(os.path.normpath(here / names.pop(0)))
        yield step
        if os.path.islink(step):
            names[:0] = Path(os.readlink(step)).parts
            links += 1
        else:
            here = step


def _is_open(path: Path, is_passage: bool) -> bool:
    status = path.lstat()
    is_sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    writers = 0 if stat.S_ISLNK(status.st_mode) or (is_sticky and is_passage) else 0o022 if status.st_gid else 0o002
    return status.st_uid != 0 or bool(status.st_mode & writers)
