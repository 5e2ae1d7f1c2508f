"""Cleaning a node's store. The ops' notes and locks stay: they are tiny, and the notes hold revocations."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ..cache.layout import KEY_PATTERN
from ..cache.maintenance.retention import GRACE_SECONDS, Brief, Candidate, GcReport, Limits, Removal, choose
from ..errors import CorruptError, NewerFormatError
from ..files import draft_beside
from ..load.store import LocalArtifact
from ..model import document
from ..model.manifest import MANIFEST_FILE
from ..text import count
from .stores import DRAFT_PREFIX, WritableStore

_KERNEL_FOLDERS = {"triton": "kernel", "triton-turns": "lock"}  # with what each holds
_KERNEL_NAME = r"[\w-]{40,}"  # Each release of Triton spells its keys in another way.
_KERNEL_SECONDS = 30 * 86400  # for which an unused one stays, unless an age is given


def ids_in_use() -> set[str]:
    """Return the ids of the ops that processes on this node have loaded. Only root sees those of other users.

    It goes by id and not by path, because a container can see the same store in another place.
    """
    found = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            found.update(re.findall(rb"/([0-9a-f]{20})/[^/\n]+\.so", maps.read_bytes()))
    return {name.decode() for name in found}


def clean_store(
    store: WritableStore, limits: Limits, in_use: Collection[str] = (), *, delete: bool = False
) -> GcReport:
    now, everything = time.time(), _everything(store)
    candidates = [
        Candidate(Brief.of(each.artifact), _size(each.folder), _last_use(each), each.artifact.id in in_use)
        for each in everything
    ]
    reasons = {
        each.artifact.id: "revoked"
        for each in everything
        if each.artifact.id not in in_use and _is_revoked(store, each)
    }
    reasons.update(choose([each for each in candidates if each.artifact.id not in reasons], limits, now))
    litter = dict.fromkeys(_old_drafts(store, now), "abandoned draft")
    litter.update(
        {folder: "no manifest" for folder in _artifact_folders(store) if not (folder / MANIFEST_FILE).exists()}
    )
    removals = [
        Removal(str(each.artifact), each.size, reasons[each.artifact.id])
        for each in candidates
        if each.artifact.id in reasons
    ]
    removals += [Removal(str(folder.relative_to(store.root)), _size(folder), why) for folder, why in litter.items()]
    age = _KERNEL_SECONDS if limits.older_than is None else max(limits.older_than, GRACE_SECONDS)
    removals += _clean_kernels(store, now - age, delete=delete)
    if delete:
        for folder in litter:
            shutil.rmtree(folder)
        for local in everything:
            if local.artifact.id in reasons:
                store.remove(local)
    return GcReport(str(store.root), removals, [each for each in candidates if each.artifact.id not in reasons])


def _clean_kernels(store: WritableStore, since: float, *, delete: bool) -> Iterator[Removal]:
    """Remove the kernels that no job has used since then. A job that wants one unpacks or compiles it again."""
    for name, noun in _KERNEL_FOLDERS.items():
        sizes = []
        for entry in (store.root / name).glob("*"):
            with suppress(OSError):  # It has just gone, or is another user's.
                if _is_linked(store, entry) or not _is_a(noun, entry):
                    continue
                is_folder = entry.is_dir()
                files = [file.lstat() for file in (entry.iterdir() if is_folder else [entry])]
                if max([entry.stat().st_mtime, *(file.st_atime for file in files)]) < since:
                    if delete:  # Triton would take half an entry for a whole one.
                        (shutil.rmtree if is_folder else os.unlink)(entry.rename(draft_beside(entry)))
                    sizes.append(sum(file.st_size for file in files))
        if sizes:
            yield Removal(f"{name}/ ({count(len(sizes), noun)})", sum(sizes), "too old")


def _is_a(noun: str, entry: Path) -> bool:
    """Tell a kernel, a lock or the draft of one from a user's file. A store may lie beside a checkout of Triton."""
    if re.fullmatch(_KERNEL_NAME, entry.name):
        return entry.is_file() if noun == "lock" else any(entry.glob("__grp__*"))
    return bool(re.fullmatch(rf"\.{_KERNEL_NAME}\.[0-9a-f]{{16}}", entry.name))


def _everything(store: WritableStore) -> list[LocalArtifact]:
    everything = [local for local in store.everything() if not _is_linked(store, local.folder)]
    for folder in sorted(set(_artifact_folders(store)).difference(local.folder for local in everything)):
        with suppress(FileNotFoundError, NewerFormatError):  # The one is litter, and the other a later release's.
            with suppress(CorruptError), document.reading((folder / MANIFEST_FILE).read_bytes(), folder):
                pass
            raise CorruptError(
                f"{folder / MANIFEST_FILE} is unreadable, so nothing was removed.",
                fix="Delete that folder, or have `dsprebuild fetch` replace it.",
            )
    return everything


def _artifact_folders(store: WritableStore) -> list[Path]:
    folders = _in_stacks(store, f"[!.]*/{'[0-9a-f]' * 20}")
    return sorted(folder for folder in folders if folder.is_dir() and not _is_linked(store, folder))


def _in_stacks(store: WritableStore, pattern: str) -> list[Path]:
    """The store's folder may also hold its user's files, so only the folders that a key names are searched."""
    keys = [key for key in store.stacks() if re.fullmatch(KEY_PATTERN, key)]
    return sorted(path for key in keys for path in store.folder(key).glob(pattern))


def _is_linked(store: WritableStore, path: Path) -> bool:
    """What lies behind a symbolic link is not ours to remove."""
    return Path(os.path.realpath(path)) != store.root.resolve() / path.relative_to(store.root)


def _is_revoked(store: WritableStore, local: LocalArtifact) -> bool:
    return local.artifact.id in store.revoked(*local.folder.parts[-3:-1])


def _last_use(local: LocalArtifact) -> float:
    """Every load reads the binary, and most mounts record a read once a day."""
    try:
        status = local.main_file.stat()
    except OSError:
        return 0
    return max(status.st_atime, status.st_mtime)


def _size(folder: Path) -> int:
    return sum(os.lstat(Path(parent, name)).st_size for parent, _, names in os.walk(folder) for name in names)


def _old_drafts(store: WritableStore, now: float) -> Iterator[Path]:
    for depth in ("", "*/"):
        for draft in _in_stacks(store, f"{depth}{DRAFT_PREFIX}{'[0-9a-f]' * 16}"):
            with suppress(FileNotFoundError):
                if not _is_linked(store, draft) and draft.is_dir() and now - draft.stat().st_mtime >= GRACE_SECONDS:
                    yield draft
