"""A recorded extension's recipe says how the environment's own torch would compile it, where it lies."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ...errors import BuildError
from ...model.cpu import for_level, is_native, level_name, required_level
from ...model.document import Document
from ...model.recipe import Capture, Curable, Flags, Recipe, Recorded, Source
from ...model.request import BuildRequest
from ...model.toolchain import CUDA, LOCAL, PYTHON, SYSTEM
from ...node.environment import Environment
from ...node.scripts import run_script
from ..loading import Unservable
from . import flags
from .call import Call
from .extension import Extension
from .places import SYSTEM_FOLDERS, tidy

# The builder chooses the compilers and the toolkit.
_STEERING_VARIABLES = ("CC", "CXX", "CONDA_PREFIX", "CUDA_INC_PATH", "PYTORCH_NVCC")
_SEARCHED_ANYWAY = (*SYSTEM_FOLDERS[LOCAL], *SYSTEM_FOLDERS[SYSTEM])


def read_call(fields: Document) -> tuple[Extension, Recorded]:
    try:
        extension = Extension(call := Call(**fields))
    except Unservable as reason:
        raise BuildError(f"{fields['name']} cannot be built: {reason}.") from None
    words = [*call.cxx_flags, *call.nvcc_flags]
    cpu_level = 0 if is_native(words) else flags.cpu_level_needed(words)
    return extension, Recorded(extension.op, call.has_kernels, extension.archs, cpu_level)


def capture(extension: Extension, environment: Environment, request: BuildRequest) -> Capture:
    call = extension.call
    try:
        os.makedirs(call.folder, exist_ok=True)
    except OSError as error:
        raise BuildError(
            f"Cannot make torch's build folder {call.folder}: {error.strerror}.",
            fix="Set TORCH_EXTENSIONS_DIR to a writable folder.",
        ) from None
    given = {"extra_cflags": call.cxx_flags, "extra_cuda_cflags": call.nvcc_flags, "extra_ldflags": call.link_flags}
    arguments = {
        **{name: [shlex.quote(word) for word in words] for name, words in given.items()},
        **(call.inline or {"sources": call.sources}),
        "name": call.name,
        "with_cuda": call.with_cuda,
        "extra_include_paths": call.include_folders,
        "build_directory": call.folder,  # `load_inline` writes its sources there.
    }
    variables = {name: value for name, value in os.environ.items() if name not in _STEERING_VARIABLES}
    function = "load_inline" if call.inline else "load"
    question = {"function": function, "arguments": arguments, "python": PYTHON, "cuda": CUDA}
    answer = run_script(environment.python, Path(__file__).parent / "scripts/capture.py", question, variables)
    cxx, nvcc, link = (_words(answer[name]) for name in ("cflags", "cuda_cflags", "ldflags"))
    if call.with_cuda and f"{CUDA}/include" not in cxx:
        cxx += ("-isystem", f"{CUDA}/include")  # conda-forge's torch does not name the toolkit's headers.
    nvcc = nvcc if call.has_kernels else ()
    needed = flags.cpu_level_needed([*cxx, *nvcc])

    def recipe(level: int) -> Recipe | str:
        if level < needed:
            return Curable(f"its flags need CPU level {level_name(needed)}")
        return Recipe(
            op=extension.op,
            builder=extension.builder,
            sources=tuple(map(Source, call.sources)),
            cxx_flags=tuple(for_level(word, level) for word in cxx),
            nvcc_flags=tuple(for_level(word, level) for word in nvcc),
            link_flags=link,
            cpu_level=required_level(level, cxx) if is_native([*cxx, *nvcc]) else needed or None,
        )

    recipes = {target: recipe(target.cpu_level) for target in request.targets}
    return Capture({extension.op: recipes}, Path(call.python_headers))


def _words(fragments: Sequence[str]) -> Flags:
    """Leave out an -I of the system's folders. Its g++ ignores that, and ours would take them for its C library's."""
    kept: list[str] = []
    for word in (word for fragment in fragments for word in shlex.split(fragment)):
        if kept[-1:] == ["-I"] and tidy(word) in _SEARCHED_ANYWAY:
            kept.pop()
        elif not (word.startswith("-I") and tidy(word[2:]) in _SEARCHED_ANYWAY):
            kept.append(word)
    return tuple(kept)
