"""Cleaning the build folder. Whatever is removed from it is installed or compiled again when it is needed."""

from __future__ import annotations

import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from ..cache.layout import KEY_PATTERN
from ..cache.maintenance.retention import GRACE_SECONDS, Limits, Removal
from ..files import draft_beside
from .build_folder import COMPLETE
from .tool_folders import DRAFT_PREFIX

# Only what we write is matched, since the setting may name a folder that also holds its user's files.
# Each row has where to look, the pattern of the name, and a glob that finds something of ours inside.
_OURS = [
    ("*", rf"{KEY_PATTERN}(-[\w.-]+)?", "trees"),
    ("toolchains/*", r"toolchains/\w[\w.+-]*", COMPLETE),
    ("environments/*", r"environments/[0-9a-f]{12}(-[0-9a-f]{8})?", ".dsprebuild-*"),
    ("environments/.drafts/*", rf"environments/\.drafts/{DRAFT_PREFIX}\w{{8}}", "draft"),
]


class Item(NamedTuple):
    """One stack's objects, one toolchain, or one environment that a fleet installed."""

    name: str
    size: int
    last_used: float


def clean_build_dir(root: Path, limits: Limits, *, delete: bool) -> tuple[list[Removal], list[Item]]:
    """Returns what goes and what stays. The least recently used go first, and none goes while a build is running."""
    now, removals, kept = time.time(), [], []
    folders = [folder for glob, *signs in _OURS for folder in root.glob(glob) if _is_ours(folder, root, *signs)]
    items = sorted((_measure(folder, root) for folder in folders), key=lambda item: item.last_used)
    is_building = any(now - run.lstat().st_mtime < GRACE_SECONDS for run in root.glob("*/runs/*"))
    total = sum(item.size for item in items)
    for item in items:
        is_old = limits.older_than is not None and now - item.last_used >= limits.older_than
        if is_building or not (is_old or (limits.max_size is not None and total > limits.max_size)):
            kept.append(item)
            continue
        removals.append(Removal(item.name, item.size, "too old" if is_old else "over the size limit"))
        total -= item.size
        if delete:  # Half a toolchain would pass for a whole one, so it is renamed first.
            shutil.rmtree((root / item.name).rename(draft_beside(root / item.name)), ignore_errors=True)
    return removals, kept


def _is_ours(folder: Path, root: Path, pattern: str, marker: str) -> bool:
    is_real = folder.is_dir() and folder.resolve() == root.resolve() / folder.relative_to(root)
    return is_real and bool(re.fullmatch(pattern, str(folder.relative_to(root)))) and any(folder.glob(marker))


def _measure(folder: Path, root: Path) -> Item:
    """A build touches the top of each folder that it uses, or a folder directly in it."""
    size = sum(os.lstat(Path(parent, name)).st_size for parent, _, names in os.walk(folder) for name in names)
    return Item(str(folder.relative_to(root)), size, max(each.lstat().st_mtime for each in (folder, *folder.iterdir())))
