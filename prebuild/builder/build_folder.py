"""One environment's ops are compiled in its build folder. Objects stay there from one run to the next.

Several runs may be in it at once, since its lock may do nothing. Each writes into a scratch folder of its own. What
they share is named after its content and appears by rename. Whatever `gc` removes is installed or compiled again
when it is needed.
"""

from __future__ import annotations

import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..cache.layout import KEY_PATTERN
from ..cache.locks import best_effort_lock
from ..cache.maintenance.retention import GRACE_SECONDS, Limits, Removal
from ..errors import DiskError
from ..files import draft_beside
from ..messages import say
from ..model.manifest import Stack

COMPLETE = ".dsprebuild-complete"  # This file marks a toolchain or an environment that was installed to its end.
DRAFT_PREFIX = "dsprebuild-"
_WAIT_MINUTES = 60
_DAY = 86400

# Only what we write is matched, since the setting may name a folder that also holds its user's files.
# Each row has where to look, the pattern of the name, and a glob that finds something of ours inside.
_OURS = [
    ("*", rf"{KEY_PATTERN}(-[\w.-]+)?", "trees"),
    ("toolchains/*", r"toolchains/\w[\w.+-]*", COMPLETE),
    ("environments/*", r"environments/[0-9a-f]{12}(-[0-9a-f]{8})?", ".dsprebuild-*"),
    ("environments/.drafts/*", rf"environments/\.drafts/{DRAFT_PREFIX}\w{{8}}", "draft"),
]


class BuildFolder:
    """The folder has the same path in every run, because nvcc writes absolute paths into its output."""

    def __init__(self, build_dir: Path, stack: Stack, name: str = "") -> None:
        self.root = build_dir / "-".join(filter(None, [stack.key, name]))
        self.objects = self.root / "objects"
        self.trees = self.root / "trees"
        self.log = build_dir / "logs" / f"dsprebuild-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        self._scratch = self.root / "runs" / secrets.token_hex(8)

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Runs take turns where they can, so that the second does not compile what the first is compiling."""
        try:
            for folder in (self.objects, self.trees, self._scratch.parent, self.log.parent):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DiskError(
                f"Cannot build in {self.root}: {error.strerror}.", fix="Set DSPREBUILD_BUILD_DIR to a writable folder."
            ) from None
        waiting = f"Waiting for another build in {self.root}. After {_WAIT_MINUTES} minutes this one starts anyway."
        with best_effort_lock(self.root / "lock", wait=_WAIT_MINUTES * 60, on_wait=lambda: say(waiting)):
            try:
                yield
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)
                # Only its age tells a killed run's folder from one that is in use on another host.
                remove_older(self._scratch.parent, "[0-9a-f]{16}", _DAY)
                remove_older(self.trees, "[0-9a-f]{20}", _DAY)
                remove_older(self.objects, "[0-9a-f]{20}[-.].+", 14 * _DAY)
                remove_older(self.log.parent, r"dsprebuild-\d{8}-\d{6}-\d+\.log", 14 * _DAY)

    def scratch(self, *names: str) -> Path:
        """Return a folder that only this run uses, for its objects, precompiled headers, binaries and wheels."""
        folder = self._scratch.joinpath(*names)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def fresh_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch()))

    def reuse(self, name: str) -> bool:
        """Copy a kept object to the scratch folder, where no other run can replace it. Return whether it exists."""
        try:
            data = (self.objects / name).read_bytes()
        except OSError:
            return False
        (self.scratch() / name).write_bytes(data)
        mark_used(self.objects / name)
        return True


def mark_used(path: Path) -> None:
    with suppress(OSError):  # It may be another user's.
        os.utime(path)


def remove_older(folder: Path, pattern: str, seconds: float) -> None:
    """Remove what has a name of this pattern and has not changed for that long. The rest may be the user's own."""
    for entry in folder.iterdir():
        with suppress(OSError):  # Other runs remove them too.
            if re.fullmatch(pattern, entry.name) and entry.lstat().st_mtime < time.time() - seconds:
                (shutil.rmtree if entry.is_dir() else os.unlink)(entry)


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
