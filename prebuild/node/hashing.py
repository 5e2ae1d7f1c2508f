"""The digests and sizes of files."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..model.manifest import Content


def content_of(file: Path | bytes) -> Content:
    if isinstance(file, bytes):
        return Content(hashlib.sha256(file).hexdigest(), len(file))
    with file.open("rb") as stream:
        return measure(stream)


def measure(source: IO[bytes], copy: IO[bytes] | None = None) -> Content:
    digest, size = hashlib.sha256(), 0
    while chunk := source.read(2**18):
        digest.update(chunk)
        size += len(chunk)
        if copy:
            copy.write(chunk)
    return Content(digest.hexdigest(), size)


def file_digest(path: str) -> str:
    """Return a file's SHA-256, or nothing if there is no file that can be read."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return measure(file).sha256
    return ""
