"""Collects the entries that a job uses under `build --record`, and makes packs of them when it has ended.

They gather in a folder for each arch, which is laid out as Triton's cache.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...accelerators.arch import Arch
from ...formats import format_for
from ...machines import HOST
from ..base import Collected
from ..recording import collecting_folder
from .entries import GROUP, read_entry
from .packs import op_prefix, write_pack

_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # The second is WSL's.
_ENTRIES_IN_A_PACK = 1000  # An artifact may have 1 GiB, and a large kernel takes under 1 MB.
_RELEASE_FILE = "__init__.py"  # It states Triton's release. Each entry's key covers the rest of Triton.


def recording_folder(arch: int) -> Path | None:
    folder = collecting_folder("kernels")
    return folder and folder / str(arch)


def has_real_gpu(driver: Any) -> bool:
    """Tell whether timings come from a GPU. A stand-in's look the same, and would choose every node's kernels."""
    return driver.get_benchmarker.__module__.startswith("triton.") and any(map(os.path.exists, _DEVICES))


def packs_in(folder: Path) -> Iterator[Collected]:
    """Yield the packs that served the job, and new ones with all else that it used."""
    for cache in sorted(folder.glob("[0-9]*")):
        arch = int(cache.name)
        entries = list(filter(None, map(read_entry, sorted(cache.glob(f"[!.]*/{GROUP}*")))))
        yield from map(Collected, sorted({entry.label.pack for entry in entries if entry.label.pack}))
        new = [entry for entry in entries if not entry.label.pack]
        for start in range(0, len(new), _ENTRIES_IN_A_PACK):
            file = folder / format_for("kernels", HOST).main_file("kernels", "")
            write_pack(file, new[start : start + _ENTRIES_IN_A_PACK])
            op = op_prefix(arch) + hashlib.sha256(file.read_bytes()).hexdigest()[:16]
            yield Collected(op, file, (Arch(*divmod(arch, 10)),), (_RELEASE_FILE,))
