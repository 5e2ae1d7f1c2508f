"""This script makes a recorded call again, and stops torch as it is about to write its ninja file.

torch is told that its own folder, Python's headers and the CUDA toolkit have the names that recipes give them.
"""

from __future__ import annotations

import json
import sys
import sysconfig
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension


class Captured(BaseException):
    """This carries torch's arguments out through any `except Exception` on the way."""


def stop(**arguments: object) -> None:
    raise Captured(arguments)


def capture(function: str, arguments: dict[str, Any]) -> dict[str, Any]:
    python = sysconfig.get_path("include", "posix_prefix")
    vars(sysconfig).update(get_path=lambda *_, **__: "python")
    vars(cpp_extension).update(
        _TORCH_PATH="torch",
        TORCH_LIB_PATH="torch/lib",
        CUDA_HOME="cuda",
        CUDNN_HOME=None,
        verify_ninja_availability=lambda: None,
        get_compiler_abi_compatibility_and_version=lambda compiler: (True, "0"),
        _get_cuda_arch_flags=lambda flags=None: [],
        _write_ninja_file=stop,
    )
    try:
        getattr(cpp_extension, function)(**arguments)
    except Captured as captured:
        return {"python": python, **{key: captured.args[0][key] or [] for key in ("cflags", "cuda_cflags", "ldflags")}}
    raise SystemExit("this torch compiles in a way that dsprebuild does not know")


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(capture(**json.load(sys.stdin))))
