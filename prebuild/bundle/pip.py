"""A bundle carries a pip of its own, because an environment that uv made has none."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import DsprebuildError

_SECONDS = 900


def pip_in(folder: Path, python: str) -> list[str]:
    """Return the command with which a Python runs the pip in this folder, straight from its wheel."""
    return [python, str(next(folder.glob("pip-*.whl")) / "pip")]


def run_pip(command: Sequence[str | Path], fix: str, variables: Mapping[str, str] = {}) -> None:
    try:
        process = subprocess.run(
            list(map(str, command)),
            cwd="/",  # Python would import from the current folder.
            env={**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1", **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DsprebuildError(f"pip took over {_SECONDS} s.", fix=fix) from None
    if process.returncode:
        last = re.sub(r"://[^ /]*@", "://", "\n  ".join(process.stderr.strip().splitlines()[-6:]))
        raise DsprebuildError(f"pip failed:\n  {last}\n", fix=fix)
