"""This module turns what a compile looked for, and what it found, into the inputs that `places.py` describes."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ...messages import say
from ...model import toolchain
from ...model.recipe import Observation
from ...model.toolchain import CUDA, LIBRARIES, LOCAL, PYTHON, SEARCH_VARIABLES, SYSTEM
from ..loading import Unservable
from .call import Call
from .places import ARCH, ASKS, BUILD, CONDA, HEADERS, ROOT, SITE, SYSTEM_FOLDERS, Places, is_toolkits, is_within, tidy

# A path that goes with a line number is for an error's message, as in the macros of torch and of the C library.
_OWN_PATH = re.compile(rb"__FILE__(?![^;]{0,80}__LINE__)|__BASE_FILE__|__builtin_FILE|source_location")
_QUESTIONS = {ARCH: re.compile(rb"__CUDA_ARCH"), HEADERS: re.compile(rb"(?i)has_include")}
_PROBED = re.compile(rb"""(?i)has_include\w*\s*\(\s*[<"]([^>"\n]+)""")
_ARCH_LIST = b"__CUDA_ARCH_LIST__"
_TORCHS = re.compile(r"(ATen|c10|caffe2|torch)/")


class _Lookup(NamedTuple):
    place: str
    folder: str
    name: str  # empty where the compiler asked for the folder itself
    file: str  # what it found, or empty


def inputs_of(call: Call, observation: Observation) -> dict[str, str]:
    """Raise Unservable unless this host, judging as a node does, sees just what the compile saw."""
    places = Places(call)
    everything = _lookups(call, places, observation)
    lookups = list(filter(_counts, everything))
    texts = _own_texts(call, places, {each.file for each in lookups if each.file})
    # Even a header of the C library counts if the code asks whether it is there.
    probed = {os.fsdecode(name) for text in texts for name in _PROBED.findall(text)}
    lookups += [each for each in everything if each.place == SYSTEM and each.name in probed]
    inputs = {**_files(places, lookups), **_what_it_asks(texts), **_bound_folders(places, texts, observation)}
    for key in (key for key, value in inputs.items() if not f"{key}{value}".isprintable()):
        raise Unservable(f"a name in {key!r} has characters that can't be stored")
    return inputs


def _lookups(call: Call, places: Places, observation: Observation) -> list[_Lookup]:
    sorter, generated = _Sorter(call, places, observation.tools), set(map(tidy, call.inline_texts))
    paths = {tidy(path): is_file for path, is_file in observation.lookups.items() if tidy(path) not in generated}
    lookups = [
        _Lookup(*match, path if is_file else "") for path, is_file in paths.items() for match in sorter.places_of(path)
    ]
    # The system's compiler looks in /usr/local/include first, and the managed one never does.
    return lookups + [_Lookup(LOCAL, "", each.name, "") for each in lookups if each.place == SYSTEM]


class _Sorter:
    """It finds each place in which a path lies. It is not known by which of them the compiler came there."""

    def __init__(self, call: Call, places: Places, tools: Mapping[str, str]) -> None:
        fixed = (*SYSTEM_FOLDERS, PYTHON, SITE)
        given = {folder: place for place in fixed for folder in places.folders[place]}
        given.update({f"{call.torch}/include": "", f"{call.torch}/lib": "", **tools})
        self._given = {each: place for folder, place in given.items() for each in _spellings(folder)}
        self._searched = {
            (place, spelling)
            for place, folders in places.folders.items()
            if place not in (*fixed, ROOT)
            for folder in folders
            for spelling in (folder, tidy(os.path.realpath(folder or "/")))
        }

    def places_of(self, path: str) -> list[tuple[str, str, str]]:
        """Return each place with its folder and the path's name in that. The toolchain's own folders are no place."""
        around = [
            (place, folder, spelling[len(folder) + 1 :])
            for spelling in _spellings(path)
            for folder, place in self._given.items()
            if (os.path.dirname(spelling) == folder if place == LIBRARIES else is_within(spelling, folder))
        ]
        # A project's folder may hold its environment, or our toolchains.
        matches = [
            (place, folder, path[len(folder) + 1 :])
            for place, folder in self._searched
            if is_within(path, folder) and not any(each != folder and is_within(each, folder) for _, each, _ in around)
        ]
        nearest = min(around, key=lambda match: len(match[2]), default=(ROOT, "", path[1:]))
        if not matches or nearest[0] not in (SITE, ROOT):
            matches.append(nearest)
        return [match for match in matches if match[0]]


def _spellings(path: str) -> set[str]:
    return {tidy(os.path.normpath(path)), tidy(os.path.realpath(path))}


def _counts(lookup: _Lookup) -> bool:
    """Tell whether a node has to agree on a lookup. It need not on the toolchain's files."""
    place, folder, name, file = lookup
    filename = os.path.basename(name)
    if not name:  # A compiler passes over a folder that is not there. Only in the call's own would it matter.
        return place[1:].isdigit()
    if place == LIBRARIES:  # A shared library of the system is a requirement.
        return bool(file) and name.endswith((".a", ".o")) and not toolchain.is_toolchain_library(filename)
    if toolchain.is_toolchain_library(filename) and ".so" in filename and (file or place[1:] in SEARCH_VARIABLES):
        return False
    is_toolchains = {
        SYSTEM: toolchain.is_c_library_header(name),
        PYTHON: toolchain.is_python_header(name),
        CUDA: toolchain.is_cuda_header(name),
        CONDA: bool(_TORCHS.match(name)),
        ROOT: not file and toolchain.is_cuda_header(filename),  # It was sought beside a header that we lent.
    }
    return not is_toolchains.get(place) and not is_toolkits(folder, name)


