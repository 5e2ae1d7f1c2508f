"""Writing to a node's store. An artifact's folder appears whole, by rename."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..cache.contents import unpack
from ..cache.locks import best_effort_lock
from ..errors import CorruptError, DiskError, ForbiddenError, UnreachableError
from ..files import make_public_folder
from ..load.store import REVOKED, LocalArtifact, Store, store_candidates, why_unusable
from ..messages import say
from ..model import document
from ..model.revocation import NAME_PATTERN, is_revoked
from ..model.wheel import Record
from ..settings import Settings

if TYPE_CHECKING:
    from ..cache.reader import Cache

DRAFT_PREFIX = ".draft-"
_WAIT_SECONDS = 600
_SHARED_FAULTS = {kind.__name__: kind for kind in (UnreachableError, CorruptError)}


class WritableStore(Store):
    def add(self, cache: Cache, record: Record) -> LocalArtifact:
        """Download, check and unpack an artifact. It replaces a damaged copy, but not a good one."""
        artifact = record.artifact
        folder = self.make_folder(artifact.stack.key, artifact.op)
        local = LocalArtifact(artifact, folder / artifact.id, self.source)
        with self.explaining(), _draft_in(folder) as draft:
            cache.download(record.wheel, draft / "wheel")
            (draft / "files").mkdir()
            unpack(draft / "wheel", artifact, draft / "files")
            for path in (*(draft / "files").iterdir(), draft / "files"):
                path.chmod(0o755 if path.is_dir() else 0o644)
            if local.folder.exists() and not (local in self.artifacts(*folder.parts[-2:]) and local.is_intact()):
                self.remove(local)
            try:
                (draft / "files").rename(local.folder)
            except OSError:
                if not local.is_intact():  # If it is intact, another process was faster.
                    raise
        return local

    def remove(self, local: LocalArtifact) -> None:
        """A rename removes the folder in one step, and needs no free space."""
        with self.explaining(), suppress(FileNotFoundError):
            shutil.rmtree(local.folder.rename(_draft_name(local.folder.parent)), ignore_errors=True)

    def make_folder(self, *names: str) -> Path:
        """Folders are readable by all, since the mode of the store's root decides who may enter."""
        last = self.folder(*names)
        with self.explaining():
            for folder in reversed([last, *last.parents][: len(names) + 1]):
                with suppress(FileExistsError):
                    folder.mkdir()
                    folder.chmod(0o755)
        return last

    def remember_revoked(self, stack: str, op: str, ids: Iterable[str]) -> None:
        """Add what a cache has revoked, and remove those artifacts. An empty file survives any race."""
        note, noted = self.note_file(REVOKED, stack, op), self.note(REVOKED, stack, op)
        if noted is None and os.path.lexists(note):
            say(f"Warning: removing the damaged {note}. If other caches have revoked {op}, fetch from them too.")
        # They become file names, so nothing else is taken.
        ids = {name for name in (*ids, *(noted or ())) if re.fullmatch(NAME_PATTERN, name)}
        for local in self.artifacts(stack, op):  # This comes first, since it works on a full disk.
            if is_revoked(local.artifact, ids):
                self.remove(local)
        with self.explaining():
            if ids:
                folder = self.make_folder(stack, op, f".{REVOKED}")
                for name in ids.difference(os.listdir(folder)):
                    with suppress(FileExistsError):
                        (folder / name).touch(0o644, exist_ok=False)
            if noted is None and os.path.lexists(note):
                note.unlink(missing_ok=True)

    def keep_note(self, topic: str, words: Iterable[str], *names: str) -> None:
        """Replace a note. It does not wait for the disk, since a note that a crash has damaged counts as absent."""
        if (words := list(words)) != self.note(topic, *names):
            note, folder = self.note_file(topic, *names), self.make_folder(*names)
            with self.explaining(), _draft_in(folder) as draft:
                (draft / "note").write_bytes(document.dump(words=words))
                (draft / "note").chmod(0o644)
                (draft / "note").replace(note)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(
                f"Cannot write to the store at {self.root}: {error.strerror}.",
                fix="Free some space there, or set DSPREBUILD_STORE to another folder.",
            ) from None


def writable_store(settings: Settings) -> WritableStore:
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
            return WritableStore(root)
        problems.append(f"{root} {problem or 'is read-only'}")
    raise ForbiddenError(
        f"There is no place to unpack ops: {'; '.join(problems)}.",
        fix="Set DSPREBUILD_STORE to a folder of your own that is writable and allows execution.",
    )


def _draft_name(folder: Path) -> Path:
    return folder / f"{DRAFT_PREFIX}{os.urandom(8).hex()}"


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    draft = _draft_name(folder)
    draft.mkdir(0o700)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def turn_to_fetch(store: WritableStore, stack: str, op: str, cache: str) -> Iterator[None]:
    """A fault that strikes one process is raised at once in those that were waiting, which would only repeat it."""
    arrived = time.time_ns()
    waiting = f"Waiting for another process to fetch {op} into {store.root}, for at most {_WAIT_SECONDS} s."
    lock = store.make_folder(stack, op) / ".lock"
    with best_effort_lock(lock, wait=_WAIT_SECONDS, on_wait=lambda: say(waiting)):
        noted = store.note("fault", stack, op) or []
        when, location, kind, message = noted if len(noted) == 4 else [""] * 4
        is_new = when.isdecimal() and arrived < int(when) <= time.time_ns()
        if is_new and location == cache and kind in _SHARED_FAULTS:
            raise _SHARED_FAULTS[kind](message)
        try:
            yield
        except (UnreachableError, CorruptError) as error:
            with suppress(DiskError):
                words = [str(time.time_ns()), cache, type(error).__name__, str(error)]
                store.keep_note("fault", words, stack, op)
            raise
