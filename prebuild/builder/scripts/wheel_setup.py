"""This `setup.py` packs the folder `tree` as it is, with the metadata and the tag that `wheel.json` gives."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

try:
    from setuptools.command.bdist_wheel import bdist_wheel
except ImportError:  # This setuptools is older than 70.1.
    from wheel.bdist_wheel import bdist_wheel  # type: ignore[no-redef]


def main(tag: tuple[str, str, str], metadata: dict[str, Any]) -> None:
    class Prebuilt(Distribution):
        def has_pure_modules(self) -> bool:
            return True

        def has_ext_modules(self) -> bool:
            return tag[2] != "any"

    class CopyTree(build_py):
        def run(self) -> None:
            shutil.copytree("tree", self.build_lib)

    class Tagged(bdist_wheel):
        def get_tag(self) -> tuple[str, str, str]:
            return tag

    setup(distclass=Prebuilt, cmdclass={"build_py": CopyTree, "bdist_wheel": Tagged}, packages=[], **metadata)


if __name__ == "__main__":
    os.umask(0o022)  # A wheel records the modes of its files.
    main(**json.loads(Path("wheel.json").read_text()))
