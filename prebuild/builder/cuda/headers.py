"""This module tells the headers of torch's CUDA from those of another major version."""

import re
from pathlib import Path

from ...backports import cache
from ...node.environment import Environment
from ...node.libraries import Libraries
from ...versions import parse_version

# Each library states its major version in this header, in this form. Its soname ends in the same number.
_VERSIONS = {
    "cudart": ("cuda_runtime_api.h", r"CUDART_VERSION\s+(\d+)\d{3}\b"),
    "cublas": ("cublas_api.h", r"CUBLAS_VER_MAJOR\s+(\d+)"),
    "cusparse": ("cusparse.h", r"CUSPARSE_VER_MAJOR\s+(\d+)"),
    "cusolver": ("cusolver_common.h", r"CUSOLVER_VER_MAJOR\s+(\d+)"),
}


class CudaHeaders:
    """Headers are judged by their text, because NVIDIA's wheels for CUDA 11 and 12 install into the same folders."""

    def __init__(self, environment: Environment) -> None:
        self._libraries = Libraries(environment)
        self.are_foreign = cache(self._are_foreign)

    def _are_foreign(self, folder: Path) -> bool:
        """Return whether a folder has headers for another version of a library than the one that torch needs."""
        for name, (header, pattern) in _VERSIONS.items():
            file = folder / header
            if stated := file.is_file() and re.search(r"#\s*define\s+" + pattern, file.read_text("latin-1")):
                needed = self._libraries.torchs_soname(f"lib{name}.so.{stated[1]}")
                if parse_version(needed.partition(".so.")[2])[:1] != (int(stated[1]),):
                    return True
        return False
