"""Checking files against what a manifest says, and unpacking a wheel without trusting it."""

import hashlib
import zipfile
import zlib
from pathlib import Path
from typing import IO

from ..errors import CorruptError
from ..model.manifest import MANIFEST_FILE, Artifact, Content
from ..model.wheel import folder_in_wheel


def content_of(file: Path | bytes) -> Content:
    if isinstance(file, bytes):
        return Content(hashlib.sha256(file).hexdigest(), len(file))
    with file.open("rb") as stream:
        return _measure(stream)


def unpack(wheel: Path, artifact: Artifact, folder: Path | None) -> None:
    """Check the artifact's files in a wheel and, given a folder, write them there.

    Names and sizes come from the manifest alone, so a wheel can neither leave the folder nor fill the disk.
    """
    try:
        with zipfile.ZipFile(wheel) as archive:
            for name, content in {
                **artifact.manifest.files,
                MANIFEST_FILE: content_of(artifact.dump()),
            }.items():
                member = archive.getinfo(f"{folder_in_wheel(artifact)}/{name}")
                # zipfile reads no further than the size that an entry declares.
                if member.file_size != content.size or member.compress_type not in (0, zipfile.ZIP_DEFLATED):
                    raise ValueError(f"{name} has the wrong size")
                with archive.open(member) as source:
                    if folder:
                        with (folder / name).open("xb") as copy:
                            found = _measure(source, copy)
                    else:
                        found = _measure(source)
                if found != content:
                    raise ValueError(f"{name} has the wrong hash")
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError) as error:
        raise CorruptError(
            f"The wheel of {artifact} is not what its manifest says ({error}). "
            f"Run `dsprebuild revoke {artifact.id}`, then build it again."
        ) from None


def wheel_metadata(wheel: Path) -> bytes:
    """The METADATA file of a wheel."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            [name] = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
            with archive.open(name) as file:
                return file.read(2**20)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise CorruptError(f"{wheel.name} is not a wheel. Build it again.") from None


def _measure(source: IO[bytes], copy: IO[bytes] | None = None) -> Content:
    digest, size = hashlib.sha256(), 0
    while chunk := source.read(2**18):
        digest.update(chunk)
        size += len(chunk)
        if copy:
            copy.write(chunk)
    return Content(digest.hexdigest(), size)
