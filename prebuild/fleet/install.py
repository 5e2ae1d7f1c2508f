"""An environment is installed once, in the build folder, however many builds ask for it at the same time."""

from __future__ import annotations

import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..builder.build_folder import BEGUN, COMPLETE
from ..cache.locks import best_effort_lock
from ..errors import BuildError
from ..installer.programs import INSTALL_SECONDS
from ..messages import say

_ABANDONED_SECONDS = 24 * 3600  # far longer than an install may take


def is_installed(prefix: Path) -> bool:
    return (prefix / COMPLETE).exists()


def install_once(prefix: Path, what: str, make: Callable[[Path], None]) -> None:
    """Install into a folder of our own, and then make `prefix` a link to it, since a venv can't be moved.

    The lock only saves work: builds that install at the same time never touch each other's folders.
    """
    prefix.parent.mkdir(parents=True, exist_ok=True)
    waiting = f"Waiting for another build to install {what}, for at most {INSTALL_SECONDS} s."
    with best_effort_lock(prefix.with_suffix(".lock"), wait=INSTALL_SECONDS, on_wait=lambda: say(waiting)):
        if is_installed(prefix):
            return
        if prefix.exists() and not prefix.is_symlink():
            raise BuildError(
                f"{prefix} exists, and is no environment that dsprebuild has installed.",
                fix="Move it, or set DSPREBUILD_BUILD_DIR to another folder.",
            )
        say(f"Installing {what} into {prefix}, once.")
        _remove_abandoned(prefix)
        folder = prefix.with_name(f"{prefix.name}-{uuid.uuid4().hex[:8]}")
        folder.mkdir()
        try:
            (folder / BEGUN).touch()
            make(folder)
            if not is_installed(prefix):
                _link(prefix, folder)
        finally:
            if not is_installed(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _link(prefix: Path, folder: Path) -> None:
    """If two builds get here at once, the later link stands, and both folders stay whole."""
    (folder / COMPLETE).touch()
    link = folder / ".link"
    link.symlink_to(folder.name)
    link.replace(prefix)


def _remove_abandoned(prefix: Path) -> None:
    """A build that is killed leaves its folder behind, with gigabytes in it."""
    for folder in prefix.parent.glob(f"{prefix.name}-{'[0-9a-f]' * 8}"):
        with suppress(OSError):
            if not is_installed(folder) and time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)
