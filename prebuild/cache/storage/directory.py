"""Store a cache in a directory, local or shared. Correctness rests on rename and link; locks only save work."""

from __future__ import annotations

import errno
import os
import shlex
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, TypeVar

from ...backports import is_relative_to
from ...errors import DiskError, DsprebuildError, ForbiddenError, UnreachableError
from ...model.document import fingerprint
from ...settings import Settings
from ..locks import best_effort_lock
from .base import ATTEMPTS, CHUNK_BYTES, Entry, Payload, Storage, opened
from .watch import Silence, progress

MISSES = "misses/"
DRAFTS = ".drafts/"
DRAFT_PATTERN = r"\.drafts/[0-9a-f]{24}"
_FILE_RIGHTS, _FOLDER_RIGHTS = 0o664, 0o2775  # the most that they take from the cache's own folder
_LOCKS = ".locks/"
_LOCK_SECONDS = 30
_STALE_PAUSES = (0, 0.05, 0.2, 0.8)  # seconds before each new attempt after ESTALE
_FLUSH_BYTES = 4 * 2**20
_FLUSH_TIMEOUTS = 6  # A healthy disk can take long over an fsync, which waits for other processes' writes too.
_LISTED_AT_ONCE = 1000
_FILESYSTEM_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.ESHUTDOWN)
T = TypeVar("T")


