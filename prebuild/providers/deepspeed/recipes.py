"""A recipe says how an op is compiled for one target, as the target's own DeepSpeed would do it.

Paths in a recipe start with a root's name (`deepspeed/`, `torch/`, `python`, `site/`, `cuda/`, `cutlass/`,
`conda/`), which the builder links to the real folder. So recipes are equal across machines, and no space or
quote in a user's path reaches a compiler.
"""

from __future__ import annotations

import os
import posixpath
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...backports import removeprefix, zip_strict
from ...errors import BuildError, UsageError
from ...machines import HOST, MACHINES
from ...model import cpu
from ...model.defects import DEFECTS, Defect
from ...model.recipe import Capture, Curable, Flags, Recipe, Source
from ...model.request import BuildRequest, Target
from ...node import elf
from ...node.environment import Environment
from ...node.scripts import run_script
from ...versions import Version
from ..base import Provider
from ..sources import mentions, roots_of, scan, why_for_other_machine
from . import releases

_PYBIND_TAG = re.compile(rb"__pybind11_internals_v\d+(_[a-z]+)(_[a-z]+)(_cxxabi\d+)")
# These would make the recipe depend on the shell that `build` was run from.
_STEERING_VARIABLES = re.compile(
    r"DS_.*|TORCH_CUDA_ARCH_LIST|CC|CXX|CONDA_PREFIX|CUDA_INC_PATH|CUDNN_.*|TORCH_EXTENSION.*"
)

# We make these changes to the flags of DeepSpeed's JIT build, each for the reason that is given with it.
_SIMD_LEVELS = {"-D__AVX256__": 3, "-D__AVX512__": 4, "-D__NEON__": 5, "-D__SVE__": 6}
_NOT_FOR_COMPILING = re.compile(
    r"""
      -g                # takes half as long again, and makes the binary 30 times larger
    | --threads=\d+     # the build host's core count; ninja runs the jobs
    | -gencode=.*       # several releases misspell 9.0a and 10.0; `gencode` writes them
    | -std=.*           # chosen below
    | -shared | -[lL].* # for the linker, which gets them separately
    """,
    re.VERBOSE,
)
_NOT_FOR_LINKING = re.compile(
    r"""
      -Wl,-rpath.*  # a path on the build host; the hook opens such libraries itself
    | -fopenmp      # would need the system's libgomp, and torch has loaded its own already
    """,
    re.VERBOSE,
)
_BF16_SWITCH = re.compile(r"-DBF16_AVAILABLE|-U__CUDA_NO_BFLOAT16\w+")
BF16_WORDS = ("BF16_AVAILABLE", "nv_bfloat16", "cuda_bf16.h")
# A source needs one of these to tell 9.0a or 10.0f from the plain arch. No op has one, so a job takes either build.
SUFFIX_WORDS = ("__CUDA_ARCH_FEAT_", "__CUDA_ARCH_HAS_FEATURE__", "_SPECIFIC__")


def capture(provider: Provider, request: BuildRequest, cuda: Version) -> Capture:
    accelerator, ops, targets = request.accelerator, request.ops, request.targets
    environment, release = provider.environment, provider.version
    borrows = releases.borrows_cuda_builders(release, accelerator)
    machine = MACHINES[environment.machine]
    question = {
        "deepspeed": str(provider.root),
        "accelerator": "cuda" if borrows else accelerator,
        "cuda": cuda if accelerator == "cuda" else None,
        "machine": [machine.name, machine.cpuinfo_name],
        "torch": None if machine.name == HOST else facts_of_torch(environment),
        "ops": ops.names,
        "everything": ops.is_everything and not borrows,
        "targets": [
            {
                "gpus": [releases.gpu_to_pretend(release, arch)[:2] for arch in target.gpus],
                "cpu_flags": sorted(cpu.features_of(target.cpu_level)),
            }
            for target in targets
        ],
    }
    variables = {name: value for name, value in os.environ.items() if not _STEERING_VARIABLES.fullmatch(name)}
    if not releases.always_picks_cuda(release):
        variables["DS_ACCELERATOR"] = accelerator
    python = sys.executable if question["torch"] else environment.python
    answer = run_script(python, Path(__file__).parent / "scripts/capture.py", question, variables)
    if not answer["recognised"]:
        raise UsageError(
            f"dsprebuild does not recognise the op builder of DeepSpeed {release}, and will not guess.",
            fix="Upgrade dsprebuild, or use an earlier DeepSpeed.",
        )
    roots = {"deepspeed": provider.root, **roots_of(environment)}
    reader = _Reader(provider.root, {**{name: str(path) for name, path in roots.items()}, **answer["roots"]})
    recipes = {
        op: {target: reader.read(op, found, target) for target, found in zip_strict(targets, captures)}
        for op, captures in answer["recipes"].items()
        if op != releases.PLACEHOLDER_OP
    }
    for op in set(ops.names) - set(recipes):
        recipes[op] = dict.fromkeys(targets, f"DeepSpeed offers no such op on the {accelerator} accelerator")
    return Capture(recipes, Path(answer["roots"]["python"]))


