"""Writing files that other users and processes read: they appear whole, and whatever the writer's umask."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(file: Path, draft: Path, mode: int) -> Iterator[BinaryIO]:
    """Write `draft`, and rename it to `file` once it is on disk. If the block fails, `file` stays as it was.

    The caller names the draft, because `gc` knows drafts by their names. It must be on the same filesystem.
    """
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
            yield stream
            stream.flush()
            os.fchmod(stream.fileno(), mode)
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        with suppress(OSError):
            draft.unlink()


def draft_beside(file: Path) -> Path:
    return file.with_name(f".{file.name}.{os.urandom(8).hex()}")


def write_public_file(file: Path, data: bytes, mode: int = 0o644) -> None:
    make_public_folder(file.parent)
    with replacing(file, draft_beside(file), mode) as draft:
        draft.write(data)


def make_public_folder(folder: Path) -> None:
    """Make a folder and its missing parents so that every user can read them. Those that exist stay as they are."""
    for each in [*reversed(folder.absolute().parents), folder]:
        if not each.is_dir():
            with suppress(FileExistsError):
                each.mkdir(0o755)
                each.chmod(0o755)
