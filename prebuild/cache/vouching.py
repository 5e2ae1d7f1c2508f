"""Check a wheel before an installer gets it. pip and uv check no signature, and install whatever a wheel holds.

An op's wheel may hold only what its signed manifest lists. A wheel of dsprebuild itself needs a trusted signature in
its record, or else has to be the very dsprebuild that is running.
"""

from __future__ import annotations

import email
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from io import BytesIO
from pathlib import Path

from packaging.requirements import Requirement

from ..errors import CorruptError
from ..model import HOOK_PROJECT, trust
from ..model.document import RUN_VERIFY, canonical
from ..model.wheel import Record, Wheel
from ..node.hashing import content_of
from .contents import DAMAGE, check_wheel, wheel_metadata
from .own_wheel import own_wheel
from .reader import Cache

_INFO_FILES = ("METADATA", "WHEEL", "RECORD", "entry_points.txt")
_MOST_BYTES_IN_MEMORY = 4 * 2**20
_checked: set[Wheel] = set()  # A wheel's hash is part of it, so one check lasts.


def hook_message(wheel: Wheel) -> bytes:
    """Return the bytes that a signature on dsprebuild's own wheel covers."""
    return b"dsprebuild wheel 1\n" + canonical(wheel.to_json())


def require_vouched(cache: Cache, records: Iterable[Record], trusted_keys: Collection[bytes]) -> None:
    """With trusted keys, raise unless each trusted record's wheel holds its artifact and nothing else."""
    for record in records if trusted_keys else ():
        if record.wheel not in _checked:
            check_stored(cache, record)
            _checked.add(record.wheel)


def check_stored(cache: Cache, record: Record) -> bytes:
    """Download a record's wheel, check it, and return its METADATA."""
    if record.wheel.content.size > _MOST_BYTES_IN_MEMORY:
        with downloaded(cache, record.wheel) as file:
            return check_wheel(file, record)
    cache.download(record.wheel, held := BytesIO())  # A temporary file would take as long as the check.
    _require_metadata(record.wheel, found := check_wheel(held, record))
    return found


def is_vouched_hook(cache: Cache, wheel: Wheel, trusted_keys: Collection[bytes]) -> bool:
    """Tell whether a wheel of dsprebuild may be handed over. One that was changed is a CorruptError."""
    if not trusted_keys:
        return True
    record = cache.hook_record(wheel)  # On a mirror, it may be that of another cache's wheel of this version.
    signed = trust.Signed.of(hook_message(wheel), record.get("wheel") == wheel.to_json() and record.get("signatures"))
    if not trust.distrust(signed, trusted_keys):
        return True
    if any(trust.key_id(key) in signed.signatures for key in trusted_keys):
        raise CorruptError(f"{wheel.filename} was changed after it was signed.", fix=RUN_VERIFY)
    if wheel.version != own_wheel().version:
        return False
    if wheel not in _checked:
        with downloaded(cache, wheel) as file:
            if not _is_this_dsprebuild(file):
                raise CorruptError(f"{wheel.filename} differs from the dsprebuild of that version.", fix=RUN_VERIFY)
        _checked.add(wheel)
    return True


@contextmanager
def downloaded(cache: Cache, wheel: Wheel) -> Iterator[Path]:
    """Download a wheel to a temporary file, and check its hash and its METADATA."""
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as folder:
        cache.download(wheel, file := Path(folder, wheel.filename))
        _require_metadata(wheel, wheel_metadata(file))
        yield file


def _require_metadata(wheel: Wheel, found: bytes) -> None:
    if content_of(found) != wheel.metadata:
        raise CorruptError(f"The METADATA of {wheel.filename} is not what its manifest says.", fix=RUN_VERIFY)


def _is_this_dsprebuild(file: Path) -> bool:
    """Compare the files, the commands and the requirements. The other bytes depend on who packed it."""
    own, installed = own_wheel(), metadata.distribution(HOOK_PROJECT)
    info = f"{HOOK_PROJECT}-{own.version}.dist-info"
    with suppress(*DAMAGE), zipfile.ZipFile(file) as archive:
        names = [*own.files, *(f"{info}/{name}" for name in _INFO_FILES)]
        required = email.message_from_bytes(wheel_metadata(file)).get_all("Requires-Dist", [])
        return (
            sorted(archive.namelist()) == sorted(names)
            and all(_read(archive, name, len(data) + 1) == data for name, data in own.files.items())
            and _read(archive, f"{info}/entry_points.txt", 2**20) == f"[console_scripts]\n{own.commands}".encode()
            and _packages(required) == _packages(installed.requires or ())
        )
    return False


def _read(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    if archive.getinfo(name).file_size > limit:
        raise ValueError(f"{name} is too large")
    with archive.open(name) as member:
        return member.read(limit)


def _packages(requirements: Iterable[str]) -> set[object]:
    return {
        (each.name, each.specifier, each.url, *sorted(each.extras)) for each in map(Requirement, map(str, requirements))
    }
