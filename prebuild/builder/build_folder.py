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
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..cache.layout import KEY_PATTERN
from ..cache.locks import best_effort_lock
from ..cache.maintenance.retention import Limits, Removal
from ..errors import DiskError
from ..messages import say
from ..misses.claims import repeating
from ..model.manifest import Stack

COMPLETE = ".dsprebuild-complete"  # This file marks a toolchain or an environment that was installed to its end.
DRAFT_PREFIX = "dsprebuild-"
_WAIT_MINUTES = 60
_DAY = 86400
# A run touches its scratch folder this often, so a silent one is a killed run's, even on another host.
_BEAT_SECONDS, _SILENT_SECONDS = 30, 600
_REMOVED = ".dsprebuild-removed-"

# Only what we write is matched, since the setting may name a folder that also holds its user's files.
# Each row has where to look, the pattern of the name, and a glob that finds something of ours inside.
_OURS = [
    ("*", rf"{KEY_PATTERN}(-[\w.-]+)?", "trees"),
    ("toolchains/*", r"toolchains/\w[\w.+-]*", COMPLETE),
    ("environments/*", r"environments/[0-9a-f]{12}(-[0-9a-f]{8})?", ".dsprebuild-*"),
    ("environments/.drafts/*", rf"environments/\.drafts/{DRAFT_PREFIX}\w{{8}}", "draft"),
    ("allowed/*", r"allowed/[0-9a-f]{20}", "toolchains"),  # A worker installs these.
    ("allowed/downloads", "allowed/downloads", "CACHEDIR.TAG"),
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
            for folder in (self.objects, self.trees, self._scratch, self.log.parent):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DiskError(
                f"Cannot build in {self.root}: {error.strerror}.", fix="Set DSPREBUILD_BUILD_DIR to a writable folder."
            ) from None
        waiting = f"Waiting for another build in {self.root}. After {_WAIT_MINUTES} minutes this one starts anyway."
        lock = best_effort_lock(self.root / "lock", wait=_WAIT_MINUTES * 60, on_wait=lambda: say(waiting))
        with ExitStack() as held:
            held.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            held.enter_context(repeating(partial(mark_used, self._scratch), _BEAT_SECONDS))
            if held.enter_context(lock):  # Otherwise a silent run may only be suspended.
                lag = time.time() - self.scratch().stat().st_mtime  # A file server has a clock of its own.
                remove_older(self._scratch.parent, "[0-9a-f]{16}", _SILENT_SECONDS + lag)
            try:
                yield
            except OSError as error:
                if not is_out_of_room(error):
                    raise
                fix = "Free some space there, or set DSPREBUILD_BUILD_DIR to another folder."
                raise DiskError(f"There is no room left to build in {self.root.parent}.", fix=fix) from None
            finally:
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


def is_out_of_room(error: Exception) -> bool:
    """Tell whether a disk or a quota is full. `copytree` and other programs tell that only in words."""
    return bool(re.search("No space left|quota exceeded", str(error), re.IGNORECASE))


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
    """One stack's objects, one toolchain, or one environment that a fleet or a worker installed."""

    name: str
    size: int
    last_used: float


def clean_build_dir(root: Path, limits: Limits, *, delete: bool) -> tuple[list[Removal], list[Item]]:
    """Returns what goes and what stays. The least recently used go first, and none goes while a build is running."""
    lock = root / "allowed/lock"  # A worker holds it while it installs.
    with best_effort_lock(lock, wait=0) if lock.exists() else nullcontext(True) as is_free:
        is_busy = not is_free or any(map(is_building, [root, *root.glob("allowed/*")]))
        return _clean(root, Limits() if is_busy else limits, delete=delete)


def _clean(root: Path, limits: Limits, *, delete: bool) -> tuple[list[Removal], list[Item]]:
    now, removals, kept = time.time(), [], []
    folders = [folder for glob, *signs in _OURS for folder in root.glob(glob) if _is_ours(folder, root, *signs)]
    items = [Item(str(each.relative_to(root)), bytes_in(each), last_used(each)) for each in folders]
    total = sum(item.size for item in items)
    for item in sorted(items, key=lambda item: item.last_used):
        is_old = limits.older_than is not None and now - item.last_used >= limits.older_than
        if not (is_old or (limits.max_size is not None and total > limits.max_size)):
            kept.append(item)
            continue
        removals.append(Removal(item.name, item.size, "too old" if is_old else "over the size limit"))
        total -= item.size
        if delete:
            remove_whole(root / item.name)
    for folder in (root, root / "toolchains", root / "environments", root / "allowed") if delete else ():
        _finish_removals(folder)
    return removals, kept


def is_building(build_dir: Path) -> bool:
    runs = [status for run in build_dir.glob("*/runs/*") for status in _status_of(run)]
    return any(time.time() - status.st_mtime < _SILENT_SECONDS for status in runs)


def remove_whole(folder: Path) -> None:
    """Remove a folder if it is there. Half a toolchain would pass for a whole one, so it is renamed first."""
    with suppress(FileNotFoundError):
        folder.rename(folder.with_name(_REMOVED + secrets.token_hex(8)))
    _finish_removals(folder.parent)


def _finish_removals(parent: Path) -> None:
    for folder in parent.glob(f"{_REMOVED}*"):
        shutil.rmtree(folder, ignore_errors=True)


def bytes_in(folder: Path) -> int:
    """Return the size of a folder's files. A file with several names counts once."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sum({status.st_ino: status.st_size for file in files for status in _status_of(file)}.values())


def last_used(folder: Path) -> float:
    """Return the time of the last build that used a folder, which touches its top or a folder directly in it."""
    return max(each.lstat().st_mtime for each in (folder, *folder.iterdir()))


def _status_of(path: Path) -> Iterator[os.stat_result]:
    """Yield nothing for a file that a running build has just removed."""
    with suppress(FileNotFoundError):
        yield path.lstat()


def _is_ours(folder: Path, root: Path, pattern: str, marker: str) -> bool:
    is_real = folder.is_dir() and folder.resolve() == root.resolve() / folder.relative_to(root)
    return is_real and bool(re.fullmatch(pattern, str(folder.relative_to(root)))) and any(folder.glob(marker))
