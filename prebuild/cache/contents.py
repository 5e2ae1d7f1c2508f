"""Check files against their manifest, and unpack a wheel without trusting it."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from ..errors import CorruptError
from ..formats import BLANK_ID, canonical
from ..model.manifest import MANIFEST_FILE, Artifact, Content
from ..model.providers import kind_named
from ..model.wheel import Record
from ..node.hashing import content_of, measure

# zipfile raises all of these for a damaged archive.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)
_HARMLESS_METADATA = ("METADATA", "WHEEL", "RECORD", "top_level.txt")
_MAX_UNPACKED_BYTES = 8 * 2**30
_MAX_METADATA_BYTES = 2**20


def unpack(wheel: Path, artifact: Artifact, folder: Path) -> None:
    """Check the artifact's files in a wheel, and write them into a folder.

    Names and sizes come from the manifest alone, so a wheel can neither leave the folder nor fill the disk.
    """
    with _opened(wheel, artifact) as archive:
        _unpack(archive, artifact, folder)


def check_wheel(wheel: Path | BinaryIO, record: Record) -> bytes:
    """Check that a wheel holds the artifact and nothing else, since pip installs all of it. Return its METADATA."""
    with _opened(wheel, artifact := record.artifact) as archive:
        _unpack(archive, artifact, None)
        metadata = _metadata_in(archive)
        if kind_named(artifact.stack.provider).is_whole:
            _check_listing(archive, artifact, metadata)
        else:
            _check_names(archive, record, metadata)
        return metadata


@contextmanager
def _opened(wheel: Path | BinaryIO, artifact: Artifact) -> Iterator[zipfile.ZipFile]:
    """Open a wheel. A ValueError in the block says how it differs from its manifest."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            yield archive
    except DAMAGE as error:
        raise CorruptError(
            f"The wheel of {artifact} is not what its manifest says ({error}).",
            fix=f"Run `dsprebuild revoke {artifact.id}`, then build it again.",
        ) from None


def _unpack(archive: zipfile.ZipFile, artifact: Artifact, folder: Path | None) -> None:
    for name, content in {**artifact.manifest.files, MANIFEST_FILE: content_of(artifact.dump())}.items():
        member = _member(archive, f"{artifact.folder_in_wheel}/{name}")
        # zipfile reads no further than the size that an entry declares.
        if member.file_size != content.size:
            raise ValueError(f"{name} has the wrong size")
        with archive.open(member) as source, (folder / name).open("xb") if folder else nullcontext() as copy:
            if measure(source, copy) != content:
                raise ValueError(f"{name} has the wrong hash")


def _check_names(archive: zipfile.ZipFile, record: Record, metadata: bytes) -> None:
    artifact, info = record.artifact, "-".join(record.wheel.filename.split("-")[:2]) + ".dist-info"
    allowed = [f"{artifact.folder_in_wheel}/{name}" for name in (*artifact.manifest.files, MANIFEST_FILE)]
    allowed += [f"{info}/{name}" for name in _HARMLESS_METADATA]
    allowed.append(artifact.marker_in_wheel)
    if extra := Counter(archive.namelist()) - Counter(allowed):
        raise ValueError(f"it also holds {min(extra)[:100]!r}")
    if re.search(rb"(?im)^requires-dist\s*:", metadata.replace(b"\r", b"\n")):
        raise ValueError("it requires other packages")


def listing_of(files: Iterable[tuple[str, Content, bool]]) -> bytes:
    """Return the listing of a package's wheel, given each file's name, its content, and whether it is executable."""
    return canonical([[name, *content, is_executable] for name, content, is_executable in sorted(files)])


def _check_listing(archive: zipfile.ZipFile, artifact: Artifact, metadata: bytes) -> None:
    """A package's manifest covers one file, which lists all the others. So we list them again, and compare."""
    manifest, folder = artifact.manifest, artifact.folder_in_wheel
    info = folder.rpartition("/")[0]
    unlisted = [f"{folder}/{manifest.main_file}", f"{folder}/{MANIFEST_FILE}", f"{info}/RECORD"]
    metadata = metadata.replace(artifact.id.encode(), BLANK_ID.encode())
    if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
        raise ValueError("it is too large")
    files, executables = [], executables_in(archive)
    for name in (Counter(archive.namelist()) - Counter(unlisted)).elements():
        with archive.open(_member(archive, name)) as source:
            content = content_of(metadata) if name == f"{info}/METADATA" else measure(source)
        files.append((name.replace(artifact.id, BLANK_ID), content, name in executables))
    if content_of(listing_of(files)) != manifest.files[manifest.main_file]:
        raise ValueError("its files are not the listed ones")


def executables_in(archive: zipfile.ZipFile) -> set[str]:
    return {member.filename for member in archive.infolist() if member.external_attr >> 16 & 0o111}


def wheel_metadata(wheel: Path) -> bytes:
    try:
        with zipfile.ZipFile(wheel) as archive:
            return _metadata_in(archive)
    except DAMAGE:
        raise CorruptError(f"{wheel.name} is not a wheel.", fix="Build it again.") from None


def _metadata_in(archive: zipfile.ZipFile) -> bytes:
    names = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
    if len(names) != 1 or (member := _member(archive, names[0])).file_size > _MAX_METADATA_BYTES:
        raise ValueError("it needs one METADATA file of at most 1 MiB")
    with archive.open(member) as file:
        return file.read(_MAX_METADATA_BYTES)


def _member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    member = archive.getinfo(name)
    # The other methods inflate without bounds, and seeking to a negative offset would look like a disk's fault.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.header_offset < 0:
        raise ValueError(f"{name} is packed in an unknown way")
    return member
