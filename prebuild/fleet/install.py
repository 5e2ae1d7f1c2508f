"""A fleet may name an environment by its versions. It is then installed once, in the build folder.

For this type of machine, venv and pip install it. `described.py` covers what pip cannot do.
"""

from __future__ import annotations

import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..builder.build_folder import BEGUN, COMPLETE
from ..cache.locks import best_effort_lock
from ..errors import BuildError
from ..installer.programs import INSTALL_SECONDS, run_program
from ..machines import HOST
from ..messages import say
from ..model.document import fingerprint
from .file import FleetEnvironment

_ABANDONED_SECONDS = 24 * 3600  # far longer than an install may take


def prefix_of(environment: FleetEnvironment, build_dir: Path) -> Path:
    """Name the folder after what is installed in it, so that a changed version gets a new folder."""
    contents = [environment.python or sys.version_info[:2], environment.requirements, environment.index_url]
    contents += [HOST] if HOST != "x86_64" else []  # x86-64's folders keep the names that 0.1.0 gave them.
    return build_dir / "environments" / fingerprint(contents, 12)


def is_installed(prefix: Path) -> bool:
    return (prefix / COMPLETE).exists()


def install(environment: FleetEnvironment, prefix: Path) -> None:
    install_once(prefix, " and ".join(environment.requirements[:2]), partial(_make_environment, environment))


def install_once(prefix: Path, what: str, make: Callable[[Path], None]) -> None:
    """Install into a folder of our own, and then make `prefix` a link to it, since a venv can't be moved.

    The lock only saves work: builds that install at the same time never touch each other's folders.
    """
    prefix.parent.mkdir(parents=True, exist_ok=True)
    waiting = f"Waiting for another build to install {what}, for at most {INSTALL_SECONDS} s."
    with best_effort_lock(prefix.with_suffix(".lock"), wait=INSTALL_SECONDS, on_wait=lambda: say(waiting)):
        if is_installed(prefix):
            return
        if prefix.exists() and not prefix.is_symlink():
            raise BuildError(
                f"{prefix} exists, and is no environment that dsprebuild has installed.",
                fix="Move it, or set DSPREBUILD_BUILD_DIR to another folder.",
            )
        say(f"Installing {what} into {prefix}, once.")
        _remove_abandoned(prefix)
        folder = prefix.with_name(f"{prefix.name}-{uuid.uuid4().hex[:8]}")
        folder.mkdir()
        try:
            (folder / BEGUN).touch()
            make(folder)
            if not is_installed(prefix):
                _link(prefix, folder)
        finally:
            if not is_installed(folder):
                shutil.rmtree(folder, ignore_errors=True)


def installer_variables() -> dict[str, str]:
    """DeepSpeed's own installer compiles ops if DS_BUILD_* is set, and looks for nvcc if it sees a GPU."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DS_BUILD_")}
    return {**kept, "CUDA_VISIBLE_DEVICES": ""}


def _make_environment(environment: FleetEnvironment, folder: Path) -> None:
    """The programs run in the current folder, because pip's variables may hold relative paths."""
    variables = installer_variables()
    if environment.index_url:  # It is passed in a variable, since it may hold a password.
        others = variables.get("PIP_EXTRA_INDEX_URL", "")
        variables["PIP_EXTRA_INDEX_URL"] = f"{environment.index_url} {others}".strip()
    make = [environment.python or sys.executable, "-m", "venv", folder]
    run_program("venv", make, "Check 'python'.", variables, cwd=".")
    pip = [folder / "bin/python", "-m", "pip", "install", *environment.requirements]
    run_program("pip", pip, "Check the versions; a torch +cuXXX needs 'index_url'.", variables, cwd=".")


def _link(prefix: Path, folder: Path) -> None:
    """If two builds get here at once, the later link stands, and both folders stay whole."""
    (folder / COMPLETE).touch()
    link = folder / ".link"
    link.symlink_to(folder.name)
    link.replace(prefix)


def _remove_abandoned(prefix: Path) -> None:
    """A build that is killed leaves its folder behind, with gigabytes in it."""
    for folder in prefix.parent.glob(f"{prefix.name}-{'[0-9a-f]' * 8}"):
        with suppress(OSError):
            if not is_installed(folder) and time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)
