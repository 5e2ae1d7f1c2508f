"""This module runs compilers, and learns which paths the preprocessor, the assembler and the linker looked for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ...errors import BuildError
from ...providers.loading import Unservable
from ..compile import first_error, run_compiler
from ..toolchain.tools import Compiler

# The programs around these look only for their own parts.
_READERS = re.compile(r"cc1|cc1plus|(.*-)?(as|ld(\.\w+)?)")


class Watcher:
    def __init__(self, compiler: Compiler, scratch: Path, folder: str, variables: Mapping[str, str], log: Path) -> None:
        """Commands run in `folder`, and see just these variables."""
        self._folder, self._variables, self._log = folder, variables, log
        self._library, self._notes = scratch / "watch.so", scratch / "lookups"
        self._notes.touch()
        source = str(Path(__file__).with_name("watch.c"))
        words = ["-xc", "-O1", "-shared", "-fPIC", "-nodefaultlibs", source, "-lc", "-ldl", "-o", str(self._library)]
        printed = compiler.ask(*words)
        if not self._library.is_file():
            raise BuildError(f"{compiler.path} cannot compile C: {first_error(printed.splitlines())}")

    def run(self, command: Sequence[str]) -> None:
        """Raise a BuildError with the command's first error, if it fails."""
        with self._library.open("rb") as library:
            # LD_PRELOAD can't hold a path with a space. ccache would answer without running the compiler.
            preloaded = f"/proc/self/fd/{library.fileno()} {self._variables.get('LD_PRELOAD', '')}"
            watching = {"LD_PRELOAD": preloaded, "DSPREBUILD_LOOKUPS": str(self._notes), "CCACHE_DISABLE": "1"}
            variables = {**self._variables, **watching}
            if error := run_compiler(command, self._folder, variables, self._log, [library.fileno()]):
                raise BuildError(error)

    def take_lookups(self) -> dict[str, int]:
        """Return the paths that were looked for since the last call, each with a stamp of its file or else 0."""
        notes = [os.fsdecode(note).split(" ", 2) for note in set(self._notes.read_bytes().split(b"\0")) if note]
        self._notes.write_bytes(b"")
        lookups: dict[str, int] = {}
        for program, stamp, path in notes:
            if _READERS.fullmatch(program):
                path = os.path.join(self._folder, path)
                lookups[path] = int(stamp) if lookups.get(path, int(stamp)) == int(stamp) else -1
        return lookups

    def require_seen(self, files: Iterable[str], lookups: Mapping[str, int]) -> None:
        """A program that is linked statically, or that runs on another host, is not watched."""
        seen = {os.path.realpath(path) for path in lookups}
        for file in files:
            if os.path.realpath(os.path.join(self._folder, file)) not in seen:
                raise Unservable(f"the compiler used {file} in a way that can't be observed")


def require_unchanged(lookups: Mapping[str, int]) -> None:
    for path, stamp in lookups.items():
        if stamp != (os.stat(path).st_ctime_ns + 1 if os.path.isfile(path) else 0):
            raise Unservable(f"{path} changed during the build")
