"""Packing wheels, so that the same input gives the same bytes. It needs no extra, so a base install can pack itself.

A library that is copied into a wheel takes its licence along.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import json
import re
import stat
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from ..cache.contents import executables_in
from ..cache.own_wheel import own_wheel
from ..formats import BLANK_ID
from ..messages import say
from ..model import HOOK_PROJECT
from ..model.manifest import DEEPSPEED, MANIFEST_FILE, Artifact

# Our own conda installs and RHEL use the first place, Debian the second, and older RHEL the third.
_PLACES = ("share/licenses/{}/*", "share/doc/{}[0-9]*/copyright", "share/doc/{}*/COPYING")


class File(NamedTuple):
    data: bytes
    is_executable: bool = False


def pack_artifact(artifact: Artifact, folder: Path, destination: Path) -> Path:
    """Pack a wheel that requires nothing, so that installing it cannot change torch or bring another package."""
    contents = {name: (folder / name).read_bytes() for name in artifact.manifest.files}
    contents[MANIFEST_FILE] = artifact.dump()
    files = {f"{artifact.folder_in_wheel}/{name}": data for name, data in contents.items()}
    files[artifact.marker_in_wheel] = b""
    owner = "DeepSpeed's " if artifact.stack.provider == DEEPSPEED else ""
    return pack(destination / artifact.wheel_filename, files, f"Summary: {owner}{artifact}, for {artifact.stack}\n")


def pack_own_wheel(destination: Path) -> Path:
    own = own_wheel()
    return pack(destination / f"{HOOK_PROJECT}-{own.version}-py3-none-any.whl", own.files, own.metadata, own.commands)


def pack_whole(artifact: Artifact, files: Mapping[str, File], listing: bytes, destination: Path) -> Path:
    """Pack a package's wheel from files in which the artifact's id is blank."""
    listed = {f"{artifact.folder_in_wheel}/{artifact.manifest.main_file}": File(listing)}
    return _relabelled({**files, **listed}, BLANK_ID, artifact, destination)


def pack_twin(wheel: Path, source: Artifact, twin: Artifact, destination: Path) -> Path:
    """Pack the checked wheel of `source` again, for an artifact that differs only in its signatures."""
    with ZipFile(wheel) as archive:
        executables = executables_in(archive)
        files = {name: File(archive.read(name), name in executables) for name in archive.namelist()}
    return _relabelled(files, source.id, twin, destination)


def _relabelled(files: Mapping[str, File], old_id: str, artifact: Artifact, destination: Path) -> Path:
    wheel = destination / artifact.wheel_filename
    renamed = {name.replace(old_id, artifact.id): file for name, file in files.items()}
    metadata = f"{_info_folder(wheel)}/METADATA"
    renamed[metadata] = File(renamed[metadata].data.replace(old_id.encode(), artifact.id.encode()))
    return _write(wheel, {**renamed, f"{artifact.folder_in_wheel}/{MANIFEST_FILE}": File(artifact.dump())})


def pack(wheel: Path, files: Mapping[str, bytes], metadata: str = "", commands: str = "") -> Path:
    """Write a wheel for the project, version and tag in its name. `metadata` has further lines of its METADATA."""
    project, version, _ = wheel.stem.split("-", 2)
    info = {
        "METADATA": f"Metadata-Version: 2.1\nName: {project.replace('_', '-')}\nVersion: {version}\n{metadata}",
        "WHEEL": wheel_text(wheel.name),
        "entry_points.txt": commands and f"[console_scripts]\n{commands}",
    }
    members = {name: File(data) for name, data in files.items()}
    members.update({f"{_info_folder(wheel)}/{name}": File(text.encode()) for name, text in info.items() if text})
    return _write(wheel, members)


def wheel_text(filename: str) -> str:
    """Return the file WHEEL of the wheel with this name."""
    tag = Path(filename).stem.split("-", 2)[2]
    is_pure = "true" if tag.endswith("-any") else "false"
    return f"Wheel-Version: 1.0\nGenerator: {HOOK_PROJECT}\nRoot-Is-Purelib: {is_pure}\nTag: {tag}\n"


def _write(wheel: Path, files: Mapping[str, File]) -> Path:
    """Write these files, with the metadata last and with a new RECORD."""
    record_name = f"{_info_folder(wheel)}/RECORD"
    members = {
        name: files[name]
        for name in sorted(files.keys() - {record_name}, key=lambda name: (".dist-info/" in name, name))
    }
    rows = [(name, f"sha256={_digest(file.data)}", len(file.data)) for name, file in members.items()]
    csv.writer(record := io.StringIO(), lineterminator="\n").writerows([*rows, (record_name, "", "")])
    members[record_name] = File(record.getvalue().encode())
    with ZipFile(wheel, "w") as archive:
        for name, file in members.items():
            member = ZipInfo(name)  # Its time is always the start of 1980.
            member.external_attr = (stat.S_IFREG | (0o755 if file.is_executable else 0o644)) << 16
            archive.writestr(member, file.data, ZIP_DEFLATED)
    return wheel


def _info_folder(wheel: Path) -> str:
    return "-".join(wheel.name.split("-")[:2]) + ".dist-info"


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def add_licence(library: Path, folder: Path) -> None:
    """Copy the licence from the package that installed `library` into `folder`, or warn that there is none."""
    name = library.name.partition(".")[0]
    if not (text := b"\n".join(file.read_bytes() for file in _licence_files(library, name) if file.is_file())):
        say(f"Warning: the package of {library} has no licence file. Add one if you pass the wheel on to others.")
        return
    # Debian's file only names the licence, whose text all of its packages share.
    shared = sorted(Path(path.decode()) for path in re.findall(rb"/usr/share/common-licenses/[\w.-]*\w", text))
    (folder / f"{name}.LICENSE").write_bytes(b"\n".join([text, *map(Path.read_bytes, filter(Path.is_file, shared))]))


def has_licences(files: Collection[str]) -> bool:
    return all(f"{name.partition('.')[0]}.LICENSE" in files for name in files if ".so." in name)


def _licence_files(library: Path, name: str) -> list[Path]:
    prefix = next((folder.parent for folder in library.parents if folder.name in ("lib", "lib64")), library.parent)
    prefix = Path("/usr") if prefix == Path("/") else prefix
    found = [sorted(prefix.glob(place.format(name))) for place in _PLACES]
    for record in prefix.glob(f"conda-meta/{name}-[0-9]*.json"):  # conda leaves licences in its package cache.
        with suppress(OSError, ValueError, KeyError, TypeError):
            found.append(sorted(Path(json.loads(record.read_bytes())["extracted_package_dir"]).glob("info/licenses/*")))
    return next(filter(None, found), [])
