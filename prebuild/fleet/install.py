"""Environments that exist only to be built for: installed once, in the build folder."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from ..cache.locks import best_effort_lock
from ..errors import BuildError
from ..model.document import fingerprint
from .file import FleetEnvironment

_COMPLETE = ".dsprebuild-complete"
_SECONDS = 3600


def prefix_of(environment: FleetEnvironment, build_dir: Path) -> Path:
    """By what is in it, so that a changed version is a new folder."""
    contents = [environment.python or sys.version_info[:2], environment.requirements, environment.index_url]
    return build_dir / "environments" / fingerprint(contents, 12)


def is_installed(prefix: Path) -> bool:
    return (prefix / _COMPLETE).exists()


def install(environment: FleetEnvironment, prefix: Path, say: Callable[[str], None]) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    waiting = f"Waiting for another build to install {environment.name}, for at most {_SECONDS} s."
    with best_effort_lock(prefix.with_suffix(".lock"), wait=_SECONDS, on_wait=lambda: say(waiting)) as in_time:
        if not in_time:
            raise BuildError(f"Another build is still installing into {prefix}. Try again when it has ended.")
        if is_installed(prefix):
            return
        say(f"Installing {' and '.join(environment.requirements[:2])} into {prefix}, once.")
        shutil.rmtree(prefix, ignore_errors=True)
        # With DS_BUILD_* set, DeepSpeed's own installer would compile ops.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("DS_BUILD_")}
        if environment.index_url:  # by variable, since it may hold a password
            others = variables.get("PIP_EXTRA_INDEX_URL", "")
            variables["PIP_EXTRA_INDEX_URL"] = f"{environment.index_url} {others}".strip()
        _run([environment.python or sys.executable, "-m", "venv", str(prefix)], variables, "Check 'python'.")
        pip = [str(prefix / "bin/python"), "-m", "pip", "install", "--no-input", "--disable-pip-version-check"]
        _run([*pip, *environment.requirements], variables, "Check the versions; a torch +cuXXX needs 'index_url'.")
        (prefix / _COMPLETE).touch()


def _run(command: list[str], variables: Mapping[str, str], hint: str) -> None:
    try:
        process = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise BuildError(f"{command[2]} took over {_SECONDS} s. Check the network, then try again.") from None
    except OSError as error:
        raise BuildError(f"Cannot run {command[0]}: {error.strerror}. {hint}") from None
    if process.returncode:
        last = " ".join((process.stderr.strip() or process.stdout.strip()).splitlines()[-2:])
        raise BuildError(f"{command[2]} failed: {re.sub(r'://[^ /]*@', '://', last)[-600:]}\n{hint}")
