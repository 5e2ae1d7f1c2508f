"""Installing into and removing from another environment, with pip or uv."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ..errors import DsprebuildError
from ..node.environment import Environment

INSTALL_SECONDS = 3600
_QUIET_PIP = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
_RUN_AGAIN = "Correct that, then run this command again."


class Installer(NamedTuple):
    program: tuple[str, ...]
    target: tuple[str, ...] = ()  # the options that point it at the environment
    no_questions: tuple[str, ...] = ("--yes",)
    variables: Mapping[str, str] = {}  # These are added to our own.

    def install(self, requirements: Sequence[str | Path]) -> None:
        """Our wheels require neither torch nor a provider's package, so no installer has a reason to change those."""
        with _readable_by_all() as is_unusual:
            # uv links to the files in its cache, which have the umask of their first install.
            variables = {**self.variables, "UV_NO_CACHE": "1"} if is_unusual else self.variables
            self._replace(variables=variables)._run([*self.program, "install", *self.target, *requirements])

    def removal(self, projects: Sequence[str]) -> list[str]:
        """Return the command that removes these packages."""
        return [*self.program, "uninstall", *self.target, *self.no_questions, *projects]

    def remove(self, projects: Sequence[str]) -> None:
        self._run(self.removal(projects))

    def _run(self, command: Sequence[object]) -> None:
        run_program("The installer", command, _RUN_AGAIN, {**os.environ, **self.variables})


@contextmanager
def _readable_by_all() -> Iterator[bool]:
    """Let the environment's folder alone decide who may read what is installed. Yield whether the umask would not."""
    os.umask((mask := os.umask(0o022)) & ~0o055)
    try:
        yield bool(mask & 0o055)
    finally:
        os.umask(mask)


def find_installer(environment: Environment) -> Installer:
    """The environment's own pip comes first, since it knows the site's mirror. uv's environments have none."""
    python = environment.python
    if environment.package_folders("pip"):
        return Installer((python, "-m", "pip"))
    if uv := os.environ.get("UV") or shutil.which("uv"):  # uvx sets the variable.
        return Installer((uv, "pip"), ("--python", python), no_questions=())
    if find_spec("pip"):
        return Installer((sys.executable, "-m", "pip", "--python", python))
    raise DsprebuildError(f"{python} has no pip, and there is no uv.", fix=f"Run `{python} -m ensurepip`.")


def run_program(
    name: str, command: Sequence[object], fix: str, variables: Mapping[str, str] = os.environ, *, cwd: str = "/"
) -> str:
    """Return what the program prints. If it fails, raise an error with its last lines, less any password, and `fix`.

    By default it runs outside the current folder, from which Python would import, and where uv would read a project.
    """
    try:
        process = subprocess.run(
            list(map(str, command)),
            cwd=cwd,
            env={**variables, **_QUIET_PIP},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=INSTALL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DsprebuildError(
            f"{name} took over {INSTALL_SECONDS} s.", fix="Check the network, then try again."
        ) from None
    except OSError as error:
        raise DsprebuildError(f"Cannot run {command[0]}: {error.strerror}.", fix=fix) from None
    if process.returncode:
        lines = (process.stderr.strip() or process.stdout.strip()).splitlines()[-6:]
        last = "".join(f"\n  {re.sub(r'://[^ /]*@', '://', line)[-600:]}" for line in lines)
        raise DsprebuildError(f"{name} failed:{last}\n", fix=fix)
    return process.stdout
