"""Whether `fix` can install into an environment, and what an interrupted install has left there."""

from __future__ import annotations

import os
import shlex
import shutil
from importlib import metadata

from packaging.utils import canonicalize_name

from ..errors import DsprebuildError, ForbiddenError
from ..hook import is_whole
from ..installer.packages import packages_in, requirements_in
from ..installer.programs import find_installer, pip_settings
from ..model import HOOK_PROJECT
from ..node.environment import Environment
from ..settings.values import YES


def require_room(environment: Environment) -> None:
    """Raise if the installer would refuse, so that nothing is compiled in vain."""
    prefix = environment.prefix
    # Where the prefix is the system's, the user's own packages are in a folder of theirs, which pip also picks.
    if not any(os.access(place, os.W_OK) for place in (prefix, environment.torch.parent)):
        raise ForbiddenError(
            f"You may not install into {prefix}.", fix=f"Ask its owner to run this command. {_layering(environment)}"
        )
    if any(prefix.glob(f"lib*/{_python_folder(environment)}/EXTERNALLY-MANAGED")):
        is_pip = "-m" in find_installer(environment).program
        variable = "PIP_BREAK_SYSTEM_PACKAGES" if is_pip else "UV_BREAK_SYSTEM_PACKAGES"
        allowed = pip_settings().get("break-system-packages", "") if is_pip else os.environ.get(variable, "")
        if allowed.lower() not in YES:
            raise ForbiddenError(
                f"{environment.python} belongs to the system, which tells installers to leave it alone.",
                fix=f"To install all the same, set {variable}=1. {_layering(environment)}",
            )


def require_room_for_hook(environment: Environment) -> None:
    """Raise if the hook needs a later release of a package than the environment has."""
    packages = packages_in(environment)
    for needed in requirements_in(metadata.requires(HOOK_PROJECT) or (), environment.python_version):
        found = packages.get(canonicalize_name(needed.name))
        if found and not needed.specifier.contains(found.version, prereleases=True):
            raise DsprebuildError(
                f"dsprebuild needs {needed.name}{needed.specifier}, and {environment.prefix} has {found.version}. "
                "Nothing was changed.",
                fix=f"Upgrade {needed.name} there, if its other packages allow that, and run this command again.",
            )


def _python_folder(environment: Environment) -> str:
    return "python3." + environment.abi[len("cp3") :].replace("d", "")


def _layering(environment: Environment) -> str:
    """Say how to make an environment on top of this one. A venv does not see a venv's packages unless it is told."""
    command = f"{shlex.quote(environment.python)} -m venv --without-pip"
    if environment.prefix == environment.base_prefix:
        command += " --system-site-packages DIR"
    else:
        sites = [str(site) for site in environment.path if site.name.endswith("-packages")]
        line = "; ".join(["import site", *(f"site.addsitedir({site!a})" for site in sites)])
        file = f"DIR/lib/{_python_folder(environment)}/site-packages/base.pth"
        command += f" DIR && printf '%s\\n' {shlex.quote(line)} > {file}"
    return f"Or make an environment on top of it, then fix that and start jobs with DIR/bin/python:\n  {command}"


def has_half_hook(environment: Environment) -> bool:
    return not all(is_whole(str(site)) for site in environment.path)


def forget_unfinished_hook(environment: Environment) -> None:
    """Delete half a record of the hook, for which an installer would skip the wheel or fail to replace it."""
    for record in () if environment.has_hook else environment.package_folders(f"{HOOK_PROJECT}-*.dist-info"):
        if not (record / "INSTALLER").exists():  # pip and uv write this file after all those of the wheel.
            shutil.rmtree(record, ignore_errors=True)
