"""A call of `load` or `load_inline` as a value, with all of the job's state that torch's compile would obey."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...accelerators.cuda.archs import parse_archs
from ...errors import UsageError
from ...lazy import NamedTuple
from ...model.cpu import is_native
from ...model.toolchain import SEARCH_VARIABLES
from ..loading import Unservable
from . import flags

MODULE, LIBRARY = "module", "library"
CUDA_SUFFIXES = (".cu", ".cuh")
VISIBLE = "native"  # Among a call's archs, it stands for those of the GPUs that the job sees.

# torch writes the inline sources into these files, after lines of its own that depend on the other arguments.
_INLINE_FILES = {"cpp_sources": "main.cpp", "cuda_sources": "cuda.cu"}
_INLINE_ARGUMENTS = (*_INLINE_FILES, "functions", "with_pytorch_error_handling", "no_implicit_headers")
_READ_ARGUMENTS = (
    *_INLINE_ARGUMENTS,
    *("name", "sources", "with_cuda", "is_python_module", "build_directory"),
    *("extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths"),
    *("verbose", "keep_intermediates", "use_pch"),  # These three don't change the binary.
)
# nvcc takes flags from these variables. The last three are those of its nvcc.profile.
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PTXAS_FLAGS", "CUDAFE_FLAGS", "INCLUDES")
# Any g++ or nvcc may stand in for the job's. Another program, such as mpicxx, may add flags of its own.
_COMPILERS = {"CXX": r"(\S*-)?[gc]\+\+(-[\d.]+)?", "CC": r"(\S*-)?(g?cc|[gc]\+\+)(-[\d.]+)?", "PYTORCH_NVCC": "nvcc"}
VARIABLES = (*SEARCH_VARIABLES, *_NVCC_VARIABLES, "LD_RUN_PATH")


class Torch(NamedTuple):
    """These are the folders that the job's torch would use, and its habits."""

    folder: str
    python_headers: str
    build_folder: str  # for a call that names none
    toolkits: Sequence[str] = ()  # CUDA_HOME and CUDNN_HOME, where they are set
    yields_to_flags: bool = True  # It adds no archs to those of a call's flags. Older releases always add theirs.


class Call(NamedTuple):
    """It holds only what JSON can, since a recorded job sends it to the builder. Its paths are absolute."""

    name: str
    kind: str  # MODULE or LIBRARY
    with_cuda: bool
    sources: Sequence[str]
    inline: Mapping[str, Any]  # the arguments from which `load_inline` makes the sources; empty for `load`
    include_folders: Sequence[str]
    cxx_flags: Sequence[str]
    nvcc_flags: Sequence[str]  # less those that name a GPU or the host
    link_flags: Sequence[str]
    archs: Sequence[str]  # those that the flags or TORCH_CUDA_ARCH_LIST ask for, and VISIBLE
    variables: Mapping[str, str]
    folder: str  # The compilers run there.
    torch: str
    python_headers: str
    cuda_headers: Sequence[str]

    @classmethod
    def of(cls, arguments: Mapping[str, Any], torch: Torch, environ: Mapping[str, str]) -> Call:
        """Read torch's arguments, and the job's variables."""
        for name, value in arguments.items():
            if value and name not in _READ_ARGUMENTS:
                raise Unservable("it is a standalone program" if name == "is_standalone" else f"it uses `{name}`")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name := arguments["name"]) and arguments["is_python_module"]:
            raise Unservable("its name is not that of a module")
        folder = os.path.abspath(arguments["build_directory"] or torch.build_folder)
        inline = {each: arguments[each] for each in _INLINE_ARGUMENTS if each in arguments}
        inline.update({each: _listed(inline[each]) for each in _INLINE_FILES if inline})
        sources = [os.path.abspath(path) for path in _listed(arguments.get("sources"))]
        if inline:
            sources = [f"{folder}/{file}" for each, file in _INLINE_FILES.items() if inline[each] or file == "main.cpp"]
        has_kernels = any(source.endswith(CUDA_SUFFIXES) for source in sources)
        if has_kernels and arguments["with_cuda"] is False:
            raise Unservable("it has CUDA sources, but with_cuda is False")
        _require_plain_compilers(environ, list(_COMPILERS) if has_kernels else ["CXX"])
        nvcc_fragments = _listed(arguments["extra_cuda_cflags"]) if has_kernels else []
        nvcc, gpu_options = flags.split_nvcc(flags.words_of(nvcc_fragments))
        with_cuda = bool(has_kernels or arguments["with_cuda"])
        cuda_headers = [*(f"{home}/include" for home in torch.toolkits), *filter(None, [environ.get("CUDA_INC_PATH")])]
        call = cls(
            name=name,
            kind=MODULE if arguments["is_python_module"] else LIBRARY,
            with_cuda=with_cuda,
            sources=sources,
            inline=inline,
            include_folders=[os.path.abspath(path.strip()) for path in _listed(arguments["extra_include_paths"])],
            cxx_flags=flags.words_of(_listed(arguments["extra_cflags"])),
            nvcc_flags=nvcc,
            link_flags=flags.link_words(flags.words_of(_listed(arguments["extra_ldflags"]))),
            archs=_archs(nvcc_fragments, gpu_options, torch, environ) if has_kernels else [],
            variables=_variables(environ, has_kernels),
            folder=folder,
            torch=torch.folder,
            python_headers=torch.python_headers,
            cuda_headers=cuda_headers if with_cuda else [],
        )
        flags.cpu_level_needed([*call.cxx_flags, *call.nvcc_flags])  # This refuses what no requirement can express.
        return call

    @property
    def has_kernels(self) -> bool:
        return any(source.endswith(CUDA_SUFFIXES) for source in self.sources)

    @property
    def inline_texts(self) -> dict[str, str]:
        """The job's part of each source that torch writes."""
        return {path: "\n".join(self.inline[each]) for path, each in zip(self.sources, _INLINE_FILES) if self.inline}


