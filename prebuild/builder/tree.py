"""Compilers run in a tree, which holds a mended copy of the sources and links to the other roots that recipes name.

nvcc writes this folder's path into a binary, so runs with the same sources and roots must use the same folder. It is
named after them. A file in it never changes, and any run adds those that it finds missing.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import BuildError
from ..machines import HOST, MACHINES
from ..model.defects import mended
from ..model.document import fingerprint
from ..node.hashing import content_of
from ..providers.base import Provider
from ..providers.sources import roots_of
from .build_folder import BuildFolder, mark_used
from .toolchain import Toolchain
from .toolchain.tools import USR_INCLUDE

SYSTEM_HEADERS = "system"  # an include folder that every compile needs
# Python 3.8's Python.h includes this header and uses none of it. The managed compiler's C library lacks it.
CRYPT_HEADER = b"#if __has_include_next(<crypt.h>)\n#include_next <crypt.h>\n#endif\n"
_SOURCE_TIME = 315532800  # nvcc's line tables also hold the time of each source file, so every copy gets the same.


class Tree:
    def __init__(
        self,
        build_folder: BuildFolder,
        provider: Provider,
        toolchain: Toolchain,
        python_headers: Path,
        inputs: Mapping[str, str],
    ) -> None:
        """Compilers read a copy that has the digests in `inputs`, so an upgrade meanwhile can't mislabel a binary."""
        self.package, environment = provider.kind.name, provider.environment
        root = provider.root
        sources = {file: (root / file).read_bytes() for file in provider.files_to_compile(list(inputs))}
        digests = {file: content_of(data).sha256 for file, data in sources.items()}
        for file, digest in inputs.items():
            if digests.get(file) != digest:
                raise BuildError(
                    f"{self.package}/{file} changed after the build was planned.", fix="Run the command again."
                )
        changed = mended(sources, environment.machine)
        self.mended_digests = {file: content_of(data).sha256 for file, data in changed.items()}
        sources.update(changed)
        digests.update(self.mended_digests)
        roots = {**roots_of(environment), "python": python_headers}
        if toolchain.toolkit and toolchain.toolkit.has_own_folders:
            roots["cuda/include"] = toolchain.toolkit.headers
        places = {name: str(path) for name, path in roots.items()}
        self._build_folder = build_folder
        self.root = build_folder.trees / fingerprint([digests, places, str(toolchain), str(toolchain.compiler.path)])
        (self.root / SYSTEM_HEADERS).mkdir(parents=True, exist_ok=True)
        mark_used(self.root)
        for file, data in sources.items():
            self._write(f"{self.package}/{file}", data)
        for name, target in roots.items():
            self._link(name, target)
        for entry in lent_headers(toolchain, python_headers):
            self._link(f"{SYSTEM_HEADERS}/{entry.name}", entry)
        self._write(f"{SYSTEM_HEADERS}/crypt.h", CRYPT_HEADER)

    def include_folder(self, headers: Mapping[str, str]) -> str:
        """Write these headers, which are given by their names in an `#include`, and return their folder."""
        folder = f"include/{fingerprint(headers, 8)}"
        for name, text in headers.items():
            self._write(f"{folder}/{name}", text.encode())
        return folder

    def alias(self, path: Path) -> str:
        """Return a plain relative name for a file or folder elsewhere, whatever characters its path has."""
        name = f"links/{fingerprint(str(path), 8)}"
        self._link(name, path)
        return name

    def relative(self, path: Path) -> str:
        """Return the path by which compilers reach another place in the build folder."""
        return os.path.relpath(path, self.root)

    def _write(self, name: str, data: bytes) -> None:
        if not (file := self.root / name).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            (draft := self._build_folder.scratch() / "draft").write_bytes(data)
            os.utime(draft, (time.time(), _SOURCE_TIME))
            draft.replace(file)

    def _link(self, name: str, target: Path) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (self.root / name).symlink_to(target)


def lent_headers(toolchain: Toolchain, python_headers: Path) -> list[Path]:
    """Return the headers to link into the tree, since Debian keeps CUDA's and some of Python's in /usr/include.

    The managed compiler may see those, but nothing of the host's C library.
    """
    folders = toolchain.compiler.include_folders() if toolchain.compiler.is_managed else [USR_INCLUDE]
    multiarch = USR_INCLUDE / MACHINES[HOST].triplet
    wanted = [multiarch] if python_headers.parent == USR_INCLUDE and multiarch.is_dir() else []
    if toolchain.toolkit and not toolchain.toolkit.has_own_folders:
        wanted = list(USR_INCLUDE.iterdir())
    return [entry for entry in wanted if not any((folder / entry.name).exists() for folder in folders)]
