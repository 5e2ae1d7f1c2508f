"""Making the folder in which a directory cache takes reports of misses. `misses/inbox.py` fills it."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import ForbiddenError
from .storage.base import Storage
from .storage.directory import FOLDER_RIGHTS

MISSES = "misses/"


def make_misses_folder(storage: Storage) -> None:
    """Only publishers may write a new folder, since a writer can fill the disk. An old one keeps its rights."""

    def make() -> None:
        (root := Path(storage.location)).mkdir(exist_ok=True)
        (root / MISSES).mkdir(0o700)
        with pinned(root / MISSES) as folder:
            with suppress(OSError):
                os.chown(folder, root.stat().st_uid if os.geteuid() == 0 else -1, root.stat().st_gid)
            folder.chmod(root.stat().st_mode & FOLDER_RIGHTS | stat.S_ISVTX)

    if not storage.is_remote:
        with suppress(ForbiddenError):
            storage.batched(MISSES, make)


@contextmanager
def pinned(folder: Path) -> Iterator[Path]:
    """Yield a path to the folder that nobody can lead elsewhere by putting a link in its place."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
