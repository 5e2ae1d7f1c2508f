"""This module follows the `#include` lines of an op's sources, with no compiler.

Every branch of an `#if` is followed, so the result may name too many files but never too few.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..backports import cache
from ..machines import MACHINES, Machine
from ..model.recipe import Source
from ..node.environment import Environment

TORCH_HEADER = "torch/extension.h"
_DIRECTIVE = re.compile(r'(?m)^[ \t]*#[ \t]*(?:include[ \t]*[<"]([^>"\n]+)[>"]|define[ \t]+(\w+))')
_HARMLESS_MACROS = re.compile(r"NOMINMAX|\w+_(H|HPP|)")  # one for Windows, and include guards


def scan(root: Path, path: str, include_folders: Sequence[str]) -> Source:
    files = [path]

    def walk(file: str) -> Iterator[tuple[str, str]]:
        """Yield the outside headers and the macros, in the preprocessor's order."""
        for header, macro in _DIRECTIVE.findall(text_of(root / file)):
            folders = [posixpath.dirname(file), *include_folders] if header else []
            candidates = [posixpath.normpath(f"{folder}/{header}") for folder in folders]
            found = next((candidate for candidate in candidates if (root / candidate).is_file()), None)
            if found is None:
                yield header, macro
            elif found not in files:
                files.append(found)
                yield from walk(found)

    events = list(walk(path))
    telling = (
        header
        for header, macro in events
        if header == TORCH_HEADER or (macro and not _HARMLESS_MACROS.fullmatch(macro))
    )
    outside = frozenset(header for header, _ in events if header)
    return Source(path, tuple(sorted(files)), outside, next(telling, None) == TORCH_HEADER)


def mentions(root: Path, files: Sequence[str], *words: str) -> bool:
    return any(word in text_of(root / file) for file in files for word in words)


@cache
def text_of(file: Path) -> str:
    return file.read_text("utf-8", errors="replace")


def roots_of(environment: Environment) -> dict[str, Path]:
    """Return the environment's folders by their names in recipes. conda-forge's torch also has headers in conda's."""
    prefix = environment.base_prefix
    conda = {"conda/include": prefix / "include"} if (prefix / "conda-meta").is_dir() else {}
    return {"torch": environment.torch, "site": environment.torch.parent, **conda}


def python_headers(environment: Environment) -> Path:
    """Return the folder where the environment's Python has its headers, if they are installed."""
    return environment.base_prefix / f"include/python3.{environment.abi[len('cp3') :]}"


def why_for_other_machine(root: Path, sources: Iterable[Source], machine: Machine) -> str | None:
    """Find a source that includes another machine's intrinsics outside any `#if`."""
    owners = {header: each.name for each in MACHINES.values() if each != machine for header in each.own_headers}
    for source in sources:
        depth = 0
        for word, header in re.findall(r"(?m)^\s*#\s*(if|endif|include)(?:\s*<(.*?)>)?", text_of(root / source.path)):
            depth += {"if": 1, "endif": -1}.get(word, 0)
            if not depth and header in owners:
                return f"its sources are for {owners[header]} only: {source.path} includes {header}"
    return None
