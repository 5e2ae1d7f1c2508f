"""Pack dsprebuild's installed files as a wheel, so that a cache can deliver the hook."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..backports import cache
from ..model.document import fingerprint
from ..model.wheel import HOOK_FILE, HOOK_PROJECT

_PACKAGES = ("dsprebuild", "dsprebuild_server")
_START_SUFFIXES = (".pth", ".start")  # Python starts the hook from either file.


class OwnWheel(NamedTuple):
    version: str  # a local version, so that only a cache can satisfy a pin of it
    files: dict[str, bytes]
    metadata: dict[str, object]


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
    requirements = defaultdict(list)
    for line in installed.requires or ():
        extra = re.search(r"""(;| and) *extra *== *['"](\w+)['"]""", line)
        requirements[extra[2] if extra else ""].append(line.replace(extra[0], "") if extra else line)
    description: dict[str, object] = {
        "name": HOOK_PROJECT,
        "version": version,
        "description": installed.metadata["Summary"],
        "python_requires": installed.metadata["Requires-Python"],
        "install_requires": requirements.pop("", []),
        "extras_require": requirements,
        "entry_points": {"console_scripts": [f"{point.name} = {point.value}" for point in installed.entry_points]},
    }
    return OwnWheel(version, files, description)
