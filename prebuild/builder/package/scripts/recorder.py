"""This script stands in for a compiler. Where the output would be, it writes the command that would make it.

A link's record holds those of its objects, so each binary in the package's wheel says how to build itself.
Outside the building of extensions it runs the real compiler, so that a `setup.py` gets true answers to its probes.
"""

from __future__ import annotations

import json
import os
import shlex
import sys
from typing import Any

MAGIC = b"dsprebuild step\n"
SWITCH = "DSPREBUILD_RECORDING"
_STEERING = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "PTXAS_FLAGS", "CUDAFE_FLAGS")
# These options name outputs. Each takes so many more words.
_OUTPUTS = {"-o": 1, "-MF": 1, "--dependency-output": 1, "-MD": 0, "-MMD": 0, "--generate-dependencies-with-compile": 0}


def record_in(file: str) -> Any:
    if not os.path.isfile(file):
        return None
    with open(file, "rb") as stream:
        return json.load(stream) if stream.read(len(MAGIC)) == MAGIC else None


def record(tool: str, given: list[str]) -> None:
    output, words = given[given.index("-o") + 1], []
    if tool == "nvcc":
        before, after = (shlex.split(os.environ.get(f"NVCC_{end}_FLAGS", "")) for end in ("PREPEND", "APPEND"))
        given = [*before, *given, *after]
    while given:
        word, *given = given
        if word in _OUTPUTS:
            del given[: _OUTPUTS[word]]
        elif word != "-c" or not any(each == "-c" for each in given):  # Some releases of torch give it twice.
            words.append(word)
    step = {
        "tool": tool,
        "words": words,
        "inputs": {word: found for word in words if (found := record_in(word))},
        "folder": os.getcwd(),
        "variables": {name: os.environ[name] for name in _STEERING if name in os.environ},
    }
    with open(output, "wb") as stream:
        stream.write(MAGIC + json.dumps(step).encode())


if __name__ == "__main__":
    name, real, *arguments = sys.argv[1:]
    if SWITCH not in os.environ or "-o" not in arguments:
        os.execv(real, [real, *arguments])
    record(name, arguments)
