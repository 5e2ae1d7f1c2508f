"""This script makes a recorded call again, and stops torch as it is about to write its ninja file.

torch is given names for Python's headers and the CUDA toolkit, which the builder may have to supply.
"""

from __future__ import annotations

import json
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch.utils import cpp_extension


class Captured(BaseException):
    """This carries torch's arguments out through any `except Exception` on the way."""


def stop(**arguments: object) -> None:
    raise Captured(arguments)


def capture(function: str, arguments: dict[str, Any], python: str, cuda: str) -> dict[str, Any]:
    # Nothing is built in torch's folder, so a lock that a killed job has left there is no reason to wait.
    no_lock = SimpleNamespace(try_acquire=lambda: True, release=lambda: None)
    vars(sysconfig).update(get_path=lambda *_, **__: python)
    vars(cpp_extension).update(
        CUDA_HOME=cuda,
        FileBaton=lambda *_, **__: no_lock,
        verify_ninja_availability=lambda: None,
        get_compiler_abi_compatibility_and_version=lambda compiler: (True, "0"),
        _get_cuda_arch_flags=lambda flags=None: [],
        _write_ninja_file=stop,
    )
    try:
        getattr(cpp_extension, function)(**arguments)
    except Captured as captured:
        return {key: captured.args[0][key] or [] for key in ("cflags", "cuda_cflags", "ldflags")}
    raise SystemExit("this torch compiles in a way that dsprebuild does not know")


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(capture(**json.load(sys.stdin))))
