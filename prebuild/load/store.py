"""Where a node keeps unpacked ops: `vFORMAT/ENVIRONMENT/OP/ID/`. An artifact's folder appears whole, by rename."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..cache.contents import content_of, unpack
from ..errors import CorruptError, DiskError, NewerFormatError
from ..files import replacing
from ..formats import v1, v2
from ..model import document
from ..model.manifest import MANIFEST_FILE, Artifact, format_of
from ..model.wheel import Record

if TYPE_CHECKING:
    from ..cache.reader import Cache

DRAFT_PREFIX = ".draft-"
_UNREADABLE = (OSError, CorruptError, NewerFormatError)  # Releases share a node's stores.


class LocalArtifact(NamedTuple):
    """An artifact whose files are on this node."""

    artifact: Artifact
    folder: Path
    source: str  # "installed wheel", "site store" or "store"

    @property
    def binary(self) -> Path:
        return self.folder / self.artifact.manifest.binary

    def is_intact(self) -> bool:
        try:
            files = self.artifact.manifest.files.items()
            return all(content_of(self.folder / name) == content for name, content in files)
        except OSError:
            return False


def artifacts_in(folder: Path, source: str, format: int = v1.FORMAT) -> Iterator[LocalArtifact]:
    """Yield the artifacts in one op's folder, of a store or of installed wheels."""
    for name in names_in(folder):
        file = folder / name / MANIFEST_FILE
        with suppress(*_UNREADABLE), document.reading(file.read_bytes(), file, format) as fields:
            yield LocalArtifact(Artifact.parse(fields), folder / name, source)


def holds_any(folder: Path) -> bool:
    """Tell whether one op's folder has an artifact. A tmp cleaner removes files, and leaves their folders."""
    return any(os.path.exists(folder / name / MANIFEST_FILE) for name in names_in(folder))


def names_in(folder: Path) -> list[str]:
    """List a folder without our notes, locks and drafts, which start with a dot."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


class Store(NamedTuple):
    root: Path
    source: str = "store"

    def folder(self, *names: str) -> Path:
        """Return the folder of an environment, or of one of its ops."""
        is_first_format = not names or format_of(names[0]) == v1.FORMAT
        return self.root.joinpath(v1.STORE_FOLDER if is_first_format else v2.STORE_FOLDER, *names)

    def stacks(self) -> list[str]:
        folders = [self.root / v1.STORE_FOLDER, self.root / v2.STORE_FOLDER]
        return [key for folder in folders for key in names_in(folder) if self.folder(key).parent == folder]

    def artifacts(self, stack: str, op: str) -> Iterator[LocalArtifact]:
        return artifacts_in(self.folder(stack, op), self.source, format_of(stack))

    def everything(self) -> Iterator[LocalArtifact]:
        for stack in self.stacks():
            for op in names_in(self.folder(stack)):
                yield from self.artifacts(stack, op)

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

    def note_file(self, topic: str, *names: str) -> Path:
        return self.folder(*names, f".{topic}.json")

    def note(self, topic: str, *names: str) -> list[str] | None:
        """Return the few words that the node keeps on a topic, for an environment or an op, if it has them."""
        file = self.note_file(topic, *names)
        with suppress(*_UNREADABLE), document.reading(file.read_bytes(), file) as fields:
            return [document.typed(word, str) for word in fields["words"]]
        return None

    def keep_note(self, topic: str, words: Iterable[str], *names: str) -> None:
        if (words := list(words)) != self.note(topic, *names):
            note, folder = self.note_file(topic, *names), self.make_folder(*names)
            with self.explaining(), _draft_in(folder) as draft, replacing(note, draft / "note", 0o644) as file:
                file.write(document.dump(words=words))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(
                f"Cannot write to the store at {self.root}: {error.strerror}.",
                fix="Free some space there, or set DSPREBUILD_STORE to another folder.",
            ) from None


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