def _files(places: Places, lookups: Iterable[_Lookup]) -> dict[str, str]:
    found: dict[tuple[str, str], set[str]] = defaultdict(set)
    for place, _, name, file in lookups:
        found[place, name].update(filter(None, [file]))
    inputs, absent = {}, defaultdict(set)
    for (place, name), files in found.items():
        contents = places.contents(place, name)
        if bool(files) != bool(contents) or not all(places.digest(file) in contents for file in files):
            file = next(filter(os.path.isfile, [*places.paths(place, name), *files]), name)
            raise Unservable(f"the builder's compiler and torch's would not agree on {file}")
        if missing := _what_is_missing(places, place, name or "."):
            parent, slash, last = missing.rpartition("/")
            absent[f"{place}/{parent}{slash}"].add(last)
        elif name:
            inputs[f"{place}/{name}"] = contents
    return {**inputs, **{folder: "/".join(sorted(names)) for folder, names in absent.items()}}


def _what_is_missing(places: Places, place: str, name: str) -> str | None:
    """A missing folder, such as `ATen`, stands for the thousands of names below it. Many packages have a `sys`."""
    parts = name.split("/")
    starts = [name] if toolchain.is_c_library_header(name) else ["/".join(parts[: n + 1]) for n in range(len(parts))]
    return next((start for start in starts if not any(map(os.path.exists, places.paths(place, start)))), None)


def _own_texts(call: Call, places: Places, files: Collection[str]) -> list[bytes]:
    """Return the extension's code, and those of its flags that are the same wherever it is installed."""
    for path, text in call.inline_texts.items():
        if text not in Path(path).read_bytes().decode(errors="replace"):
            raise Unservable(f"another process has replaced {path}")
    words = [word for word in (*call.cxx_flags, *call.nvcc_flags, *call.link_flags) if places.spelled(word) == word]
    words += [value for name, value in call.variables.items() if name not in SEARCH_VARIABLES]
    code = [Path(file).read_bytes() for file in files if not re.search(r"\.(a|o|gch|so[.\d]*)$", file)]
    return [*code, *map(os.fsencode, [*words, *call.inline_texts.values()])]


def _what_it_asks(texts: list[bytes]) -> dict[str, str]:
    if any(_ARCH_LIST in text for text in texts):
        raise Unservable(f"it reads {_ARCH_LIST.decode()}, which differs with the archs that are built together")
    return {ASKS: " ".join(name for name, pattern in _QUESTIONS.items() if any(map(pattern.search, texts)))}


def _bound_folders(places: Places, texts: list[bytes], observation: Observation) -> dict[str, str]:
    """Return the places that can't move: the code names them, or the binary keeps their path for its own use."""
    named = [*texts, *map(os.fsencode, observation.run_paths)]
    kept = [*named, observation.binary] if any(map(_OWN_PATH.search, texts)) else named
    # torch's headers put the path of site-packages into nearly every binary.
    evidence = {**dict.fromkeys([*places.own, BUILD], kept), SITE: named}
    folders = {place: places.folders[place][0] for place in evidence}
    bound = {place: path for place, path in folders.items() if any(os.fsencode(path) in x for x in evidence[place])}
    for folder in bound.values():
        say(f"It is served only from {folder or '/'}, since its code or its binary uses that path, as __FILE__ does.")
    return bound
