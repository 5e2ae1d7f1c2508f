"""This script imports each op in a process that has only torch loaded and, if it can, runs it against a reference."""

from __future__ import annotations

import ctypes
import importlib.util
import json
import os
import runpy
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Dict

import torch

Json = Dict[str, Any]
TIME_LIMIT = 300


class BrokenCheckError(Exception):
    """The reference calls the op in a way that this release does not have."""


def has_free_gpu() -> bool:
    try:
        return bool(torch.ones(1, device="cuda").item())
    except RuntimeError:  # There is no GPU, or another job has all its memory.
        return False


def load(name: str, file: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def checks(subject: Json) -> Iterator[str]:
    """Yield the name of each check as it passes."""
    name = subject.get("module", subject["op"])  # It is empty for a library that is no Python module.
    sys.setdlopenflags(os.RTLD_LAZY if subject.get("is_lazy") else os.RTLD_NOW)
    for library in subject["libraries"]:
        ctypes.CDLL(library)
    for earlier in subject["loads_first"]:
        ctypes.CDLL(earlier, os.RTLD_GLOBAL)
    op = load(name, subject["file"]) if name else ctypes.CDLL(subject["file"])
    yield "loaded"
    if subject["run"] and (not subject["needs_gpu"] or has_free_gpu()):
        try:
            yield from runpy.run_path(subject["reference"])["run"](op, subject)
        except (AttributeError, TypeError) as fault:
            raise BrokenCheckError(describe(fault)) from None


def describe(fault: BaseException) -> str:
    return " ".join([f"{type(fault).__name__}:", *str(fault).split()[:60]])


def check(subject: Json) -> Json:
    """Check an op in a child process, because it may crash, and two builds of one op cannot share a process."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(TIME_LIMIT)
        with open(writer, "w", buffering=1) as pipe:
            try:
                for passed in checks(subject):
                    print(passed, file=pipe)
            except BrokenCheckError as fault:
                print("?", fault, file=pipe)
            except BaseException as fault:
                print("!", describe(fault), file=pipe)
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        lines = pipe.read().splitlines()
    status = os.waitpid(child, 0)[1]
    broken = lines.pop()[2:] if lines and lines[-1].startswith("?") else ""
    error = lines.pop()[2:] if lines and lines[-1].startswith("!") else ""
    if os.WIFSIGNALED(status):
        error = f"it died of {signal.Signals(os.WTERMSIG(status)).name}"
    elif status:
        error = f"it exited with {os.WEXITSTATUS(status)}"
    return {"passed": lines, "error": error, "broken": broken}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps([check(subject) for subject in json.load(sys.stdin)]))