class _Reader:
    """This turns the arguments that torch was about to write to its ninja file into a recipe."""

    def __init__(self, deepspeed: Path, roots: Mapping[str, str]) -> None:
        self._deepspeed = deepspeed
        # torch quotes paths for the shell in some releases and not in others.
        self._names = {
            spelling: name for name, path in roots.items() for spelling in (path, path.replace("'", "'\"'\"'"))
        }
        self._roots = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))

    def read(self, op: str, found: Mapping[str, Any], target: Target) -> Recipe | str:
        if "error" in found:
            reason = _plain(found["error"])
            return reason if found.get("is_incompatible") else Curable(reason)
        host, device = self._words(found["cflags"]), self._words(found["cuda_cflags"])
        if found["with_cuda"] and not any(flag.endswith("cuda/include") for flag in host):
            host += ["-isystem", "cuda/include"]  # conda-forge's torch does not name the toolkit's headers.
        if not all(cpu.runs_on(level, target.cpu_level) for level in cpu_levels_assumed(host)):
            raise BuildError(
                f"The builder of {op} reads the CPU in a way that dsprebuild does not know, so its binary "
                "could be wrong for the target.",
                fix="Upgrade dsprebuild, or use an earlier DeepSpeed.",
            )
        includes = [self._inside(flag[2:]) for flag in host if flag.startswith("-Ideepspeed/")]
        try:
            sources = tuple(scan(self._deepspeed, self._inside(file), includes) for file in found["sources"])
        except FileNotFoundError as error:
            return Curable(f"this DeepSpeed was installed without {error.filename}; install it again")
        if obstacle := why_for_other_machine(self._deepspeed, sources, cpu.machine_of(target.cpu_level)):
            return obstacle
        if any(mentions(self._deepspeed, source.files, *SUFFIX_WORDS) for source in sources):
            return Curable("its code depends on whether a job's arch has a suffix, as 9.0a does; upgrade dsprebuild")
        reads_bf16 = any(mentions(self._deepspeed, source.files, *BF16_WORDS) for source in sources)
        cxx_flags, nvcc_flags = (
            for_compiling(given, host, target.cpu_level, reads_bf16=reads_bf16) for given in (host, device)
        )
        link_flags = for_linking(self._words(found["ldflags"]))
        for flag in (*cxx_flags, *nvcc_flags, *link_flags):
            if re.search(r"(^|=)native\b", flag):
                return Curable(f"its flag {flag} would tie the binary to the build host; upgrade dsprebuild")
        return Recipe(
            op=op,
            builder=found["builder"],
            builder_files=tuple(map(self._inside, found["builder_files"])),
            loads_first=tuple(found["loads_first"]),
            sources=sources,
            cxx_flags=cxx_flags,
            nvcc_flags=nvcc_flags if any(source.is_cuda for source in sources) else (),
            link_flags=link_flags,
            cpu_level=cpu.required_level(target.cpu_level, cxx_flags) if cpu.is_native([*host, *device]) else None,
            mends=self._mends(sources, cpu.machine_of(target.cpu_level).name),
        )

    def _mends(self, sources: Sequence[Source], machine: str) -> tuple[Defect, ...]:
        """Return the defects that the sources have. A fork that has changed the faulty lines is built as it is."""
        files = {file: (self._deepspeed / file).read_bytes() for source in sources for file in source.files}
        return tuple(defect for defect in DEFECTS if defect.concerns(files, machine) and defect.is_in(files))

    def _named(self, text: str) -> str:
        return self._roots.sub(lambda root: self._names[root[0]], text)

    def _words(self, fragments: list[str]) -> list[str]:
        return [word for fragment in fragments for word in shlex.split(self._named(fragment))]

    def _inside(self, path: str) -> str:
        return removeprefix(posixpath.normpath(self._named(path)), "deepspeed/")


def _plain(message: str) -> str:
    """Return DeepSpeed's reason, without the sentence that it wraps every reason in."""
    reason = re.sub(r"^Unable to JIT load .*? issue\. ", "", " ".join(message.split()))
    return "DeepSpeed finds it incompatible with this environment" if reason == "None" else reason.rstrip(".")


def cpu_levels_assumed(flags: Sequence[str]) -> list[int]:
    """Return the levels that DeepSpeed's SIMD macros need. If the target lacks one, the real CPU was read."""
    return [_SIMD_LEVELS[flag] for flag in flags if flag in _SIMD_LEVELS]


def for_compiling(flags: Sequence[str], host_flags: Sequence[str], level: int, *, reads_bf16: bool) -> Flags:
    """Return the flags for g++ or nvcc. `host_flags` are those for g++, of which torch's come first."""
    kept = [flag for flag in flags if flag == "-lineinfo" or not _NOT_FOR_COMPILING.fullmatch(flag)]
    # DeepSpeed's -std would override torch's, also where torch's headers need the newer one.
    standards = [_standard(host_flags)[0], *_standard(flags)]
    kept.append(f"-std=c++{max(standards)}")
    # An op that never reads the bf16 switch has one recipe for GPUs on both sides of 8.0.
    if not reads_bf16:
        kept = [flag for flag in kept if not _BF16_SWITCH.fullmatch(flag)]
    return tuple(cpu.for_level(flag, level) for flag in kept)


def for_linking(flags: Iterable[str]) -> Flags:
    return tuple(flag for flag in dict.fromkeys(flags) if not _NOT_FOR_LINKING.fullmatch(flag))


def _standard(flags: Sequence[str]) -> list[int]:
    return [int(found[1]) for flag in flags if (found := re.fullmatch(r"-std=c\+\+(\d\d)", flag))]


def facts_of_torch(environment: Environment) -> dict[str, object]:
    """Return what `torch.utils.cpp_extension` asks torch's binaries for, since they cannot be imported here."""
    with elf.mapped(environment.torch / "lib/libtorch_python.so") as image:
        tag = _PYBIND_TAG.search(image)
        words = [word.decode() for word in tag.groups()] if tag else [None] * 3
    names = ("_PYBIND11_COMPILER_TYPE", "_PYBIND11_STDLIB", "_PYBIND11_BUILD_ABI")
    constants = {**dict(zip(names, words)), "_GLIBCXX_USE_CXX11_ABI": environment.cxx11_abi}
    return {"folder": str(environment.torch), "constants": constants, "path": list(map(str, environment.path))}
