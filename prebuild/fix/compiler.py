"""Giving torch.compile a C++ compiler.

It lies inside the environment, so it is wherever the environment's jobs are, and `gc` never takes it away.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from ..builder.build_folder import remove_older
from ..errors import DiskError, UsageError
from ..files import make_public_folder
from ..messages import say
from ..model.request import BuildRequest
from ..node.compiler import compiler_in, compilers_folder
from ..node.environment import Environment
from ..settings import Settings
from .tools import fetch_tools, has_tools

_DRAFT_SECONDS = 3600  # An older draft was left by a run that was killed.


def lacks_compiler(environment: Environment, toolchain: str) -> bool:
    """Tell whether the environment has to get one. Raise if it has to, and can't."""
    if compiler_in(environment.prefix, environment.abi).exists():
        return False
    if toolchain == "system":
        raise UsageError(
            "torch.compile needs a compiler on the job's nodes, and --toolchain system rules out the managed one.",
            fix="Leave out that flag, or install g++ on the nodes.",
        )
    if not os.access(environment.prefix, os.W_OK):
        raise UsageError(
            f"torch.compile needs a compiler, and you may not write to {environment.prefix}.",
            fix="Have its owner run this command, or install g++ on the nodes.",
        )
    return True


def install_compiler(environment: Environment, settings: Settings) -> None:
    """Copy the managed compiler into the environment. It appears by rename, so a job sees all of it or nothing."""
    if not has_tools(settings):
        fetch_tools(settings)
    from ..builder.standalone import copy_compiler
    from ..builder.toolchain import ToolchainChooser
    from ..builder.toolchain.conda import Conda

    conda, program = Conda(settings), compiler_in(environment.prefix, environment.abi)
    compiler = ToolchainChooser(environment, BuildRequest(toolchain="managed"), conda).compiler(None)
    say(f"Putting {compiler} into {program.parent}.")
    try:
        make_public_folder(folder := compilers_folder(environment.prefix))
        remove_older(folder, r"draft-\w{8}", _DRAFT_SECONDS)
        with TemporaryDirectory(dir=folder, prefix="draft-") as scratch:
            copy_compiler(compiler, environment, conda, draft := Path(scratch, "new", program.name))
            if not program.exists():  # Otherwise another run came first.
                shutil.rmtree(program.parent, ignore_errors=True)
                draft.parent.rename(program.parent)
    except OSError as error:
        raise DiskError(
            f"Cannot put the compiler into {program.parent}: {str(error)[:300]}.", fix="It needs up to 700 MB there."
        ) from None
