"""A call of `load` or `load_inline` as a value, and the name that its binary has wherever it is installed."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...model.document import fingerprint
from ..loading import Unservable
from . import flags
from .includes import Unit, read_unit

OP_PREFIX = "extension_"
MODULE, LIBRARY = "module", "library"

# torch writes the inline sources into these files, after lines of its own that depend on the other arguments.
_INLINE_FILES = {"cpp_sources": "main.cpp", "cuda_sources": "cuda.cu"}
_INLINE_ARGUMENTS = (*_INLINE_FILES, "functions", "with_pytorch_error_handling", "no_implicit_headers")
_NOWHERE = "/nonexistent"  # It stands for torch's own build folder, which holds none of the extension's headers.
_READ_ARGUMENTS = (
    *_INLINE_ARGUMENTS,
    *("name", "sources", "with_cuda", "is_python_module", "build_directory"),
    *("extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths"),
    *("verbose", "keep_intermediates", "use_pch"),  # These three don't change the binary.
)
_SYSTEM_FOLDERS = ("/usr/include", "/usr/local/include")


class Call(NamedTuple):
    """It holds only what JSON can, since a recorded job sends it to the builder. Its paths are absolute."""

    name: str
    kind: str  # MODULE or LIBRARY
    with_cuda: bool
    sources: Sequence[str]
    inline: Mapping[str, Any]  # the arguments from which `load_inline` makes the sources; empty for `load`
    cxx_flags: Sequence[str]
    nvcc_flags: Sequence[str]
    link_flags: Sequence[str]
    cxx_places: Sequence[Sequence[str]]  # pairs of an option, such as -I, and a path
    nvcc_places: Sequence[Sequence[str]]
    link_places: Sequence[Sequence[str]]
    archs: Sequence[str]  # those that the flags name

    @classmethod
    def of(cls, arguments: Mapping[str, Any], own_folders: Sequence[str]) -> Call:
        """Read torch's arguments. `own_folders` are the header folders of torch and Python."""
        for name, value in arguments.items():
            if value and name not in _READ_ARGUMENTS:
                raise Unservable("it is a standalone program" if name == "is_standalone" else f"it uses `{name}`")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name := arguments["name"]) and arguments["is_python_module"]:
            raise Unservable("its name is not that of a module")
        folder = os.path.abspath(arguments["build_directory"] or _NOWHERE)
        inline = {each: arguments[each] for each in _INLINE_ARGUMENTS if each in arguments}
        inline.update({each: _listed(inline[each]) for each in _INLINE_FILES if inline})
        sources = [os.path.abspath(path) for path in _listed(arguments.get("sources"))]
        if inline:
            sources = [f"{folder}/main.cpp", *[f"{folder}/cuda.cu"] * bool(inline["cuda_sources"])]
        has_kernels = any(source.endswith(".cu") for source in sources)
        if has_kernels and arguments["with_cuda"] is False:
            raise Unservable("it has CUDA sources, but with_cuda is False")
        cxx, nvcc, link = (
            list(flags.split_flags(_listed(arguments[each])))
            for each in ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
        )
        nvcc = nvcc if has_kernels else []
        common = [("-I", os.path.abspath(path.strip())) for path in _listed(arguments["extra_include_paths"])]

        def own(places: list[tuple[str, str]]) -> list[tuple[str, str]]:
            return [place for place in places if place[0] != "-L" and not _is_given(place[1], own_folders)]

        call = cls(
            name=name,
            kind=MODULE if arguments["is_python_module"] else LIBRARY,
            with_cuda=bool(has_kernels or arguments["with_cuda"]),
            sources=sources,
            inline=inline,
            cxx_flags=flags.plain_flags(cxx),
            nvcc_flags=flags.plain_flags(nvcc),
            link_flags=flags.link_flags(link),
            cxx_places=own(common + flags.places_in(cxx, folder)),
            nvcc_places=own(common + flags.places_in(nvcc, folder)),
            link_places=[place for place in flags.places_in(link, folder) if place[0] == "-L"],
            archs=list(map(str, flags.archs_in(nvcc))),
        )
        flags.cpu_level_needed([*call.cxx_flags, *call.nvcc_flags])  # This refuses what no requirement can express.
        return call

    def read(self) -> Extension:
        texts = {}
        if self.inline:
            texts = {path: "\n".join(self.inline[each]).encode() for path, each in zip(self.sources, _INLINE_FILES)}
        units = [
            read_unit(source, self.nvcc_places, self.nvcc_flags, texts)
            if source.endswith(".cu")
            else read_unit(source, self.cxx_places, self.cxx_flags, texts)
            for source in self.sources
        ]
        return Extension(self, units)


class Extension(NamedTuple):
    """An extension is a call together with the files that it had when they were read."""

    call: Call
    units: list[Unit]

    @property
    def digest(self) -> str:
        """Stored names depend on this, so a change to what it covers makes every recorded extension miss."""
        call = self.call
        sources = [(os.path.basename(source), unit.shape) for source, unit in zip(call.sources, self.units)]
        words = [call.cxx_flags, call.nvcc_flags, call.link_flags]
        return fingerprint([call.name, call.kind, call.with_cuda, call.inline, sources, words], 64)

    @property
    def op(self) -> str:
        label = re.sub(r"[^a-z0-9]+", "_", self.call.name.lower())[:32].strip("_")
        return f"{OP_PREFIX}{label}_{self.digest[:20]}"

    @property
    def builder(self) -> str:
        return f"{self.call.kind} {self.call.name} {self.digest}"

    @property
    def registers_its_name(self) -> bool:
        """Tell whether its operators are named after it. Two such extensions with one name cannot share a process."""
        files = (data for unit in self.units for data in unit.files.values())
        return any(re.search(rb"LIBRARY\w*\(\s*TORCH_EXTENSION_NAME\b", data) for data in files)


def _listed(value: Any) -> list[str]:
    items = [value] if isinstance(value, (str, os.PathLike)) else value or ()
    return [os.fspath(item) for item in items]


def _is_given(path: str, own_folders: Sequence[str]) -> bool:
    """The builder brings the headers of torch, Python, CUDA and the system, and a node need not have the last two."""
    is_own = any(f"{path}/".startswith(f"{folder}/") for folder in own_folders)
    return is_own or path in _SYSTEM_FOLDERS or os.path.isfile(f"{path}/cuda_runtime.h")
