"""Some variables add flags to the compilers of DeepSpeed's JIT build. A prebuilt op has none of those flags."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

# nvcc reads the first two itself, and torch pastes the others into its commands.
_FOR_CUDA_SOURCES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PYTORCH_NVCC", "CC")
_FOR_ALL_SOURCES = ("CXX",)
# These flags choose the tools or what they print. conda's nvcc sets the first wherever it is activated.
_KEEPS_THE_CODE = r"""(?x)(?<!\S)(
      (-ccbin | --compiler-bindir | -t | --threads | --?diag-suppress)(=|\s+)\S+
    | (-Xptxas | --ptxas-options)(=|\s+)(-v | --verbose)
    | --?allow-unsupported-compiler | -t\d+ | -v | --verbose | -w | --?Wno-[\w-]+ | -L\S+ | -pthread | -pipe
)(?!\S)"""


def why_other_code(has_cuda_sources: Callable[[], bool] = lambda: True) -> str | None:
    """Return why the JIT would give this process other code than a prebuilt op has, or None."""
    for name in filter(os.environ.get, (*_FOR_ALL_SOURCES, *_FOR_CUDA_SOURCES)):
        has_flags = re.search(r"(?<!\S)['\"]?[-@]", re.sub(_KEEPS_THE_CODE, "", os.environ[name]))
        if has_flags and (name in _FOR_ALL_SOURCES or has_cuda_sources()):
            return f"{name} holds a flag that can change compiled code, and prebuilt ops are made without it"
    return None