def _listed(value: Any) -> list[str]:
    items = [value] if isinstance(value, (str, os.PathLike)) else value or ()
    return [os.fspath(item) for item in items]


def _require_plain_compilers(environ: Mapping[str, str], names: Sequence[str]) -> None:
    for name in names:
        pattern = rf"((\S*/)?s?ccache )?(\S*/)?({_COMPILERS[name]})"
        if (value := environ.get(name, "").strip()) and not re.fullmatch(pattern, value):
            raise Unservable(f"{name} names another compiler than gcc or nvcc, or holds flags")


def _archs(
    fragments: Sequence[str], gpu_options: Sequence[tuple[str, str]], torch: Torch, environ: Mapping[str, str]
) -> list[str]:
    """A newer torch leaves out TORCH_CUDA_ARCH_LIST if some flag has the letters "arch" in it."""
    archs = [*map(str, flags.archs_in(gpu_options)), *(value for _, value in gpu_options if value == VISIBLE)]
    if torch.yields_to_flags and any("arch" in fragment for fragment in fragments):
        if not archs:
            raise Unservable("one of its flags has the letters 'arch', so torch leaves the GPU's arch to nvcc")
        return archs
    listed = environ.get("TORCH_CUDA_ARCH_LIST") or VISIBLE
    try:
        return [*archs, VISIBLE] if listed == VISIBLE else [*archs, *map(str, parse_archs(listed))]
    except UsageError:
        raise Unservable("TORCH_CUDA_ARCH_LIST is not understood") from None


def _variables(environ: Mapping[str, str], has_kernels: bool) -> dict[str, str]:
    variables = {name: environ.get(name, "") for name in VARIABLES if has_kernels or name not in _NVCC_VARIABLES}
    for name in variables.keys() & _NVCC_VARIABLES:
        words, gpu_options = flags.split_nvcc(variables[name].split())  # conda's nvcc names its host compiler so.
        if gpu_options or flags.cpu_level_needed(words) or is_native(words):
            raise Unservable(f"{name} has flags that name hardware")
        flags.words_of(words)  # This refuses what can't be followed.
        variables[name] = " ".join(words)
    return {name: value for name, value in variables.items() if value}
