"""An environment that does not exist here is installed from its requirements, once, in the build folder.

uv installs it, because pip can neither overrule a package's own requirements, as a frozen environment may, nor
install for another Python or type of machine.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from pathlib import Path

from ..builder.tool_folders import ToolFolders
from ..errors import DsprebuildError, UsageError, needing_extra
from ..installer.programs import run_program, uv_for
from ..machines import HOST
from ..model.document import fingerprint
from ..model.support import Versions, why_unsupported
from ..settings import Settings
from ..versions import dotted, parse_version
from .requirements import Requirements


def python_version_of(text: str | None) -> str:
    """Return `X.Y` for what the user wrote, or for our own Python."""
    if text is not None and not re.fullmatch(r"3\.\d{1,2}(\.\d+)?", text.strip()):
        raise UsageError(f"{text[:40]!r} is not a Python version.", fix="Write it as in --python-version 3.11.")
    version = parse_version(text.strip())[:2] if text else sys.version_info[:2]
    if error := why_unsupported(Versions(python=version)):
        raise error
    return dotted(version)


def interpreter_of(python: str | None) -> tuple[str, Path]:
    """Return `X.Y` and the real path of an interpreter of this host, or of our own."""
    ask = [python or sys.executable, "-c", "import sys; print('%d.%d' % sys.version_info[:2], sys.executable)"]
    version, _, path = run_program("python", ask, "Check 'python'.", cwd=".").rstrip("\n").partition(" ")
    return python_version_of(version), Path(os.path.realpath(path))


def install_described(
    requirements: Requirements,
    python_version: str,
    machine: str,
    settings: Settings,
    *,
    python: Path | None = None,
    may_install: bool = True,
    downloads: Path | None = None,
) -> Path:
    """Return the environment's folder. It is named after what it holds, so a changed version gets a new one.

    `downloads` takes the place of uv's own cache.
    """
    python = python or _interpreter(python_version, machine, settings)
    folders, name = ToolFolders(settings, "environments"), fingerprint([requirements, str(python), machine], 12)
    if not may_install and not folders.has(name):
        raise DsprebuildError(
            f"It is not installed in {folders.root} yet.", fix="`dsprebuild build --fleet` does that."
        )
    what = " and ".join(re.sub(" @ .*", "", each) for each in requirements.wanted[:2])
    return folders.once(
        name, what, lambda folder: _make(folder, requirements, python, python_version, machine, downloads)
    )


def _interpreter(version: str, machine: str, settings: Settings) -> Path:
    if (version, machine) == (dotted(sys.version_info[:2]), HOST):
        return Path(os.path.realpath(sys.executable))
    with needing_extra("build", "--requirements"):
        from ..builder.toolchain.conda import Conda
        from ..builder.toolchain.managed import managed_python

    return managed_python(Conda(settings, machine), version) / "bin/python"


def _make(
    folder: Path, requirements: Requirements, python: Path, version: str, machine: str, downloads: Path | None
) -> None:
    """Unlike a venv, the folder holds no path of its own, so it can be renamed."""
    site = folder / f"lib/python{version}/site-packages"
    site.mkdir(parents=True)
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(python)
    (folder / "pyvenv.cfg").write_text(f"home = {python.parent}\n")
    (lists := folder / "lists").mkdir(0o700)  # An index's address may hold a password.
    # torch's extension module imports setuptools, which `pip freeze` leaves out.
    (lists / "wanted.txt").write_text("\n".join([*requirements.index_options, *requirements.wanted, "setuptools"]))
    (lists / "pins.txt").write_text("\n".join(requirements.pins))
    target = ["--target", site, "--python-version", version, "--python-platform", f"{machine}-manylinux_2_28"]
    files = ["--requirement", lists / "wanted.txt", "--override", lists / "pins.txt"]
    uv = uv_for(sys.executable)
    # DeepSpeed's own installer compiles ops if DS_BUILD_* is set, and looks for nvcc if it sees a GPU.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("DS_BUILD_")}
    variables.update(uv.variables, CUDA_VISIBLE_DEVICES="")
    if downloads:
        variables["UV_CACHE_DIR"] = str(downloads)
    fix = "Check the versions. A torch +cuXXX needs its index: an --extra-index-url line, or a fleet's 'index_url'."
    run_program("uv", uv.installation(["--directory", lists, *target, *files]), fix, variables, cwd=".")
    shutil.rmtree(lists)
