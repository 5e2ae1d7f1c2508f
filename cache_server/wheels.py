"""Provide a bucket's wheels as local files, which the server can send like those of a directory."""

import os
import threading
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from dsprebuild.cache.storage.base import Storage
from dsprebuild.errors import CorruptError
from dsprebuild.load.store import content_of
from dsprebuild.model.document import fingerprint
from dsprebuild.model.manifest import MAX_ARTIFACT_BYTES

from .scratch import draft_folder

_SPOOL_BYTES = 2 * 10**9
_IN_USE_SECONDS = 30  # between finding a copy and opening it


class LocalFile(NamedTuple):
    path: Path
    stat: os.stat_result
    holder: object = None  # The path is valid for as long as this is referred to.


class HeldFile:
    """An open file with a path of its own. It is closed with the last reference to it."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.path = Path(f"/proc/self/fd/{descriptor}")


def digest_in(path: str) -> str:
    """Return the start of a wheel's SHA-256, which is the name of its folder."""
    return path.split("/")[-2]


def fetch_checked(storage: Storage, path: str, file: Path) -> bool:
    """Save a wheel, and return False if it is absent. A damaged copy would outlive the repair of its origin."""
    if not storage.save(path, file, MAX_ARTIFACT_BYTES):
        return False
    if not content_of(file).sha256.startswith(digest_in(path)):
        raise CorruptError(f"{storage.describe(path)} was altered.", fix="Run `dsprebuild verify`.")
    return True


class Spool:
    """The spool keeps copies of a bucket's wheels. Those never change, so a copy is dropped only to make room."""

    def __init__(self, storage: Storage, folder: Path, capacity: int = _SPOOL_BYTES) -> None:
        self._storage = storage
        self._folder = folder
        self._capacity = capacity
        self._uses: dict[Path, tuple[float, int]] = {}  # when each copy was last asked for, and its size
        self._lock = threading.Lock()

    def find(self, path: str) -> LocalFile | None:
        file = self._folder / fingerprint(path)
        if found := self._use(file):
            return found
        with draft_folder(self._folder) as drafts:
            if not fetch_checked(self._storage, path, draft := Path(drafts, file.name)):
                return None
            draft.replace(file)
        found = self._use(file)
        self._make_room()
        return found

    def _use(self, file: Path) -> LocalFile | None:
        with self._lock:
            try:
                stat = file.stat()
            except FileNotFoundError:
                return None
            if stat.st_uid != os.geteuid():  # Another user's folder has taken the place of ours.
                return None
            self._uses[file] = time.monotonic(), stat.st_size
            return LocalFile(file, stat)

    def _make_room(self) -> None:
        with self._lock:
            excess = sum(size for _, size in self._uses.values()) - self._capacity
            for file, (used, size) in sorted(self._uses.items(), key=lambda item: item[1]):
                if excess <= 0 or time.monotonic() - used < _IN_USE_SECONDS:
                    return
                file.unlink(missing_ok=True)
                del self._uses[file]
                excess -= size
