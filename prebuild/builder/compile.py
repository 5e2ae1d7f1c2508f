"""Running ninja, and finding the line that matters when a compiler fails."""

import ctypes
import os
import re
import signal
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import ninja

from ..errors import BuildError
from .graph import NINJA_FILE, SECOND_TRY, Graph
from .progress import Progress
from .workshop import Workshop

_STATUS = re.compile(r"\[(\d+)/(\d+)\] ((?:objects|scratch)/\S+)")
_ERROR = re.compile(r"\berror\b ?(#\d+(-D)?)?:|\bfatal\b|undefined reference|cannot find|Killed|No space", re.I)
# The managed compiler must not see the host's headers and libraries.
_HOST_VARIABLES = re.compile(r"CPATH|C(PLUS)?_INCLUDE_PATH|(LD_)?LIBRARY_PATH|GCC_EXEC_PREFIX|COMPILER_PATH")
# These would change a binary behind its recipe's back.
_HIDDEN_FLAGS = re.compile(r"NVCC_\w+|LD_RUN_PATH|MAKEFLAGS")
_PR_SET_PDEATHSIG = 1


def compile_all(graph: Graph, workshop: Workshop, jobs: int, is_managed: bool, progress: Progress) -> dict[str, str]:
    """Build all that can be built. Returns the first error of each output that failed."""
    graph.write()
    variables = {
        name: value
        for name, value in os.environ.items()
        if not _HIDDEN_FLAGS.fullmatch(name) and not (is_managed and _HOST_VARIABLES.fullmatch(name))
    }
    variables |= {"NINJA_STATUS": "[%f/%t] ", "LC_ALL": "C", "TMPDIR": "scratch", "SOURCE_DATE_EPOCH": "0"}
    command = [str(Path(ninja.BIN_DIR, "ninja")), "-f", NINJA_FILE, f"-j{jobs}", "-k0"]
    printed: dict[str, list[str]] = defaultdict(list)
    with (
        workshop.log.open("a", buffering=1, errors="replace") as log,
        subprocess.Popen(
            command,
            cwd=workshop.root,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            preexec_fn=_end_with_parent,
        ) as process,
    ):
        output = ""
        try:
            for line in process.stdout or ():
                log.write(line)
                if status := _STATUS.fullmatch(line.rstrip()):
                    output = status[3]
                    log.write(graph.command(output) + "\n")
                    progress.step(int(status[1]), int(status[2]), graph.label(output))
                else:
                    printed[output].append(line.rstrip())
        except BaseException:
            process.terminate()
            raise
    failed = {name: lines[2:] for name, lines in printed.items() if lines[0].startswith("FAILED:")}
    if process.returncode and not failed:
        raise BuildError(f"ninja stopped with status {process.returncode}. Its output is in {workshop.log}.")
    return {output: first_error(lines) for output, lines in failed.items()}


def first_error(lines: Sequence[str]) -> str:
    """From a compiler's output, without the command that ninja prints before it."""
    lines = lines[lines.index(SECOND_TRY) + 1 :] if SECOND_TRY in lines else lines
    line = next(filter(_ERROR.search, lines), None) or next(filter(None, lines), "the compiler printed nothing")
    hint = " (out of memory? Try a lower -j)" if "Killed" in line else ""
    return line.strip()[:500] + hint


def _end_with_parent() -> None:
    """So that a killed build leaves no compilers running in its workshop."""
    ctypes.pythonapi.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
