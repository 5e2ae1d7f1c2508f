"""We make these changes to the flags of DeepSpeed's JIT build, each for the reason that is given with it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from ...model.cpu import march_of
from ...model.recipe import Flags

_NATIVE = re.compile(r"-m(?:arch|cpu)=native(?=,|$)")  # nvcc passes these on inside a flag of its own.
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


def depends_on_cpu(flags: Sequence[str]) -> bool:
    return any(map(_NATIVE.search, flags))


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
    # A binary for the build host's CPU dies on an older one.
    kept = [_NATIVE.sub(f"-march={march_of(level)}", flag) for flag in kept]
    return tuple(flag.replace("-mtune=native", "-mtune=generic") for flag in kept)


def for_linking(flags: Iterable[str]) -> Flags:
    return tuple(flag for flag in dict.fromkeys(flags) if not _NOT_FOR_LINKING.fullmatch(flag))


def _standard(flags: Sequence[str]) -> list[int]:
    return [int(found[1]) for flag in flags if (found := re.fullmatch(r"-std=c\+\+(\d\d)", flag))]
