"""Finding the environment that a command is about, which need not be the one that we run in."""

from __future__ import annotations

import json
import os
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from ..backports import removeprefix
from ..errors import UsageError
from ..machines import HOST
from ..model import HOOK_FILE
from ..model.document import typed
from . import elf
from .environment import HOOK_MODULE, PACKAGES, Environment, current_environment, environment_of

# Runs in the target's Python, which needs nothing of ours.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)  # before any import that the current folder could satisfy
import importlib.machinery, importlib.util, json, os
def folder(name):
    spec = importlib.util.find_spec(name)
    return spec and spec.origin and os.path.dirname(spec.origin)
print()
print(json.dumps(dict(python=sys.executable, prefix=sys.prefix, base_prefix=sys.base_prefix, path=sys.path,
    finders=[str(getattr(finder, "__module__", "")) for finder in sys.meta_path],
    suffix=importlib.machinery.EXTENSION_SUFFIXES[0], packages={name: folder(name) for name in sys.argv[1:]})))
"""


def find_environment(python: str | None = None) -> Environment:
    """Return the environment of a Python or of its folder, or else the one that we run in."""
    return _probe(python) if python else current_environment()


def _probe(python: str) -> Environment:
    python = os.path.expanduser(python)
    if os.path.isdir(python):
        python = os.path.join(python, "bin/python")
    if elf.machine_of(python) not in (None, HOST):  # This host cannot run it.
        return environment_at(Path(python).absolute().parent.parent)
    try:
        output = subprocess.run(
            [python, "-c", _PROBE, *PACKAGES],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            check=True,
        ).stdout
        found = typed(json.loads(output.splitlines()[-1]), dict)
        typed(found["suffix"], str)
    except subprocess.TimeoutExpired as error:
        raise UsageError(
            f"{python} did not start within {error.timeout:.0f} seconds.",
            fix="Its machine or its filesystem may be overloaded: try again.",
        ) from None
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it does not behave as a Python 3"
        raise UsageError(
            f"Cannot run {python}: {reason}.",
            fix="Name the interpreter of your training environment, such as /opt/train/bin/python.",
        ) from None
    return environment_of(**found)


def environment_at(prefix: Path) -> Environment:
    """Return the environment in a folder without running any of its code, as root must."""
    for site in sorted({site.resolve() for site in prefix.glob("lib*/python3*/*-packages")}):
        for extension in site.glob("torch/_C.cpython-*.so"):
            packages = {name: site / name if (site / name).is_dir() else None for name in PACKAGES}
            finders = [HOOK_MODULE] if (site / HOOK_FILE).is_file() else []
            suffix = removeprefix(extension.name, "_C")
            return environment_of(str(prefix / "bin/python"), prefix, prefix, [site], suffix, packages, finders)
    raise UsageError(f"{prefix} has no torch in its own site-packages.", fix="Name an environment's folder.")


def active_environment() -> Environment | None:
    """Return the activated virtual or conda environment, or the current project's, if it has torch.

    One whose jobs need our ops comes first.
    """
    found = []
    for folder in filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        with suppress(UsageError):
            found.append(find_environment(folder))
    with suppress(UsageError, OSError):
        folders = [folder / ".venv" for folder in (Path.cwd(), *Path.cwd().parents) if (folder / "uv.lock").is_file()]
        if folders and is_out_of_others_reach(in_project := environment_at(folders[0])):
            found.append(in_project)
    return min(found, key=lambda each: all(kind.is_optional for kind in each.providers), default=None)


def is_out_of_others_reach(environment: Environment) -> bool:
    """Tell whether only we and root choose its code. A folder such as /tmp is root's, but anyone's to fill."""
    python = Path(environment.python)
    places = [environment.prefix, python.parent, python, *map(Path, environment.path)]
    found = [place.stat() for place in places if place.exists()]
    return all(each.st_uid in (os.geteuid(), 0) and not each.st_mode & stat.S_IWOTH for each in found)
