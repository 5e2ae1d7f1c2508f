"""Installing into and removing from another environment, with the installer that its owner would use."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..errors import DsprebuildError
from ..node.installation import Installation

_SECONDS = 900


class Installer(NamedTuple):
    program: tuple[str, ...]
    target: tuple[str, ...] = ()  # the options that point it at the environment
    no_questions: tuple[str, ...] = ("--yes",)

    def install(self, wheels: Sequence[Path]) -> None:
        """Our wheels require neither torch nor a provider's package, so no installer has a reason to change those."""
        _run([*self.program, "install", *self.target, *map(str, wheels)])

    def removal(self, projects: Sequence[str]) -> list[str]:
        """Return the command that removes these packages."""
        return [*self.program, "uninstall", *self.target, *self.no_questions, *projects]

    def remove(self, projects: Sequence[str]) -> None:
        _run(self.removal(projects))


def find_installer(installation: Installation) -> Installer:
    """The environment's own pip comes first, since it knows the site's mirror. uv's environments have none."""
    python = installation.python
    if installation.package_folders("pip"):
        return Installer((python, "-m", "pip"))
    if uv := os.environ.get("UV") or shutil.which("uv"):  # uvx sets the variable.
        return Installer((uv, "pip"), ("--python", python), no_questions=())
    if find_spec("pip"):
        return Installer((sys.executable, "-m", "pip", "--python", python))
    raise DsprebuildError(f"{python} has no pip, and there is no uv.", fix=f"Run `{python} -m ensurepip`.")


def _run(command: list[str]) -> None:
    options = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
    fix = "Correct that and run this command again. What was built is kept."
    try:
        process = subprocess.run(
            command,
            cwd="/",  # Python would import from the current folder, and uv would read a project there.
            env={**os.environ, **options},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DsprebuildError(f"The installer took over {_SECONDS} s. Is its index reachable?", fix=fix) from None
    if process.returncode:
        last = re.sub(r"://[^ /]*@", "://", "\n  ".join(process.stderr.strip().splitlines()[-6:]))
        raise DsprebuildError(f"The installer failed:\n  {last}\n", fix=fix)
