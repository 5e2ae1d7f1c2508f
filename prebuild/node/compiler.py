"""Where an environment keeps the C++ compiler that `fix` gives it for torch.compile."""

from __future__ import annotations

from pathlib import Path


def compilers_folder(prefix: Path) -> Path:
    return prefix / "libexec/dsprebuild"


def compiler_in(prefix: Path, abi: str) -> Path:
    """Return the program's path. It brings Python's headers, so it serves only a Python with this tag."""
    return compilers_folder(prefix) / abi / "g++"
