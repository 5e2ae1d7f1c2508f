"""Where a node keeps unpacked ops: `vFORMAT/ENVIRONMENT/OP/ID/`. This module only reads there."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import CorruptError, NewerFormatError
from ..formats import FORMATS, Format, format_of_key
from ..lazy import NamedTuple
from ..model import document
from ..model.manifest import MANIFEST_FILE, Artifact
from ..node.hashing import content_of
from ..settings import Settings, user_folder

REVOKED = "revoked"
_UNREADABLE = (OSError, CorruptError, NewerFormatError)


class LocalArtifact(NamedTuple):
    """An artifact whose files are on this node."""

    artifact: Artifact
    folder: Path
    source: str  # "installed wheel", "site store" or "store"

    @property
    def main_file(self) -> Path:
        return self.folder / self.artifact.manifest.main_file

    def is_intact(self) -> bool:
        try:
            files = self.artifact.manifest.files.items()
            return all(content_of(self.folder / name) == content for name, content in files)
        except OSError:
            return False


def artifacts_in(folder: Path, source: str, format: Format) -> Iterator[LocalArtifact]:
    """Yield the artifacts in one op's folder, of a store or of installed wheels."""
    for name in names_in(folder):
        file = folder / name / MANIFEST_FILE
        with suppress(*_UNREADABLE), document.reading(file.read_bytes(), file, format.number) as fields:
            yield LocalArtifact(Artifact.parse(fields), folder / name, source)


def ops_in(folder: Path) -> list[str]:
    """Return the ops that have an artifact in a folder. A tmp cleaner removes files, and leaves their folders."""

    def has_artifact(op: str) -> bool:
        return any(os.path.exists(folder / op / name / MANIFEST_FILE) for name in names_in(folder / op))

    return list(filter(has_artifact, names_in(folder)))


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
        """Return the folder of a stack, or of one of its ops. With no names, it is that of the store's own notes."""
        return self.root.joinpath(format_of_key(names[0] if names else "").store_folder, *names)

    def stacks(self) -> list[str]:
        folders = sorted(self.root / each.store_folder for each in FORMATS)
        return [key for folder in folders for key in names_in(folder) if self.folder(key).parent == folder]

    def artifacts(self, stack: str, op: str) -> Iterator[LocalArtifact]:
        return artifacts_in(self.folder(stack, op), self.source, format_of_key(stack))

    def everything(self) -> Iterator[LocalArtifact]:
        for stack in self.stacks():
            for op in names_in(self.folder(stack)):
                yield from self.artifacts(stack, op)

    def note_file(self, topic: str, *names: str) -> Path:
        return self.folder(*names, f".{topic}.json")

    def note(self, topic: str, *names: str) -> list[str] | None:
        """Return the few words that the node keeps on a topic, for an environment or an op, if it has them."""
        file = self.note_file(topic, *names)
        with suppress(*_UNREADABLE), document.reading(file.read_bytes(), file) as fields:
            return [document.typed(word, str) for word in fields["words"]]
        return None

    def revoked(self, stack: str, op: str) -> set[str]:
        """Return the ids and binaries that the store knows to be revoked. If that can't be read, raise an error.

        Each is an empty file in `.revoked/`. A store may also have them in a note.
        """
        note, folder = self.note_file(REVOKED, stack, op), self.folder(stack, op, f".{REVOKED}")
        noted = self.note(REVOKED, stack, op)
        if noted is None and os.path.lexists(note):
            raise _unreadable(note)
        try:
            return {*(noted or ()), *os.listdir(folder)}
        except (FileNotFoundError, NotADirectoryError):
            return set(noted or ())
        except OSError:
            raise _unreadable(folder) from None


def _unreadable(path: object) -> CorruptError:
    return CorruptError(
        f"{path} cannot be read, so this node does not know which builds are revoked.",
        fix="Have the store's owner run `dsprebuild fetch`, which restores it from the cache.",
    )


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
