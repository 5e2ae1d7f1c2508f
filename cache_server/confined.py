"""Keep symbolic links in a served directory from leading a client to the server's other files."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from dsprebuild.cache.reader import Cache
from dsprebuild.cache.storage.directory import DirectoryStorage
from dsprebuild.errors import ForbiddenError

from .spool import HeldFile, LocalFile

log = logging.getLogger(__package__)


def confined(cache: Cache) -> Cache:
    storage = cache.storage
    return Cache(ConfinedDirectory(storage.root, storage.timeout)) if isinstance(storage, DirectoryStorage) else cache


class ConfinedDirectory(DirectoryStorage):
    """What lies outside the root is absent to readers, and forbidden to writers."""

    def leads_outside(self, path: str) -> bool:
        """A path with no link in it, as nearly all are, costs one `lstat` for each of its few names."""
        if not self.is_linked(path) or Path(os.path.realpath(self.root / path)).is_relative_to(self.root.resolve()):
            return False
        log.warning("Refused %r: a symbolic link leads it out of the cache.", path)
        return True

    def find(self, path: str) -> LocalFile | None:
        """What is sent is the very file that was opened here, whatever its path leads to by then."""

        def look() -> LocalFile | None:
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError), self._open(path) as file:
                held = HeldFile(os.dup(file.fileno()))
                return LocalFile(held.path, os.fstat(file.fileno()), held)
            return None

        return self._do("read", path, look)

    def _open(self, path: str) -> BinaryIO:
        """A link may take a file's place just after the check, so the kernel is asked what was opened."""
        if not self.leads_outside(path):
            file = super()._open(path)
            opened = Path(os.readlink(f"/proc/self/fd/{file.fileno()}"))
            if opened.is_relative_to(self.root) or opened.is_relative_to(self.root.resolve()):
                return file
            file.close()
        raise FileNotFoundError(path)

    def _delete(self, path: str) -> None:
        self._require_inside((self.root / path).parent)
        super()._delete(path)

    def _scan(self, folder: str) -> list[os.DirEntry[str]]:
        return [] if self.leads_outside(folder) else super()._scan(folder)

    def _make_folder(self, folder: Path) -> None:
        """Every write starts here."""
        self._require_inside(folder)
        super()._make_folder(folder)

    def _require_inside(self, folder: Path) -> None:
        if self.leads_outside(str(folder.relative_to(self.root))):
            raise ForbiddenError(f"{folder} leads out of the cache.", fix="Put a real folder in place of the link.")
