"""Each tool or environment that we download gets a folder of its own, which is filled once and without root."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from ..cache.locks import best_effort_lock
from ..errors import BuildError
from ..messages import say
from ..settings import Settings
from .build_folder import COMPLETE, DRAFT_PREFIX, mark_used, remove_older

INSTALL_SECONDS = 3600
_DRAFT_SECONDS = 86400  # An older draft was left by a run that was killed.


class Unavailable(BuildError):
    """A tool can't be had from where it is downloaded."""


class ToolFolders:
    def __init__(self, settings: Settings, kind: str = "toolchains") -> None:
        self.root = settings.build_dir / kind
        self.drafts = self.root / ".drafts"

    def has(self, name: str) -> bool:
        return (self.root / name / COMPLETE).exists()

    def once(self, name: str, what: str, fill: Callable[[Path], None]) -> Path:
        """Return the folder `name`. If it is missing, `fill` makes a draft of it, which then appears by rename.

        So installs that the lock does not keep apart both succeed.
        """
        prefix = self.root / name
        if prefix.is_symlink() and not prefix.exists():  # `gc` has removed what it led to.
            prefix.unlink(missing_ok=True)
        is_taken = os.path.lexists(prefix)
        if self.has(name):
            mark_used(prefix)
            return prefix
        if is_taken:
            raise BuildError(
                f"{prefix} exists, and dsprebuild has not installed it.",
                fix="Move it, or set DSPREBUILD_BUILD_DIR to another folder.",
            )
        self.drafts.mkdir(parents=True, exist_ok=True)
        waiting = f"Waiting for another build to install {what}, for at most {INSTALL_SECONDS // 60} minutes."
        with best_effort_lock(self.root / f"{name}.lock", wait=INSTALL_SECONDS, on_wait=lambda: say(waiting)):
            if not self.has(name):
                say(f"Installing {what} into {prefix}, once.")
                remove_older(self.drafts, rf"{DRAFT_PREFIX}\w{{8}}", _DRAFT_SECONDS)
                with TemporaryDirectory(dir=self.drafts, prefix=DRAFT_PREFIX) as scratch:
                    fill(draft := Path(scratch, "draft"))
                    _put_in_place(draft, prefix)
        return prefix


def _put_in_place(draft: Path, prefix: Path) -> None:
    (draft / COMPLETE).touch()
    try:
        draft.rename(prefix)
    except OSError:
        if not (prefix / COMPLETE).exists():  # Otherwise another run came first, with the same packages.
            raise
