"""This module turns what a compile looked for, and what it found, into the inputs that `places.py` describes."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from ...model import toolchain
from ...model.job import Observation
from ...model.toolchain import CUDA, LIBRARIES, LOCAL, PYTHON, SYSTEM
from ..loading import Unservable
from .call import Call
from .extension import ARCH, ASKS, HEADERS
from .places import BUILD, CONDA, ROOT, SYSTEM_FOLDERS, Places, is_toolkits, is_within, tidy

# The macros of torch and of the C library also use a file's path, but only in their error messages.
_OWN_PATH = re.compile(rb"__(BASE_)?FILE__|__builtin_FILE|source_location")
_QUESTIONS = {ARCH: re.compile(rb"__CUDA_ARCH"), HEADERS: re.compile(rb"(?i)has_include")}
_ARCH_LIST = b"__CUDA_ARCH_LIST__"
_TORCHS = re.compile(r"(ATen|c10|caffe2|torch)/")


def inputs_of(call: Call, observation: Observation) -> dict[str, str]:
    """Raise Unservable unless this host, judging as a node does, sees just what the compile saw."""
    places, generated = Places(call), {tidy(path): text for path, text in call.inline_texts.items()}
    sorter = _Sorter(call, places, observation.tools)
    found: dict[tuple[str, str], set[str]] = defaultdict(set)
    for spelled, is_file in observation.lookups.items():
        path = tidy(spelled)
        for place, folder, name in sorter.places_of(path) if path not in generated else ():
            if _counts(place, folder, name, is_file):
                found[place, name].update([path] if is_file else [])
            if place == SYSTEM and name:
                found.setdefault((LOCAL, name), set())  # The system's compiler looks there first, and ours never.
    inputs, absent = {}, defaultdict(set)
    for (place, name), files in found.items():
        contents = places.contents(place, name)
        if bool(files) != bool(contents) or not all(places.digest(file) in contents for file in files):
            file = next(filter(os.path.isfile, [*places.paths(place, name), *files]), name)
            raise Unservable(f"the builder's compiler and torch's would not agree on {file}")
        if missing := _first_missing(places, place, name):
            absent[f"{place}/{missing[0]}"].add(missing[1])
        elif name:
            inputs[f"{place}/{name}"] = contents
    inputs.update({folder: "/".join(sorted(names)) for folder, names in absent.items()})
    for path, text in generated.items():
        if text not in Path(path).read_bytes().decode(errors="replace"):
            raise Unservable(f"another process has replaced {path}")
    words = [word for word in (*call.cxx_flags, *call.nvcc_flags, *call.link_flags) if places.spelled(word) == word]
    texts = [os.fsencode("\n".join([*words, *generated.values(), *_flag_variables(call)]))]
    texts += [Path(file).read_bytes() for file in set().union(*found.values()) if not _is_binary(file)]
    inputs.update(_what_it_asks(texts), **_bound_folders(places, texts, observation))
    for key in (key for key, value in inputs.items() if not f"{key}{value}".isprintable()):
        raise Unservable(f"a name in {key!r} has characters that can't be stored")
    return inputs


class _Sorter:
    """It finds each place in which a path lies. It is not known by which of them the compiler came there."""

    def __init__(self, call: Call, places: Places, tools: Mapping[str, str]) -> None:
        given = {folder: place for place in (*SYSTEM_FOLDERS, PYTHON) for folder in places.folders[place]}
        given.update({f"{call.torch}/include": "", f"{call.torch}/lib": "", **tools})
        self._given = {each: place for folder, place in given.items() for each in _spellings(folder)}
        self._searched = {
            (place, spelling)
            for place, folders in places.folders.items()
            if place not in (*SYSTEM_FOLDERS, PYTHON, ROOT)
            for folder in folders
            for spelling in (folder, tidy(os.path.realpath(folder or "/")))
        }

    def places_of(self, path: str) -> list[tuple[str, str, str]]:
        """Return each place with its folder and the path's name in that. The toolchain's own folders are no place."""
        around = [
            (folder, spelling[len(folder) + 1 :])
            for spelling in _spellings(path)
            for folder, place in self._given.items()
            if (os.path.dirname(spelling) == folder if place == LIBRARIES else is_within(spelling, folder))
        ]
        # A project's folder may hold its environment, or our toolchains.
        matches = [
            (place, folder, path[len(folder) + 1 :])
            for place, folder in self._searched
            if is_within(path, folder) and not any(each != folder and is_within(each, folder) for each, _ in around)
        ]
        if around:
            folder, name = min(around, key=lambda match: len(match[1]))
            matches.append((self._given[folder], folder, name))
        return [match for match in matches if match[0]] if matches else [(ROOT, "", path[1:])]


def _counts(place: str, folder: str, name: str, is_file: bool) -> bool:
    """A shared library of the system is a requirement, and no input."""
    is_toolchains = {
        SYSTEM: toolchain.is_c_library_header(name),
        PYTHON: toolchain.is_python_header(name),
        CUDA: toolchain.is_cuda_header(name),
        CONDA: bool(_TORCHS.match(name)),
        LIBRARIES: not (is_file and name.endswith((".a", ".o"))),
        ROOT: not is_file and toolchain.is_cuda_header(os.path.basename(name)),  # sought beside one that we lent
    }.get(place)
    is_searched_anyway = not name and not place[1:].isdigit()  # A compiler drops the call's folder if it is not there.
    is_library = toolchain.is_toolchain_library(os.path.basename(name))
    return not (is_toolchains or is_searched_anyway or is_library or is_toolkits(folder, name))


def _spellings(path: str) -> set[str]:
    return {tidy(os.path.normpath(path)), tidy(os.path.realpath(path))}


def _first_missing(places: Places, place: str, name: str) -> tuple[str, str] | None:
    """Return the deepest folder of a path that exists, and the name that it lacks. That one stands for all below it."""
    parent = ""
    for part in name.split("/") if name else ["."]:
        if not any(map(os.path.exists, places.paths(place, parent + part))):
            return parent, part
        parent += f"{part}/"
    return None


def _flag_variables(call: Call) -> list[str]:
    return [value for name, value in call.variables.items() if name not in toolchain.SEARCH_VARIABLES]


def _is_binary(file: str) -> bool:
    return bool(re.search(r"\.(a|o|gch|so[.\d]*)$", file))


def _what_it_asks(texts: list[bytes]) -> dict[str, str]:
    if any(_ARCH_LIST in text for text in texts):
        raise Unservable(f"it reads {_ARCH_LIST.decode()}, which differs with the archs that are built together")
    return {ASKS: " ".join(name for name, pattern in _QUESTIONS.items() if any(map(pattern.search, texts)))}


def _bound_folders(places: Places, texts: list[bytes], observation: Observation) -> dict[str, str]:
    """Return the places that can't move: the code names them, or the binary keeps their path for its own use."""
    kept = [*texts, os.fsencode("\n".join(observation.run_paths))]
    kept += [observation.binary] if any(map(_OWN_PATH.search, texts)) else []
    folders = {**places.own, BUILD: places.folders[BUILD][0]}
    return {place: folder for place, folder in folders.items() if any(os.fsencode(folder) in text for text in kept)}
