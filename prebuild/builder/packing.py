"""Wheels are made with setuptools, in such a way that the same input gives the same bytes."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from pathlib import Path

from ..cache.own_wheel import own_wheel
from ..errors import BuildError
from ..model.manifest import DEEPSPEED, MANIFEST_FILE, Artifact

# `build` is imported from where it is installed, because a project on PYTHONPATH may have a `build.py` too.
sys.path.insert(0, str(distribution("build").locate_file("")))
try:
    import build
finally:
    del sys.path[0]

_PYPROJECT = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
_PACKING_FIX = "Check that the build folder has room, and that setuptools is up to date."
_EARLIEST_ZIP_TIME = "315532800"


def pack_artifact(artifact: Artifact, folder: Path, destination: Path) -> Path:
    """Pack a wheel that requires nothing, so that installing it cannot change torch or bring another package."""
    contents = {name: (folder / name).read_bytes() for name in artifact.manifest.files}
    contents[MANIFEST_FILE] = artifact.dump()
    owner = "DeepSpeed's " if artifact.stack.provider == DEEPSPEED else ""
    _, version, python, abi, platform = Path(artifact.wheel_filename).stem.split("-")
    metadata = {
        "name": artifact.project,
        "version": version,
        "description": f"{owner}{artifact}, for {artifact.stack}",
    }
    files = {f"{artifact.folder_in_wheel}/{name}": data for name, data in contents.items()}
    files[artifact.marker_in_wheel] = b""
    return pack(files, (python, abi, platform), metadata, destination)


def pack_own_wheel(destination: Path) -> Path:
    own = own_wheel()
    return pack(own.files, ("py3", "none", "any"), own.metadata, destination)


def pack(
    files: Mapping[str, bytes], tag: tuple[str, str, str], metadata: Mapping[str, object], destination: Path
) -> Path:
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        project = Path(scratch)
        for name, data in files.items():
            file = project / "tree" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            file.chmod(0o644)
        (project / "pyproject.toml").write_text(_PYPROJECT)
        (project / "wheel.json").write_text(json.dumps({"tag": tag, "metadata": metadata}))
        shutil.copy(Path(__file__).parent / "scripts/wheel_setup.py", project / "setup.py")
        try:
            return Path(build.ProjectBuilder(project, runner=_run_backend).build("wheel", destination))
        except build.BuildBackendException as error:
            output = getattr(error.exception, "output", None) or str(error)
            last = output.strip().splitlines()[-1]
            raise BuildError(f"setuptools could not pack {metadata['name']}: {last}.", fix=_PACKING_FIX) from None


def _run_backend(cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None) -> None:
    variables = {**os.environ, **(extra_environ or {}), "SOURCE_DATE_EPOCH": _EARLIEST_ZIP_TIME}
    subprocess.check_output(cmd, cwd=cwd, env=variables, stderr=subprocess.STDOUT, errors="replace")
