"""Install this folder's ops and dsprebuild's hook into the Python that runs this file. It needs no network.

    /path/to/the/training/environment/bin/python install.py

Add --help for the options.
"""

# Nothing here may need more than Python 3.6, so that the wrong Python gets an answer and no SyntaxError.
import sys

# Python would import any file beside this one, and no signature covers those. -I and -P leave the folder out already.
if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
    del sys.path[0]

import hashlib
import json
import platform
import shlex
import subprocess
import tempfile
import zipfile
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
_START = "import sys; sys.path[0] = sys.argv.pop(1); from dsprebuild.cli.bundle import main; main()"


def main() -> int:
    try:
        label = json.loads((BUNDLE / "bundle/bundle.json").read_text())
        wheels = [_intact(BUNDLE / "bundle" / name, digest) for name, digest in label["wheels"].items()]
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"Error: The bundle in {BUNDLE} is incomplete ({error}). Make it again, and carry all of it in.")
    version = ".".join(platform.python_version_tuple()[:2])
    if (version, platform.machine()) != (label["python"], label["machine"]):
        sys.exit(
            f"Error: This bundle is for Python {label['python']} on {label['machine']}, and {sys.executable} is "
            f"Python {version} on {platform.machine()}.\nRun this file with the training environment's Python. If "
            f"this is it, carry out what `{shlex.quote(sys.executable)} -m pip freeze` prints as far.txt, and give "
            f"`dsprebuild build` and `dsprebuild copy --bundle` the flags --requirements far.txt --python-version "
            f"{version} --machine {platform.machine()}."
        )
    # dsprebuild runs from a temporary folder, so the environment stays as it is until the ops are known to fit.
    # -S keeps the environment's own packages out of that process, an earlier dsprebuild among them.
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as folder:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        return subprocess.call([sys.executable, "-S", "-c", _START, folder, str(BUNDLE), sys.executable, *sys.argv[1:]])


def _intact(wheel: Path, digest: str) -> Path:
    if hashlib.sha256(wheel.read_bytes()).hexdigest() != digest:
        raise ValueError(f"{wheel.name} is damaged")
    return wheel


if __name__ == "__main__":
    sys.exit(main())