class DirectoryStorage(Storage):
    is_remote = False

    def __init__(self, root: Path, timeout: float = Settings._field_defaults["timeout"]) -> None:
        super().__init__(str(root), timeout)
        self.root = root
        self.url = root.as_uri()

    def download(self, path: str, sink: BinaryIO, limit: int) -> bool:
        return self._do("read", path, lambda: self._download(path, sink, limit))

    def create(self, path: str, payload: Payload) -> bool:
        return self._do("write to", path, lambda: self._put(path, payload, _link))

    def write(self, path: str, data: bytes) -> None:
        self._do("write to", path, lambda: self._put(path, data, Path.replace))

    def update(self, path: str, derive: Callable[[bytes | None], bytes]) -> bool:
        def lock_mode() -> int:
            self._make_folder(self.root / _LOCKS)
            return self.root.stat().st_mode & _FILE_RIGHTS

        # The set of lock files is fixed, since removing one would give other nodes stale handles.
        file, held = self.root / _LOCKS / fingerprint(path, 2), ExitStack()
        lock = best_effort_lock(file, wait=_LOCK_SECONDS, mode=self._do("write to", _LOCKS, lock_mode))
        try:
            waiting = f"another publisher's lock on {self.describe(path)}"
            self._watch.run(lambda: held.enter_context(lock), waiting, 1 + _LOCK_SECONDS / self.timeout)
            return super().update(path, derive)
        except Silence as silence:
            raise self._explain("write to", _LOCKS, silence) from None
        finally:
            self._do("write to", _LOCKS, held.close)

    def delete(self, path: str) -> None:
        self._do("delete from", path, lambda: self._delete(path))

    def files(self, folder: str) -> Iterator[Entry]:
        return self._walk(folder, _entry_of)

    def paths(self, folder: str) -> Iterator[str]:
        return self._walk(folder, lambda path, item: path if item.is_file() else None)

    def folders(self, folder: str) -> list[str]:
        return self._do(
            "list", folder, lambda: [item.name for item in self._scan(folder) if item.is_dir(follow_symlinks=False)]
        )

    def links(self, folder: str) -> Iterator[str]:
        found = self._walk(folder, lambda path, item: path if item.is_symlink() else None)
        return iter([folder.rstrip("/")]) if self.is_linked(folder) else found

    def paths_and_links(self, folder: str) -> tuple[list[str], list[str]]:
        items = list(self._walk(folder, lambda path, item: (path, item.is_file(), item.is_symlink())))
        links = [folder.rstrip("/")] if self.is_linked(folder) else [path for path, _, is_link in items if is_link]
        return [path for path, is_file, _ in items if is_file], links

    def is_linked(self, path: str) -> bool:
        names = path.rstrip("/").split("/")
        steps = ["/".join([self.location, *names[: end + 1]]) for end in range(len(names))]
        return self._do("read", path, lambda: any(map(_is_link, steps)))

    def size(self, path: str) -> int | None:
        try:
            return self._do("read", path, lambda: _size_of(f"{self.location}/{path}"))
        except ForbiddenError:
            return None

    def batched(self, folder: str, reads: Callable[[], T]) -> T:
        return self._do("read", folder, reads)

    def require_made(self) -> None:
        if not self._do("read", "", lambda: self.root.exists() or _is_private(self.root)):
            raise ForbiddenError(
                f"The cache at {self.root} does not exist, and a job makes none that other users can reach.",
                fix=f"Check that its disk is mounted, or have its owner run `mkdir -p {shlex.quote(self.location)}`.",
            )

    def require_closed(self) -> None:
        if self._do("read", "", lambda: self.root.is_dir() and self.root.stat().st_mode & stat.S_IWOTH):
            raise ForbiddenError(
                f"Every user can write the cache at {self.root}, and so could run code in every job.",
                fix=f"Have its owner run `chmod -R o-w {shlex.quote(self.location)}`, or set trusted_keys.",
            )

    def _do(self, verb: str, path: str, action: Callable[[], T]) -> T:
        """Every use of the filesystem passes here, to get a time limit, new attempts and an error of ours."""
        try:
            return self._watch.run(partial(_despite_stale_handles, action), self.describe(path))
        except (OSError, Silence) as error:
            raise self._explain(verb, path, error) from None

    def _open(self, path: str) -> BinaryIO:
        return open(f"{self.location}/{path}", "rb", buffering=0)

    def _download(self, path: str, sink: BinaryIO, limit: int) -> bool:
        try:
            file = self._open(path)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return False
        with file:
            self._receive(path, iter(lambda: file.read(CHUNK_BYTES), b""), sink, limit, float("inf"))
        return True

    def _delete(self, path: str) -> None:
        progress()
        (self.root / path).unlink(missing_ok=True)
        with suppress(OSError):  # As in a bucket, a folder goes with its last file.
            for folder in list(Path(path).parents)[:-2]:
                (self.root / folder).rmdir()

    def _walk(self, folder: str, pick: Callable[[str, os.DirEntry[str]], T | None]) -> Iterator[T]:
        """Yield what `pick` makes of each item below a folder. No link is followed, which `gc` relies on."""

        def look_into(parent: str) -> list[T]:
            items = self._scan(parent)
            picked = [each for item in items if (each := pick(parent + item.name, item))]
            folders.extend([f"{parent}{item.name}/" for item in items if item.is_dir(follow_symlinks=False)])
            return picked

        folders = [folder]
        found = (each for parent in folders for each in self._do("list", parent, partial(look_into, parent)))
        while True:  # Items come in batches, since a trip to the helper thread costs more than a look at one file.
            yield from (batch := self._do("list", folder, lambda: list(islice(found, _LISTED_AT_ONCE))))
            if len(batch) < _LISTED_AT_ONCE:
                return

    def _scan(self, folder: str) -> list[os.DirEntry[str]]:
        items = []
        with suppress(FileNotFoundError), os.scandir(f"{self.location}/{folder}") as listing:
            for item in listing:
                progress()
                items.append(item)
        return sorted(items, key=attrgetter("name"))

    def _put(self, path: str, payload: Payload, move: Callable[[Path, Path], T]) -> T:
        """Write a private draft, and `move` it into place once it is whole and on disk."""
        draft = self.root / DRAFTS / os.urandom(12).hex()
        self._make_folder(draft.parent)
        try:
            with opened(payload) as source, draft.open("xb") as file:
                while chunk := source.read(_FLUSH_BYTES):
                    progress(_FLUSH_TIMEOUTS)
                    file.write(chunk)
                    file.flush()
                    os.fsync(file.fileno())
            progress(1)
            self._share(draft, _FILE_RIGHTS)
            return self._place(draft, path, move)
        finally:
            with suppress(OSError):
                draft.unlink()

    def _place(self, draft: Path, path: str, move: Callable[[Path, Path], T]) -> T:
        def attempt() -> T:
            self._make_folder((self.root / path).parent)
            progress()
            return move(draft, self.root / path)

        for _ in range(ATTEMPTS):
            with suppress(FileNotFoundError):  # A `delete` may have removed the folder while it was empty.
                return attempt()
        return attempt()

    def _make_folder(self, folder: Path) -> None:
        if folder == self.root:
            _make_root(folder)
        elif not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            self._share(folder, _FOLDER_RIGHTS)

    def _share(self, path: Path, mask: int) -> None:
        """The cache's own rights decide who reads and publishes, not each publisher's umask or group."""
        with suppress(OSError):
            root = self.root.stat()
            with suppress(OSError):  # A publisher may not be in that group.
                os.chown(path, root.st_uid if os.geteuid() == 0 else -1, root.st_gid, follow_symlinks=False)
            path.chmod(root.st_mode & mask)

    def _explain(self, verb: str, path: str, error: OSError | Silence) -> DsprebuildError:
        problem = f"Cannot {verb} the cache at {self.root}"
        if isinstance(error, Silence):
            return UnreachableError(
                f"{problem}: {error} ({path}).",
                fix="Check its filesystem, or raise DSPREBUILD_TIMEOUT if that is slow.",
            )
        culprit = str(error.filename2 or error.filename or "").partition(f"{self.root}/")[2].rstrip("/")
        problem += f": {error.strerror}{culprit and f' ({culprit})'}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return DiskError(problem, fix="Free some space; `dsprebuild gc` can help, and `verify` names stray files.")
        if error.errno in _FILESYSTEM_FAULTS:
            return UnreachableError(problem, fix="Check its filesystem, then try again.")
        return ForbiddenError(problem, fix="Check its rights, or choose another with --cache.")


