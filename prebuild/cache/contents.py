"""Check files against their manifest, and unpack a wheel without trusting it."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from ..errors import CorruptError
from ..formats import BLANK_ID, canonical
from ..load.store import content_of, measure
from ..model.manifest import MANIFEST_FILE, Artifact, Content
from ..model.providers import kind_named

# zipfile raises all of these for a damaged archive.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)
_HARMLESS_METADATA = ("METADATA", "WHEEL", "RECORD", "top_level.txt")
_MAX_UNPACKED_BYTES = 8 * 2**30


def unpack(wheel: Path, artifact: Artifact, folder: Path | None) -> None:
    """Check the artifact's files in a wheel and, given a folder, write them there.

    Names and sizes come from the manifest alone, so a wheel can neither leave the folder nor fill the disk.
    """
    files = {**artifact.manifest.files, MANIFEST_FILE: content_of(artifact.dump())}
    try:
        with zipfile.ZipFile(wheel) as archive:
            for name, content in files.items():
                member = _member(archive, f"{artifact.folder_in_wheel}/{name}")
                # zipfile reads no further than the size that an entry declares.
                if member.file_size != content.size:
                    raise ValueError(f"{name} has the wrong size")
                with archive.open(member) as source, (folder / name).open("xb") if folder else nullcontext() as copy:
                    if measure(source, copy) != content:
                        raise ValueError(f"{name} has the wrong hash")
    except DAMAGE as error:
        raise _mismatch(artifact, error) from None


def check_wheel(wheel: Path, artifact: Artifact) -> None:
    """Check that a wheel holds the artifact and nothing else. `unpack` ignores the rest, but pip installs it."""
    unpack(wheel, artifact, None)
    if kind_named(artifact.stack.provider).is_whole:
        _check_listing(wheel, artifact)
        return
    info = "-".join(artifact.wheel_filename.split("-")[:2]) + ".dist-info"
    allowed = [f"{artifact.folder_in_wheel}/{name}" for name in (*artifact.manifest.files, MANIFEST_FILE)]
    allowed += [f"{info}/{name}" for name in _HARMLESS_METADATA]
    allowed.append(artifact.marker_in_wheel)
    with zipfile.ZipFile(wheel) as archive:
        extra = Counter(archive.namelist()) - Counter(allowed)
    if extra:
        raise _mismatch(artifact, f"it also holds {min(extra)[:100]!r}")
    if re.search(rb"(?im)^requires-dist\s*:", wheel_metadata(wheel).replace(b"\r", b"\n")):
        raise _mismatch(artifact, "it requires other packages")


def listing_of(files: Iterable[tuple[str, Content, bool]]) -> bytes:
    """Return the listing of a package's wheel, given each file's name, its content, and whether it is executable."""
    return canonical([[name, *content, is_executable] for name, content, is_executable in sorted(files)])


def _check_listing(wheel: Path, artifact: Artifact) -> None:
    """A package's manifest covers one file, which lists all the others. So we list them again, and compare."""
    manifest, folder = artifact.manifest, artifact.folder_in_wheel
    info = folder.rpartition("/")[0]
    unlisted = [f"{folder}/{manifest.main_file}", f"{folder}/{MANIFEST_FILE}", f"{info}/RECORD"]
    files = []
    try:
        metadata = wheel_metadata(wheel).replace(artifact.id.encode(), BLANK_ID.encode())
        with zipfile.ZipFile(wheel) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise ValueError("it is too large")
            executables = executables_in(archive)
            for name in (Counter(archive.namelist()) - Counter(unlisted)).elements():
                with archive.open(_member(archive, name)) as source:
                    content = content_of(metadata) if name == f"{info}/METADATA" else measure(source)
                files.append((name.replace(artifact.id, BLANK_ID), content, name in executables))
    except DAMAGE as error:
        raise _mismatch(artifact, error) from None
    if content_of(listing_of(files)) != manifest.files[manifest.main_file]:
        raise _mismatch(artifact, "its files are not the listed ones")


def executables_in(archive: zipfile.ZipFile) -> set[str]:
    return {member.filename for member in archive.infolist() if member.external_attr >> 16 & 0o111}


def wheel_metadata(wheel: Path) -> bytes:
    try:
        with zipfile.ZipFile(wheel) as archive:
            [name] = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
            if (member := _member(archive, name)).file_size > 2**20:
                raise ValueError(f"{name} is too large")
            with archive.open(member) as file:
                return file.read(2**20)
    except DAMAGE:
        raise CorruptError(f"{wheel.name} is not a wheel.", fix="Build it again.") from None


def _member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    member = archive.getinfo(name)
    # The other methods inflate without bounds, and seeking to a negative offset would look like a disk's fault.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.header_offset < 0:
        raise ValueError(f"{name} is packed in an unknown way")
    return member


def _mismatch(artifact: Artifact, problem: object) -> CorruptError:
    return CorruptError(
        f"The wheel of {artifact} is not what its manifest says ({problem}).",
        fix=f"Run `dsprebuild revoke {artifact.id}`, then build it again.",
    )
