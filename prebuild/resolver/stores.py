"""Choosing the folders that serve as stores. Whoever can write one can run code in our jobs."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import ForbiddenError
from ..files import make_public_folder
from ..load.store import Store
from ..settings import Settings, user_folder


def store_candidates(settings: Settings) -> list[Path]:
    """Node-local folders come first. TMPDIR comes last, because Slurm sites give each job a new one."""
    if settings.store:
        return [settings.store]
    name = f"dsprebuild-{os.geteuid()}"
    folders = [Path(base, name) for base in ("/var/tmp", "/tmp", "/dev/shm")]
    folders.append(user_folder("XDG_CACHE_HOME", ".cache") / "store")
    return folders + [Path(base, name) for base in [os.environ.get("TMPDIR")] if base]


def why_unusable(root: Path, *, is_chosen: bool) -> str | None:
    """Whoever can write a store can run code in our jobs. A folder that we picked must be ours alone."""
    try:
        status = root.stat() if is_chosen else root.lstat()
        if not stat.S_ISDIR(status.st_mode):
            return "is not a folder"
        if status.st_uid not in ((os.geteuid(), 0) if is_chosen else (os.geteuid(),)):
            return "belongs to another user"
        if status.st_mode & (0o002 if is_chosen else 0o022):
            return "can be written by other users"
        return "is on a filesystem mounted noexec" if os.statvfs(root).f_flag & os.ST_NOEXEC else None
    except OSError as error:
        return f"cannot be opened ({error.strerror})"


def readable_stores(settings: Settings) -> list[Store]:
    """Return the site's store and the user's, where they exist and may be used. This writes nothing."""
    return [store for store, is_chosen in _own_stores(settings) if not why_unusable(store.root, is_chosen=is_chosen)]


def refused_stores(settings: Settings) -> list[Store]:
    """Return the stores whose ops may not be loaded. What they know to be revoked still counts."""
    return [store for store, is_chosen in _own_stores(settings) if why_unusable(store.root, is_chosen=is_chosen)]


def _own_stores(settings: Settings) -> Iterator[tuple[Store, bool]]:
    """Yield the stores that are ours or root's and that we may enter, and for each whether someone chose its place."""
    places = [(Store(settings.site_store, "site store"), True)]
    places += [(Store(root), bool(settings.store)) for root in store_candidates(settings)]
    for store, is_chosen in places:
        with suppress(OSError):
            if os.stat(f"{store.root}/.").st_uid in (os.geteuid(), 0):
                yield store, is_chosen


def writable_store(settings: Settings) -> Store:
    problems = []
    for root in store_candidates(settings):
        try:
            if root == settings.site_store:
                make_public_folder(root)
            with suppress(FileExistsError):
                root.mkdir(0o755 if settings.store else 0o700, parents=True)
        except OSError as error:
            problems.append(f"{root} cannot be made ({error.strerror})")
            continue
        problem = why_unusable(root, is_chosen=bool(settings.store))
        if not problem and os.access(root, os.W_OK | os.X_OK):
            return Store(root)
        problems.append(f"{root} {problem or 'is read-only'}")
    raise ForbiddenError(
        f"There is no place to unpack ops: {'; '.join(problems)}.",
        fix="Set DSPREBUILD_STORE to a folder of your own that is writable and allows execution.",
    )
