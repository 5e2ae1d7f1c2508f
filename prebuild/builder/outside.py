"""What is known of a header or a library that a recipe needs from outside."""

from __future__ import annotations

from typing import NamedTuple


class Package(NamedTuple):
    header: str
    library: str
    conda: str  # the conda-forge package that has them, if one does
    fix: str
    travels: bool = False  # nodes often lack it, and it is small: a copy goes into the wheel
    archive: str = ""  # the redistributable archive that has them for CUDA 11, if one does
