"""Keeping the hook in a uv project, where `uv sync` removes whatever the lock file lacks.

The hook's wheel goes into the project's folder, so that the line which names it holds on every machine.
"""

from __future__ import annotations

import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

import tomlkit

from ..builder.packing import pack_own_wheel
from ..cache.own_wheel import own_wheel
from ..errors import DsprebuildError, needing_extra
from ..installer.programs import RUN_AGAIN, run_program, users_uv
from ..model import HOOK_PROJECT
from ..node.environment import Environment

FOLDER = ".dsprebuild"
_WHEELS = f"{FOLDER}/{HOOK_PROJECT}-*.whl"
_IN_DEV = ("--dev", "--frozen")
_INDEX_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX")  # `uv add` would write these, a token in their path included.


def project_of(environment: Environment) -> Path | None:
    """Return the folder of the uv project whose environment this is."""
    folder = environment.prefix.parent
    return folder if environment.prefix.name == ".venv" and (folder / "uv.lock").is_file() else None


def locks_hook(project: Path) -> bool:
    return any(name == HOOK_PROJECT for name, _ in _locked(project))


def has_our_wheel(project: Path) -> bool:
    return any(project.glob(_WHEELS))


def add_hook(project: Path, python: str) -> Path:
    """Put the hook into the group `dev`, which no package that is built from the project requires. Return its wheel."""
    before = _locked(project)
    (project / FOLDER).mkdir(exist_ok=True)
    earlier, wheel = set(project.glob(_WHEELS)), pack_own_wheel(project / FOLDER)
    with ExitStack() as undo:
        undo.callback(_delete, project, {wheel} - earlier)
        for file in (project / "pyproject.toml", project / "uv.lock"):
            undo.callback(file.write_bytes, file.read_bytes())
        # The pin is for tools that ignore uv's sources. They would take any package of that name.
        for requirement in (f"./{FOLDER}/{wheel.name}", f"{HOOK_PROJECT}=={own_wheel().version}"):
            _uv(project, python, "add", *_IN_DEV, "--marker", "sys_platform == 'linux'", requirement)
        _uv(project, python, "lock")
        if changed := sorted({name for name, _ in before - _locked(project)} - {HOOK_PROJECT}):
            raise DsprebuildError(
                f"uv would change {', '.join(changed)} in {project}/uv.lock, so the project was left as it was.",
                fix="Run `uv lock`, with --upgrade-package for each of those, and then this command again.",
            )
        undo.pop_all()
    _delete(project, earlier - {wheel})
    return wheel


def remove_hook(project: Path, python: str) -> None:
    """Take our wheel out of the project. Another dsprebuild that the user has added, such as a site's, stays."""
    file = project / "pyproject.toml"
    if f"{FOLDER}/{HOOK_PROJECT}-" in file.read_text("utf-8"):
        _uv(project, python, "remove", *_IN_DEV, HOOK_PROJECT)
        _drop_empty_group(file)
    _uv(project, python, "lock")
    _delete(project, set(project.glob(_WHEELS)))


def _drop_empty_group(file: Path) -> None:
    document = tomlkit.parse(file.read_bytes())
    if document.get("dependency-groups") == {"dev": []}:
        del document["dependency-groups"]
        file.write_bytes(re.sub(r"(\r?\n)\s*\Z", r"\1", document.as_string()).encode())


def _delete(project: Path, wheels: set[Path]) -> None:
    for wheel in wheels:
        wheel.unlink()
    with suppress(OSError):
        (project / FOLDER).rmdir()


def _locked(project: Path) -> set[tuple[str, str]]:
    text = (project / "uv.lock").read_text("utf-8", errors="replace")
    return set(re.findall(r'(?m)^name = "(.+)"\nversion = "(.+)"$', text))


def _uv(project: Path, python: str, verb: str, *arguments: str) -> None:
    """Run the user's own uv if there is one, since another release may rewrite the whole lock file."""
    if not (uv := users_uv()):
        with needing_extra("build", "Changing a uv project without uv on the PATH"):
            from uv import find_uv_bin

        uv = find_uv_bin()
    command = [uv, verb, "--python", python, *arguments]
    variables = {name: value for name, value in os.environ.items() if verb != "add" or name not in _INDEX_VARIABLES}
    run_program("uv", command, RUN_AGAIN, variables, cwd=str(project))
