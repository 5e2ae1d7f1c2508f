"""This script stands in for a compiler. Where the output would be, it writes the command that would make it.

A link's record holds those of its objects, so each binary in the package's wheel says how to build itself.
For all but the extensions' sources it runs the real compiler, so that a `setup.py` gets true answers to its probes.
It marks the objects that are made so, and a link may take no others.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAGIC = b"dsprebuild step\n"
MARK = "dsprebuild_recorded"  # the name of a local symbol
# These files are in the folder of one run.
SOURCES = "sources.txt"  # the real paths of the extensions' sources, which run_setup.py adds
CPU_FLAGS = "cpu-flags.txt"  # those that the real compiler was given
_FOR_A_CPU = re.compile(r"(?<![^\s,=])-m(?!axrregcount)[^\s,]+")
_STEERING = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "PTXAS_FLAGS", "CUDAFE_FLAGS")
_NVCC_FILE_OPTIONS = ("-optf", "--options-file")
_FILE_OF_FLAGS = re.compile(r"(?:@|-optf=|--options-file=)(.+)")
_RELOCATABLE = b"\1"  # ELF's type of an object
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


def is_for_an_extension(arguments: list[str], root: Path) -> bool:
    sources = (root / SOURCES).read_text().splitlines()
    return "-o" in arguments and any(os.path.realpath(word) in sources or record_in(word) for word in arguments)


def takes_real_code(arguments: list[str], root: Path) -> bool:
    """Tell whether a link may take code that the package has compiled for itself.

    Any static library counts, since there are too many ways to name one.
    """
    objects = [file for word in arguments for file in (word, *word.split(",")) if file.endswith(".o")]
    has_object = any(os.path.isfile(file) and not record_in(file) for file in objects)
    return has_object or ("-c" not in arguments and any(root.rglob("*.a")))


def has_unmarked_object(data: bytes) -> bool:
    """Tell whether a file is or archives an object that has not been compiled through this script."""
    members = re.split(rb"(?:^|`\n)\x7fELF", data)[1:]
    return any(member[12:13] == _RELOCATABLE and MARK.encode() not in member for member in members)


def spelled_out(arguments: list[str]) -> Iterator[str]:
    """Put the words of each file of flags in its place, since one of them may name a CPU."""
    words = iter(arguments)
    for word in words:
        if word in _NVCC_FILE_OPTIONS:
            word = f"{word}={next(words, '')}"
        if (named := _FILE_OF_FLAGS.fullmatch(word)) and os.path.isfile(named[1]):
            yield from spelled_out(shlex.split(Path(named[1]).read_text()))
        else:
            yield word


def without_condas_linker(arguments: list[str]) -> list[str]:
    """conda's Python names a linker and a root of its own, with which our compiler does not find its libraries."""
    kept: list[str] = []
    for word in arguments:
        if kept[-1:] == ["-B"] and word.endswith("compiler_compat"):
            kept.pop()
        elif word != "-Wl,--sysroot=/":
            kept.append(word)
    return kept


def run(tool: str, real: str, root: Path, march: str, arguments: list[str]) -> None:
    """`march` stands in for `-march=native`. A link that takes real code gets its CPU flags, to tell what it needs."""
    if not is_for_an_extension(arguments, root):
        arguments = [re.sub(r"-m(arch|cpu)=native\b", march, word) for word in arguments]
        with (root / CPU_FLAGS).open("a") as stream:
            stream.writelines(f"{flag}\n" for flag in _FOR_A_CPU.findall(" ".join(arguments)))
        mark = [] if tool == "nvcc" else [f"-Wa,--defsym,{MARK}=1"]  # nvcc calls the g++ that stands here.
        os.execv(real, [real, *mark, *arguments])
    if tool != "nvcc" and takes_real_code(arguments, root):
        arguments += sorted(set((root / CPU_FLAGS).read_text().split()))
    record(tool, arguments)


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4], without_condas_linker([*spelled_out(sys.argv[5:])]))
