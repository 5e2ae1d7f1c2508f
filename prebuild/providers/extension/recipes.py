"""A recorded extension's recipe says how the environment's own torch would compile a copy of its files."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ...errors import BuildError
from ...model.cpu import level_name, march_of, required_level
from ...model.document import Document
from ...model.gpu import parse_archs
from ...model.recipe import Capture, Curable, Flags, Recipe, Recorded, Source
from ...model.request import BuildRequest
from ...node.installation import Installation
from ...node.scripts import run_script
from ..loading import Unservable
from ..sources import roots_of
from . import flags
from .call import Call, Extension

_PLACEHOLDER = ".keep"  # The builder copies only files, and an include may pass through a folder that has none.
_STEERING_VARIABLES = ("CC", "CXX", "CONDA_PREFIX", "CUDA_INC_PATH")  # They would tie the recipe to this shell.


class _Copy:
    """The copy keeps the files' places relative to each other, so every include leads where it led before."""

    def __init__(self, extension: Extension) -> None:
        call, units = extension
        places = [path for _, path in (*call.cxx_places, *call.nvcc_places)]
        self.folders = {*filter(os.path.isdir, places), *(folder for unit in units for folder in unit.folders)}
        parents = [os.path.dirname(file) for unit in units for file in unit.files]
        self._top = os.path.commonpath([*self.folders, *parents])

    def name(self, path: str) -> str:
        return os.path.relpath(path, self._top)

    @property
    def placeholders(self) -> list[str]:
        return [self.name(f"{folder}/{_PLACEHOLDER}") for folder in self.folders]

    def options(self, places: Sequence[Sequence[str]], package: str) -> list[str]:
        """Return the flags that name these places in the builder's tree. A folder that does not exist is left out."""
        present = [place for place in places if place[0] == flags.FORCED_HEADER or place[1] in self.folders]
        return [word for option, path in present for word in (option, f"{package}/{self.name(path)}")]


def copy_call(fields: Document, folder: Path) -> tuple[Extension, Recorded]:
    """Copy the files of a call into `folder`."""
    try:
        extension = Call(**fields).read()
    except Unservable as reason:
        raise BuildError(f"{fields['name']} cannot be built: {reason}.") from None
    call, copy = extension.call, _Copy(extension)
    files = {copy.name(path): data for unit in extension.units for path, data in unit.files.items()}
    for name, data in {**dict.fromkeys(copy.placeholders, b""), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    words = [*call.cxx_flags, *call.nvcc_flags]
    return extension, Recorded(
        extension.op,
        has_gpu_code=any(source.endswith(".cu") for source in call.sources),
        archs=parse_archs(";".join(call.archs)) if call.archs else (),
        cpu_level=0 if any(map(flags.NATIVE.search, words)) else flags.cpu_level_needed(words),
    )


def capture(extension: Extension, installation: Installation, request: BuildRequest) -> Capture:
    call, copy, provider = extension.call, _Copy(extension), installation.provider
    sources = [str(provider.root / copy.name(source)) for source in call.sources]
    given = {
        "extra_cflags": [*copy.options(call.cxx_places, provider.package), *call.cxx_flags],
        "extra_cuda_cflags": [*copy.options(call.nvcc_places, provider.package), *call.nvcc_flags],
        "extra_ldflags": [*(option + path for option, path in call.link_places), *call.link_flags],
    }
    arguments = {
        **{name: list(map(shlex.quote, words)) for name, words in given.items()},
        **(call.inline or {"sources": sources}),
        "name": call.name,
        "with_cuda": call.with_cuda,
        "build_directory": os.path.dirname(sources[0]),  # `load_inline` writes the real sources there.
    }
    variables = {name: value for name, value in os.environ.items() if name not in _STEERING_VARIABLES}
    question = {"function": "load_inline" if call.inline else "load", "arguments": arguments}
    answer = run_script(installation.python, Path(__file__).parent / "scripts/capture.py", question, variables)
    cxx, nvcc, link = (_words(answer[name], installation) for name in ("cflags", "cuda_cflags", "ldflags"))
    if call.with_cuda and "cuda/include" not in cxx:
        cxx += ("-isystem", "cuda/include")  # conda-forge's torch does not name the toolkit's headers.
    units = [
        Source(copy.name(source), (*map(copy.name, unit.files), *sorted(copy.placeholders)), headers, False)
        for source, unit in zip(call.sources, extension.units)
        for headers in [frozenset([*unit.outside_headers, *["torch/extension.h"] * bool(call.inline)])]
    ]
    nvcc = nvcc if any(unit.is_cuda for unit in units) else ()
    needed, is_native = flags.cpu_level_needed([*cxx, *nvcc]), any(map(flags.NATIVE.search, (*cxx, *nvcc)))

    def recipe(level: int) -> Recipe | str:
        if level < needed:
            return Curable(f"its flags need CPU level {level_name(needed)}")
        return Recipe(
            op=extension.op,
            builder=extension.builder,
            builder_files=(),
            loads_first=(),
            sources=tuple(units),
            cxx_flags=_for_level(cxx, level),
            nvcc_flags=_for_level(nvcc, level),
            link_flags=link,
            cpu_level=required_level(level, cxx) if is_native else needed or None,
        )

    recipes = {target: recipe(target.cpu_level) for target in request.targets}
    return Capture({extension.op: recipes}, Path(answer["python"]))


def _words(fragments: Sequence[str], installation: Installation) -> Flags:
    words = [word for fragment in fragments for word in shlex.split(fragment)]
    names = {str(path): name for name, path in roots_of(installation).items()}
    return tuple(names.get(word, word) for word in words)


def _for_level(words: Flags, level: int) -> Flags:
    """A binary for the build host's CPU dies on an older one."""
    renamed = (flags.NATIVE.sub(f"-march={march_of(level)}", word) for word in words)
    return tuple(word.replace("-mtune=native", "-mtune=generic") for word in renamed)
