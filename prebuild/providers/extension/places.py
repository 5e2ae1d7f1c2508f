"""The places where an extension's compile looks for files, by names that are the same wherever it is installed.

`$0`, `$1` and so on are the folders that the call names, and `$build` is torch's build folder. A place such as
`$CPATH` or `$system` has several folders. `$site` and `$root` are site-packages and `/`, for whatever else.

A build's inputs say what its compile found there. A node compares them with its own files, and needs no compiler:

    "$0/ops.h": "SHA-256 …"    this file of each of the place's folders that has it; empty if none may have it
    "$0/util/": "a.h/b"        these names, with slashes between them, are not in that folder
    "$0": "/home/me/src"       the binary depends on this very path
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from ...backports import cache
from ...machines import HOST, MACHINES
from ...model.toolchain import CUDA, LIBRARIES, LOCAL, PYTHON, SEARCH_VARIABLES, SYSTEM, is_cuda_header
from ...node.hashing import file_digest
from . import flags
from .call import Call

ASKS, ARCH, HEADERS = "$asks", "arch", "headers"
BUILD, CONDA, ROOT, SITE = "$build", "$conda", "$root", "$site"
_TRIPLET = MACHINES[HOST].triplet
SYSTEM_FOLDERS = {
    LOCAL: ["/usr/local/include"],
    SYSTEM: [f"/usr/include/{_TRIPLET}", "/usr/include"],
    LIBRARIES: [f"/usr/lib/{_TRIPLET}", "/usr/lib64", "/usr/lib", "/usr/local/lib64", "/usr/local/lib"],
}
# Nodes often lack the development files in these places.
DEVELOPMENT = (*SYSTEM_FOLDERS, CUDA, PYTHON)


def tidy(path: str) -> str:
    """Drop what can't change where a path leads. That is not so for `..`, after a link. `/` becomes empty."""
    return re.sub(r"/(\.?/)+", "/", f"{path}/")[:-1]


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


class Places:
    def __init__(self, call: Call) -> None:
        self._named = {"$torch": tidy(call.torch), PYTHON: tidy(call.python_headers)}
        words = [*call.cxx_flags, *call.nvcc_flags, *call.link_flags]
        paths = [*call.include_folders, *(path for _, path in map(flags.split_path, words) if path)]
        sources = [] if call.inline else [os.path.dirname(source) for source in call.sources]
        own = [os.path.dirname(path) if os.path.isfile(path) else path for path in paths if not self._is_given(path)]
        folders = list(map(tidy, [*sources, *own]))
        site = os.path.dirname(self._named["$torch"])

        def is_part(folder: str, whole: str) -> bool:
            """A project may hold its environment on one machine, and not on another."""
            return folder != whole and is_within(folder, whole) and is_within(folder, site) == is_within(whole, site)

        tops = [folder for folder in folders if not any(is_part(folder, other) for other in folders)]
        self.own = {f"${number}": folder for number, folder in enumerate(dict.fromkeys(tops))}
        self.folders = {
            **{place: [folder] for place, folder in self.own.items()},
            **{f"${name}": self._listed(call, name) for name in SEARCH_VARIABLES},
            **SYSTEM_FOLDERS,
            BUILD: [tidy(call.folder)],
            CUDA: [tidy(folder) for folder in call.cuda_headers if folder != "/usr/include"],
            PYTHON: [tidy(call.python_headers)],
            CONDA: _conda_headers(call),
            SITE: [site],
            ROOT: [""],
        }
        self.digest = cache(file_digest)

    def spelled(self, word: str) -> str:
        """Return a flag or a path, with its folder replaced by the name of its place."""
        option, path = flags.split_path(word)
        innermost_first = sorted({**self._named, **self.own}.items(), key=lambda item: -len(item[1]))
        for place, folder in innermost_first if path else ():
            if is_within(tidy(path), folder):
                return f"{option}{place}{tidy(path)[len(folder) :]}"
        return word

    def paths(self, place: str, name: str) -> list[str]:
        """Return where a file may be. CUDA's own headers don't count, in whichever place a toolkit is."""
        folders = self.folders.get(place, [])
        if place == BUILD and not os.path.isdir(folders[0]):  # torch would make it, and `..` would then lead on.
            return [os.path.normpath(f"{folders[0]}/{name}")]
        return [f"{folder}/{name}" for folder in folders if not is_toolkits(folder, name)]

    def contents(self, place: str, name: str) -> str:
        return " ".join(filter(None, map(self.digest, self.paths(place, name))))

    def differences(self, inputs: Mapping[str, str], may_lack: Collection[str]) -> Iterator[str]:
        """Say how this node differs from a build's inputs. In the places `may_lack`, a missing file is no matter."""
        for key, recorded in inputs.items():
            place, slash, name = key.partition("/")
            if not slash:
                if place in self.folders and self.folders[place] != [recorded]:
                    yield f"it uses the path of its folder, as __FILE__ or an rpath does, which was {recorded[:200]!r}"
            elif key.endswith("/"):
                for path in self._present(place, name, recorded.split("/")):
                    yield f"{os.path.normpath(path)} is new, and the compiler would look there"
            elif (found := self.contents(place, name)) != recorded and (found or place not in may_lack):
                file = next(filter(os.path.isfile, self.paths(place, name)), None)
                yield f"{file} differs from the file that it was built from" if file else f"its file {name} is missing"

    def _present(self, place: str, parent: str, names: Iterable[str]) -> Iterator[str]:
        """One listing of a folder is far quicker than a question for each of hundreds of names."""
        for folder in self.paths(place, parent):
            candidates = set(names)
            with suppress(PermissionError):
                candidates &= {".", "..", *os.listdir(folder)} if os.path.isdir(folder) else set()
            for name in sorted(candidates):
                if os.path.exists(path := f"{folder}/{name}") and not is_toolkits(folder, name):
                    yield path

    def _is_given(self, path: str) -> bool:
        """torch, Python and the system have places of their own."""
        headers = [*self._named.values(), *SYSTEM_FOLDERS[LOCAL], *SYSTEM_FOLDERS[SYSTEM]]
        is_library = {tidy(path), os.path.dirname(tidy(path))}.intersection(SYSTEM_FOLDERS[LIBRARIES])
        return bool(is_library) or any(is_within(tidy(path), folder) for folder in headers)

    def _listed(self, call: Call, variable: str) -> list[str]:
        """gcc passes over a folder that it would search in any case."""
        entries = call.variables[variable].split(":") if variable in call.variables else []
        given = [self._named[PYTHON], *(folder for folders in SYSTEM_FOLDERS.values() for folder in folders)]
        folders = [tidy(os.path.join(call.folder, entry)) for entry in entries]
        return [each for each in folders if each not in given and not is_within(each, self._named["$torch"])]


def is_toolkits(folder: str, name: str) -> bool:
    """Tell whether a name is one of CUDA's own headers. A project's stand-in for CUDA would lack this rare one."""
    return os.path.isfile(f"{folder}/cuda_occupancy.h") and is_cuda_header(name)


def _conda_headers(call: Call) -> list[str]:
    """conda-forge's torch has compilers look in its prefix."""
    headers = os.path.dirname(call.python_headers)
    return [headers] if os.path.isdir(f"{headers}/../conda-meta") else []
