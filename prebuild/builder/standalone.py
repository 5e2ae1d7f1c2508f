"""Copies the managed compiler into a folder where it works alone: on any node, and with no build folder."""

from __future__ import annotations

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from ..errors import BuildError
from ..machines import HOST, MACHINES
from ..node.environment import Environment
from ..providers.sources import python_headers
from .dependencies import DependencyFinder
from .toolchain import Toolchain
from .toolchain.conda import Conda
from .toolchain.runtime import ARCHIVE
from .toolchain.tools import HOST_VARIABLES, Compiler
from .tree import CRYPT_HEADER

# Its own headers and libraries come first, since torch names the host's, which don't suit this compiler.
_PROGRAM = """\
#!/bin/sh
here=${{0%/*}}
unset {host_variables}
export LD_RUN_PATH="$here/toolchain/lib"
exec "$here/toolchain/{compiler}" -specs="$here/specs" -I"$here/python" \\
    -L"$here/toolchain/runtime" -L"$here/toolchain/lib" -L"$here/toolchain/{libc}" "$@"
"""
# Each binary keeps the newer parts of libstdc++ to itself. An option would make even `g++ -v` try to link.
_MORE_SPECS = f"*link:\n+ --exclude-libs {ARCHIVE} --enable-new-dtags\n\n"
_TRIAL = """\
#include <Python.h>
#include <omp.h>
#include <string>
std::string threads() { return std::to_string(omp_get_max_threads()); }
"""


def copy_compiler(compiler: Compiler, environment: Environment, conda: Conda, program: Path) -> None:
    """Make `program`, in a new folder that every user can read, and prove that it compiles for this Python."""
    assert compiler.runtime
    source, folder, libc = compiler.runtime.parent, program.parent, compiler.library("libc.so")
    assert libc
    shutil.copytree(source, folder / "toolchain", symlinks=True, copy_function=_link_or_copy)
    _copy_python_headers(compiler, environment, conda, folder / "python")
    (folder / "specs").write_text(compiler.ask("-dumpspecs") + _MORE_SPECS)
    program.write_text(
        _PROGRAM.format(
            host_variables=" ".join(HOST_VARIABLES),
            compiler=compiler.path.relative_to(source),
            libc=libc.parent.resolve().relative_to(source.resolve()),
        )
    )
    program.chmod(0o755)
    _make_public(folder)
    _try(program)


def _link_or_copy(source: str, target: str) -> None:
    """A hard link takes no room, and outlasts the removal of the build folder."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _copy_python_headers(compiler: Compiler, environment: Environment, conda: Conda, folder: Path) -> None:
    """A node may lack them. Debian's pyconfig.h only leads to the real one, which lies among the system's headers."""
    headers = DependencyFinder(
        environment, Toolchain(compiler, None), python_headers(environment), conda
    ).python_headers
    shutil.copytree(headers, folder, copy_function=shutil.copyfile, ignore_dangling_symlinks=True)
    folder.chmod(0o755)
    with suppress(FileNotFoundError):
        shutil.copyfile(headers.parent / MACHINES[HOST].triplet / headers.name / "pyconfig.h", folder / "pyconfig.h")
    (folder / "crypt.h").write_bytes(CRYPT_HEADER)


def _make_public(folder: Path) -> None:
    for path in (folder, *folder.rglob("*")):
        mode = path.lstat().st_mode
        wanted = mode | (0o755 if path.is_dir() else 0o555 if mode & 0o100 else 0o444)
        if wanted != mode and not path.is_symlink():
            path.chmod(wanted)


def _try(program: Path) -> None:
    binary = program.with_name("trial.so")
    command = [str(program), "-xc++", "-", "-shared", "-fPIC", "-fopenmp", "-o", str(binary)]
    try:
        subprocess.run(command, input=_TRIAL, env={"PATH": ""}, capture_output=True, text=True, check=True, timeout=600)
    except (OSError, subprocess.SubprocessError) as error:
        raise BuildError(
            f"The compiler does not work in {program.parents[1]}: {getattr(error, 'stderr', None) or error}",
            fix="Install g++ on the nodes instead.",
        ) from None
    binary.unlink()
