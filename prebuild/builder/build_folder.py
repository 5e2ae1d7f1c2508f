"""One environment's ops are compiled in its build folder. Objects stay there from one run to the next.

Several runs may be in it at once, since its lock may do nothing. Each writes into a scratch folder of its own. What
they share is named after its content and appears by rename.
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

from ..cache.locks import best_effort_lock
from ..errors import DiskError
from ..messages import say
from ..model.manifest import Stack

COMPLETE = ".dsprebuild-complete"  # This file marks a toolchain or an environment that was installed to its end.
_WAIT_MINUTES = 60
_DAY = 86400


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
