"""This module finds the licence of a library that is copied into a wheel."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..messages import say

# Our own conda installs and RHEL use the first place, Debian the second, and older RHEL the third.
_PLACES = ("share/licenses/{}/*", "share/doc/{}[0-9]*/copyright", "share/doc/{}*/COPYING")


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
