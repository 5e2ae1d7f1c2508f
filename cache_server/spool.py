"""Keep the server's temporary files: transfers in progress, and local copies of a bucket's wheels."""

import fcntl
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dsprebuild.cache.storage.base import Storage
from dsprebuild.errors import CorruptError
from dsprebuild.model.document import fingerprint
from dsprebuild.model.manifest import MAX_ARTIFACT_BYTES
from dsprebuild.node.hashing import content_of

_SPOOL_BYTES = 2 * 10**9
_IN_USE_SECONDS = 30  # between finding a copy and opening it
_PREFIX = "dsprebuild-serve-"
_LOCK = "held-by-a-dsprebuild-server"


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


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield this server's folder in TMPDIR. Those of killed servers are known by a lock that is free, and removed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):
            if lock.parent.lstat().st_uid == os.geteuid():
                with lock.open("r+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(lock.parent)
    temporary = tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)
    with temporary as folder, (draft := Path(folder, f"{_LOCK}.draft")).open("w") as file:
        with suppress(OSError):  # The file gets its name only once it is locked.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.rename(draft.with_name(_LOCK))
        yield Path(folder)


def draft_folder(scratch: Path) -> "tempfile.TemporaryDirectory[str]":
    """Make a folder in `scratch`, and `scratch` itself again if a cleaner of /tmp took it while the server was idle."""
    scratch.mkdir(0o700, exist_ok=True)
    if scratch.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{scratch} now belongs to another user. Start the server again.")
    return tempfile.TemporaryDirectory(dir=scratch)
