"""Runs compilers, through ninja or file by file, shows their progress, and finds the line that matters in a failure."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ninja

from ..errors import BuildError
from ..messages import say
from ..misses.claims import repeating
from ..node.environment import Environment
from .dependencies import CudaHeaders
from .graph import SECOND_TRY, Graph
from .toolchain.tools import Compiler

_STATUS = re.compile(r"\[(\d+)/(\d+)\] (\.\./\S+)")
_ERROR = re.compile(r"\berror\b ?(#\d+(-D)?)?:|\bfatal\b|undefined reference|cannot find|Killed|No space", re.I)
# These variables would change a binary in a way that its recipe does not record.
_HIDDEN_FLAGS = re.compile(r"NVCC_\w+|LD_RUN_PATH|MAKEFLAGS")
_FIXED_VARIABLES = {"NINJA_STATUS": "[%f/%t] ", "LC_ALL": "C", "SOURCE_DATE_EPOCH": "0"}
# Four hours are far more than any one file takes, even under emulation.
_LOOK_SECONDS, _SILENT_LOOKS = 60.0, 240
KILLED = "Killed"  # what gcc says of a program that the kernel has ended, mostly for want of memory
_KILLED_UNDER_NVCC = "died due to signal 9"  # nvcc says this where /bin/sh is bash.
_groups: set[int] = set()  # the process groups of the programs that are running


def variables_for(compiler: Compiler, environment: Environment) -> dict[str, str]:
    variables = {name: value for name, value in compiler.variables.items() if not _HIDDEN_FLAGS.fullmatch(name)}
    if "CPATH" in variables:  # It outranks the toolkit's own headers, and a loaded module may name another CUDA's.
        folders, cuda_headers = variables["CPATH"].split(":"), CudaHeaders(environment)
        variables["CPATH"] = ":".join(folder for folder in folders if not cuda_headers.are_foreign(Path(folder)))
    return variables


def compile_all(graph: Graph, log_file: Path, jobs: int, variables: dict[str, str]) -> dict[str, str]:
    """Build all that can be built, and return the first error of each output that failed."""
    ninja_file = graph.write(jobs)
    variables = {**variables, **_FIXED_VARIABLES, "TMPDIR": graph.scratch}
    command = [str(Path(ninja.BIN_DIR, "ninja")), "-f", ninja_file, f"-j{jobs}", "-k0"]
    printed: dict[str, list[str]] = defaultdict(list)
    with log_file.open("a", buffering=1, errors="replace") as log, _process_group() as options, subprocess.Popen(
        command, cwd=graph.folder, env=variables, **options
    ) as process, repeating((watchdog := _Watchdog(process)).look, _LOOK_SECONDS), _showing_progress() as step:
        output = ""
        try:
            for line in process.stdout or ():
                watchdog.reset()
                log.write(line)
                if status := _STATUS.fullmatch(line.rstrip()):
                    output = status[3]
                    log.write(graph.edges[output].script + "\n")
                    step(int(status[1]), int(status[2]), graph.edges[output].label)
                else:
                    printed[output].append(line.rstrip())
        except BaseException:
            process.terminate()
            raise
    if watchdog.has_fired:
        raise BuildError(
            f"The build was stopped: no compiler had finished for {_SILENT_LOOKS * _LOOK_SECONDS / 3600:g} hours.",
            fix=f"Check the compiler and the build folder's filesystem. The log is {log_file}.",
        )
    failed = {name: lines[2:] for name, lines in printed.items() if lines[0].startswith("FAILED:")}
    if process.returncode and not failed:
        raise BuildError(f"ninja stopped with status {process.returncode}.", fix=f"Its output is in {log_file}.")
    return {output: first_error(lines) for output, lines in failed.items()}


class _Watchdog:
    """It stops a ninja that stays silent, since a hung compiler would hold up a worker for good.

    It counts its looks and reads no clock, so a suspended build does not wake up to an error.
    """

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self._looks = 0
        self.has_fired = False

    def reset(self) -> None:
        self._looks = 0

    def look(self) -> None:
        self._looks += 1
        if self.has_fired:  # ninja waits for a compiler that ignores its signal.
            self._process.kill()
        elif self._looks > _SILENT_LOOKS:
            self.has_fired = True
            self._process.terminate()


def compile_each(files: Sequence[tuple[str, Callable[[], None]]], jobs: int) -> None:
    """Call the function that compiles each file. A failure lets the running ones finish, and an interrupt does not."""
    started = time.monotonic()
    with ThreadPoolExecutor(jobs) as pool, _showing_progress() as show:
        running = {pool.submit(compile_file): os.path.basename(path) for path, compile_file in files}
        try:
            for done, finished in enumerate(as_completed(running), 1):
                if finished.exception():
                    wait([each for each in running if not each.cancel()])
                finished.result()
                left = time_left(time.monotonic() - started, done, len(files), jobs)
                show(done, len(files), f"compile {running[finished]}{left}")
        finally:
            while busy := [each for each in running if not (each.cancel() or each.done())]:
                _stop_programs()  # One file may take longer than a scheduler waits after its SIGTERM.
                wait(busy, timeout=0.1)


def run_compiler(
    command: Sequence[str], folder: str, variables: Mapping[str, str], log: Path, descriptors: Sequence[int] = ()
) -> list[str]:
    """Return the lines that the command prints. If it fails, raise a BuildError with its first error."""
    variables = {**variables, "LC_ALL": "C"}
    status, printed = run_logged(command, folder, variables, log, _LOOK_SECONDS * _SILENT_LOOKS, descriptors)
    was_killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL) or _KILLED_UNDER_NVCC in "".join(printed)
    if status:
        raise BuildError(first_error([KILLED] if was_killed else printed))
    return printed


def run_logged(
    command: Sequence[str],
    folder: Path | str,
    variables: Mapping[str, str],
    log: Path,
    seconds: float,
    descriptors: Sequence[int] = (),
) -> tuple[int, list[str]]:
    """Run a program that ends when we do. Return its exit status and the lines that it printed."""
    try:
        with _process_group() as options:
            process = subprocess.run(
                command, cwd=folder, env=variables, pass_fds=descriptors, timeout=seconds, **options
            )
    except subprocess.TimeoutExpired:
        raise BuildError(f"{command[0]} had not finished after {seconds / 60:g} minutes.") from None
    with log.open("a", errors="replace") as stream:
        stream.write(f"{shlex.join(command)}\n{process.stdout}")
    return process.returncode, process.stdout.splitlines()


def first_error(lines: Sequence[str]) -> str:
    """Return the line of a compiler's output that best explains why it failed."""
    lines = lines[lines.index(SECOND_TRY) + 1 :] if SECOND_TRY in lines else lines
    line = next(filter(_ERROR.search, lines), None) or next(filter(None, lines), "the compiler printed nothing")
    fix = " (out of memory? Try a lower -j)" if KILLED in line else ""
    return line.strip()[:500] + fix