def make_misses_folder(storage: Storage) -> None:
    """Make the folder in which a directory takes reports of misses. `misses/inbox.py` fills it.

    Only publishers may write a new folder, since a writer can fill the disk. An old one keeps its rights.
    """

    def make() -> None:
        _make_root(root := Path(storage.location))
        (root / MISSES).mkdir(0o700)
        with pinned(root / MISSES) as folder:
            with suppress(OSError):
                os.chown(folder, root.stat().st_uid if os.geteuid() == 0 else -1, root.stat().st_gid)
            folder.chmod(root.stat().st_mode & _FOLDER_RIGHTS | stat.S_ISVTX)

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


def _is_private(folder: Path) -> bool:
    """Tell whether a folder lies in this user's home, or behind a folder of theirs that nobody else may enter."""
    if is_relative_to(folder, home := Path(os.path.expanduser("~"))) and home != home.parent:
        return True
    above = (each.stat() for each in folder.resolve().parents if each.exists())
    return any(each.st_uid == os.geteuid() and not each.st_mode & 0o011 for each in above)


def _despite_stale_handles(action: Callable[[], T]) -> T:
    """NFS gives ESTALE for a file or folder that another host has replaced. Starting over looks its name up again."""
    for seconds in _STALE_PAUSES:
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(seconds)
        progress()
    return action()


def _entry_of(path: str, item: os.DirEntry[str]) -> Entry | None:
    progress()
    with suppress(FileNotFoundError):
        if item.is_file():
            return Entry(path, item.stat().st_size, item.stat().st_mtime, item.stat().st_atime)
    return None


def _size_of(path: str) -> int:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return 0
    return found.st_size if stat.S_ISREG(found.st_mode) else 0


def _is_link(path: str) -> bool:
    try:
        return stat.S_ISLNK(os.lstat(path).st_mode)
    except OSError as error:
        if error.errno in _FILESYSTEM_FAULTS:
            raise
        return False


def _link(draft: Path, file: Path) -> bool:
    try:
        os.link(draft, file)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno in _FILESYSTEM_FAULTS:
            raise
        if file.exists():  # This filesystem has no hard links.
            return False
        progress()
        draft.replace(file)
    return True


def _make_root(folder: Path) -> None:
    """Make a cache's folder and its parents. Jobs refuse one that all can write, so no umask may allow that."""
    if not folder.is_dir():
        _make_root(folder.parent)
        folder.mkdir(0o775, exist_ok=True)
