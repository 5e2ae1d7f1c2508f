"""Pack dsprebuild's installed files as a wheel, so that a cache can deliver the hook."""

from __future__ import annotations

import hashlib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..backports import cache
from ..model import HOOK_FILE, HOOK_PROJECT
from ..model.document import fingerprint

_PACKAGES = ("dsprebuild", "dsprebuild_server")
_HEADERS = ("Summary", "Requires-Python", "Provides-Extra", "Requires-Dist")
_START_SUFFIXES = (".pth", ".start")  # Python starts the hook from either file.


class OwnWheel(NamedTuple):
    version: str  # a local version, so that only a cache can satisfy a pin of it
    files: dict[str, bytes]
    metadata: str  # lines of its METADATA
    commands: str  # lines of its entry_points.txt


@cache
def own_wheel() -> OwnWheel:
    files = {}
    for package in _PACKAGES:
        spec = find_spec(package)
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for file in sorted(root.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts and file.suffix not in _START_SUFFIXES:
                files[f"{package}/{file.relative_to(root)}"] = file.read_bytes()
    installed = metadata.distribution(HOOK_PROJECT)
    # Only a checkout has the source. The copy that its editable install made can be out of date.
    for suffix in _START_SUFFIXES:
        source, name = Path(__file__).parent.parent / f"hook/dsprebuild{suffix}", Path(HOOK_FILE).stem + suffix
        files[name] = (source if source.exists() else Path(str(installed.locate_file(name)))).read_bytes()
    digest = fingerprint({name: hashlib.sha256(data).hexdigest() for name, data in files.items()}, 12)
    version = f"{installed.version.partition('+')[0]}+h{digest}"
    lines = [f"{name}: {value}\n" for name in _HEADERS for value in installed.metadata.get_all(name) or ()]
    commands = [f"{point.name} = {point.value}\n" for point in installed.entry_points]
    return OwnWheel(version, files, "".join(lines), "".join(commands))
