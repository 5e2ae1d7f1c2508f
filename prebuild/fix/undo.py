"""Taking all that `fix` added out of an environment, over however many runs, and whether or not they ended."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ..hook import is_whole
from ..installer.packages import packages_in, with_requirements
from ..installer.programs import find_installer
from ..load.store import store_candidates
from ..model import HOOK_PROJECT
from ..node.compiler import compiler_in, compilers_folder
from ..node.environment import Environment
from ..settings import Settings, builder_file, default_cache, fix_file
from . import project
from .caches import cache_inside
from .keys import keys_file
from .receipt import Receipt, lock_file, receipt_file
from .room import has_half_hook

_COMPILER = re.compile(r"cp3\d+[dt]*|draft-\w{8}")  # An admin may keep other files beside these.
_HOOK_FILES = (f"{HOOK_PROJECT}_hook.*", HOOK_PROJECT, f"{HOOK_PROJECT}_server", f"{HOOK_PROJECT}-*.dist-info")


class UndoPlan(NamedTuple):
    environment: Environment
    packages: list[str]
    files: list[Path]  # and folders, in the order in which they go
    project: Path | None  # the uv project that has our line

    @property
    def is_empty(self) -> bool:
        return not (self.packages or self.files or self.project)


def plan_undo(environment: Environment) -> UndoPlan:
    """List what has to go. A package stays if the user has replaced it, or if another has come to require it."""
    installed, receipt, prefix = packages_in(environment), Receipt.read(environment), environment.prefix
    had, ours, hook = receipt.had, receipt.still_added(installed), installed.get(HOOK_PROJECT)
    # The program goes before its folder, so that no job finds half a compiler.
    files = [fix_file(prefix), keys_file(prefix), builder_file(prefix), compiler_in(prefix, environment.abi)]
    files += [each for each in sorted(compilers_folder(prefix).glob("*")) if _COMPILER.fullmatch(each.name)]
    if had is not None and has_half_hook(environment):  # No installer can remove that.
        files[:0] = [each for each in environment.package_folders(*_HOOK_FILES) if not is_whole(str(each.parent))]
    elif had is not None and hook and hook.is_from_a_cache:
        ours |= {HOOK_PROJECT, *with_requirements(environment, [HOOK_PROJECT]) - had}
    ours -= with_requirements(environment, installed.keys() - ours)
    folder = project.project_of(environment)
    return UndoPlan(
        environment,
        sorted(ours),
        [file for file in (*files, lock_file(environment), receipt_file(environment)) if file.exists()],
        folder if folder and project.has_our_wheel(folder) else None,
    )


def describe_undo(plan: UndoPlan) -> Iterator[tuple[str, str]]:
    yield "Environment", plan.environment.python
    if plan.packages:
        yield "Uninstall", ", ".join(plan.packages)
    if plan.project:
        yield "Project", f"take dsprebuild out of {plan.project}/pyproject.toml and uv.lock, and delete its wheel"
    for file in plan.files:
        yield "Delete", str(file)


def undo(plan: UndoPlan) -> None:
    """Carry out the plan. The receipt goes last, so that an interrupted undo can be repeated."""
    environment = plan.environment
    if plan.project:
        project.remove_hook(plan.project, environment.python)
    if plan.packages:
        find_installer(environment).remove(plan.packages)
    for file in plan.files:
        if file.is_dir() and not file.is_symlink():
            shutil.rmtree(file)
        else:
            file.unlink()
    for file in (compiler_in(environment.prefix, environment.abi).parent, receipt_file(environment)):
        with suppress(OSError):  # The folders between it and the environment's go too, if they are empty now.
            for folder in takewhile(environment.prefix.__ne__, file.parents):
                folder.rmdir()


def what_stays(environment: Environment, settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield the folders that other builds may have filled too, each with the command that empties it."""
    if settings.build_dir.is_dir():
        yield str(settings.build_dir), "dsprebuild gc --build-dir --older-than 0s --delete"
    for flag, folder in [
        ("--cache", default_cache()),
        ("--cache", str(cache_inside(environment))),
        *(("--store", str(each)) for each in store_candidates(settings)),
    ]:
        if os.path.isdir(folder):
            yield folder, shlex.join(["dsprebuild", "gc", flag, folder, "--older-than", "0s", "--delete"])
