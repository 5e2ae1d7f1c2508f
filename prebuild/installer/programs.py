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

from ..errors import DsprebuildError, needing_extra
from ..messages import say
from ..node.environment import Environment
from ..settings.values import YES

INSTALL_SECONDS = 3600
_QUIET_PIP = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
# uv does not read pip's configuration, which is where a site names its mirror.
_UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}
_LIKE_PIP = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_SYSTEM_CERTS": "1"}
RUN_AGAIN = "Correct that, then run this command again."


class Installer(NamedTuple):
    program: tuple[str, ...]
    target: tuple[str, ...] = ()  # the options that point it at the environment
    no_questions: tuple[str, ...] = ("--yes",)
    variables: Mapping[str, str] = {}  # These are added to our own.
    sources: tuple[str, ...] = ()  # the options that say where packages come from

    def install(self, requirements: Sequence[str | Path]) -> None:
        """Install these so that all who may read the environment can read them."""
        with _readable_by_all() as is_unusual:
            # uv links to the files in its cache, which have the umask of their first install.
            variables = {**self.variables, "UV_NO_CACHE": "1"} if is_unusual else self.variables
            if "--target" in requirements:  # pip refuses that where its settings ask for `--user`.
                variables = {**variables, "PIP_USER": "0"}
            self._replace(variables=variables)._run(self.installation(requirements))

    def installation(self, arguments: Sequence[object]) -> list[object]:
        return [*self.program, "install", *self.target, *self.sources, *arguments]

    def removal(self, projects: Sequence[str]) -> list[str]:
        """Return the command that removes these packages."""
        return [*self.program, "uninstall", *self.target, *self.no_questions, *projects]

    def remove(self, projects: Sequence[str]) -> None:
        self._run(self.removal(projects))

    def _run(self, command: Sequence[object]) -> None:
        run_program("The installer", command, RUN_AGAIN, {**os.environ, **self.variables}, may_be_cut=False)


@contextmanager
def _readable_by_all() -> Iterator[bool]:
    """Let the environment's folder alone decide who may read what is installed. Yield whether the umask would not."""
    os.umask((mask := os.umask(0o022)) & ~0o055)
    try:
        yield bool(mask & 0o055)
    finally:
        os.umask(mask)


def find_installer(environment: Environment) -> Installer:
    """Return the environment's own pip or, if it has none, a uv.

    uv would not do for all. It sees neither a user's own packages nor those that a venv inherits, and would hide them.
    """
    if environment.package_folders("pip"):
        return Installer((environment.python, "-m", "pip"))
    # A base install has no uv of its own, but whoever made an environment without pip has one.
    if (uv := users_uv()) and not find_spec("uv"):
        return Installer((uv, "pip"), ("--python", environment.python), ())
    return uv_for(environment.python)


def users_uv() -> str | None:
    return os.environ.get("UV") or shutil.which("uv")  # uvx sets the variable.


def uv_for(python: str) -> Installer:
    """Return the uv of the `build` extra, set to behave as pip does. The user's own variables for uv win."""
    with needing_extra("build", "Installing with uv"):
        from uv import find_uv_bin

    settings = pip_settings()
    variables = {_UV_VARIABLES[name]: value for name, value in settings.items() if name in _UV_VARIABLES}
    if links := settings.get("find-links", "").split():
        variables["UV_FIND_LINKS"] = ",".join(each if "://" in each else os.path.abspath(each) for each in links)
    if "UV_INDEX_URL" in os.environ:  # This is the older name of UV_DEFAULT_INDEX, which would outrank it.
        variables.pop("UV_DEFAULT_INDEX", None)
    variables = {name: value for name, value in {**_LIKE_PIP, **variables}.items() if name not in os.environ}
    no_index = ("--no-index",) if settings.get("no-index", "").lower() in YES else ()
    return Installer((find_uv_bin(), "pip"), ("--python", python), (), variables, no_index)


def pip_settings() -> dict[str, str]:
    """Return what pip's files and variables set for `pip install`."""
    listing = run_program("pip", [sys.executable, "-m", "pip", "config", "list"], "Check pip's configuration.")
    found = re.findall(r"(?m)^(global|install|:env:)\.([\w-]+)='(.*)'$", listing)
    return {
        name: value.replace("\\n", " ").strip() for _, name, value in sorted(found, key=lambda each: each[0] == ":env:")
    }


def run_program(
    name: str,
    command: Sequence[object],
    fix: str,
    variables: Mapping[str, str] = os.environ,
    *,
    cwd: str = "/",
    may_be_cut: bool = True,
) -> str:
    """Return what the program prints. If it fails, raise an error with its last lines, less any password, and `fix`.

    By default it runs outside the current folder, from which Python would import, and where uv would read a project.
    An installer may not be cut off, since no tool can remove half a package. So our signals don't reach it.
    """
    try:
        with subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env={**variables, **_QUIET_PIP},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=not may_be_cut,
        ) as process:
            try:
                output, errors = process.communicate(timeout=INSTALL_SECONDS)
            except KeyboardInterrupt:
                if not may_be_cut:
                    say(f"{name} finishes first, so that no package is left in half. Ctrl-C again stops it.")
                    process.communicate(timeout=INSTALL_SECONDS)
                raise
            finally:
                process.kill()
    except subprocess.TimeoutExpired:
        raise DsprebuildError(
            f"{name} took over {INSTALL_SECONDS} s.", fix="Check the network, then try again."
        ) from None
    except OSError as error:
        raise DsprebuildError(f"Cannot run {command[0]}: {error.strerror}.", fix=fix) from None
    if process.returncode:
        lines = (errors.strip() or output.strip()).splitlines()[-6:]
        last = "".join(f"\n  {re.sub(r'://[^ /]*@', '://', line)[-600:]}" for line in lines)
        raise DsprebuildError(f"{name} failed:{last}\n", fix=fix)
    return str(output)