def reported_by_compiler(rule: Path) -> list[str]:
    """Return the files in the rule for make that `-MD` has written."""
    text = os.fsdecode(rule.read_bytes()).replace("\\\n", " ").partition(": ")[2]
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in re.findall(r"(?:\\ |\S)+", text)]


@contextmanager
def _process_group() -> Iterator[dict[str, Any]]:
    """Yield the options that start a child in a new group, with one pipe for all that it prints.

    All in the group end with the block, or when we are killed. A compiler's own children would outlive it. So a shell
    leads the group, and stops it once our pipe is closed.
    """
    leader = ["/bin/sh", "-c", "read line; kill 0"]
    with subprocess.Popen(leader, stdin=subprocess.PIPE, preexec_fn=os.setpgrp) as process:
        _groups.add(process.pid)
        try:
            yield {
                "stdin": subprocess.DEVNULL,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.STDOUT,
                "errors": "replace",
                "preexec_fn": partial(os.setpgid, 0, process.pid),
            }
        finally:
            _groups.discard(process.pid)


def _stop_programs() -> None:
    for group in list(_groups):
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGTERM)


@contextmanager
def _showing_progress() -> Iterator[Callable[[int, int, str], None]]:
    """Yield a function of the finished steps, their total and a label. It shows a bar on a terminal, or else lines."""
    if not sys.stderr.isatty():
        started = time.monotonic()
        yield lambda done, total, label: say(f"[{done}/{total}] {time.monotonic() - started:.0f} s: {label}")
        return
    from rich import console, progress

    columns = (
        progress.TimeElapsedColumn(),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("compiling", total=None)
        yield lambda done, total, label: bar.update(task, completed=done, total=total, description=label)


def time_left(elapsed: float, done: int, total: int, jobs: int) -> str:
    """Return the end of a line of progress. Until a round of files has finished, it is too early to tell."""
    if not jobs <= done < total:
        return ""
    hours, minutes = divmod(max(round(elapsed / done * (total - done) / 60), 1), 60)
    return f", about {hours} h {minutes} min left" if hours else f", about {minutes} min left"
