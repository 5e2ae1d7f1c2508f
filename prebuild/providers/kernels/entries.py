"""Reads and writes the entries of a folder that is laid out as Triton's cache.

An entry is a folder with one kernel's files or one autotune result, and a group file that lists them. The cache may be
shared over NFS, where a file that is replaced fails its readers. So an entry appears by one rename, and stays.
"""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...files import draft_beside

GROUP = "__grp__"  # Triton's prefix for a group file
_LABEL = "dsprebuild1"  # our field in a group file, which Triton ignores


class Label(NamedTuple):
    """What we note in an entry that we write. Triton's own entries have an empty label."""

    name: str = ""  # the entry's name in a pack
    pack: str = ""  # the op of the pack that it came from, if it came from one
    sha256: str = ""  # of that pack


class Entry(NamedTuple):
    paths: dict[str, str]  # by file name, as Triton takes a group
    label: Label

    def contents(self) -> dict[str, bytes]:
        return {name: Path(path).read_bytes() for name, path in self.paths.items()}


def read_entry(group: Path) -> Entry | None:
    """Return the entry that a group file lists, if it is whole. Its stored paths are ignored, so a folder may move."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        fields = json.loads(group.read_bytes())
        paths = {name: str(group.with_name(name)) for name in fields["child_paths"]}
        if group.name[len(GROUP) :] in paths and all(map(os.path.exists, paths.values())):
            return Entry(paths, Label(*fields.get(_LABEL, ())))
    return None


def write_entry(group: Path, contents: dict[str, bytes], label: Label, *, replace: bool = False) -> None:
    """Add an entry. A whole one that is there stays, unless `replace` is set. The remains of one give way."""
    listed = {"child_paths": {name: str(group.with_name(name)) for name in contents}, _LABEL: label}
    files = {**contents, group.name: json.dumps(listed).encode()}
    draft = draft_beside(group.parent)
    draft.mkdir(parents=True)
    try:
        for name, data in files.items():
            (draft / name).write_bytes(data)
        try:
            draft.rename(group.parent)
        except OSError:  # Another writer was faster, or one was killed, or Inductor has put a cubin there.
            if replace or any(_add_if_missing(draft / name, group.with_name(name)) for name in files):
                for name in files:
                    os.replace(draft / name, group.with_name(name))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _add_if_missing(file: Path, place: Path) -> bool:
    """Return whether `place` was free. NFS may answer a look from its cache, but a link asks the server."""
    with suppress(FileExistsError):
        os.link(file, place)
        return True
    return False
