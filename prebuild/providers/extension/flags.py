"""This module reads a call's flags: which of them name a folder, which name hardware, and which can't be served.

The compilers get all other flags as the job wrote them.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

from ...accelerators.arch import Arch, each_once
from ..loading import Unservable

_GPU_OPTIONS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
_HOST_OPTIONS = ("-ccbin", "--compiler-bindir", "--threads", "-t")  # These describe the host that compiles.
_JOINED = r"(--?[a-z-]+)=(.+)|(-t)(\d+)"
_GPU_CODE = r"(sm|compute)_(\d\d?)(\d)([af]?)\b"

# An absolute path, alone or joined to its option. With a comma or a colon, it could be a list.
_PATH = re.compile(
    r"(|-I|-L|-iquote|-isystem=?|-idirafter|--include-path=|--system-include=|-Wl,-?-rpath[,=])(/[^,:]*)"
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(\\.|[^"\\])*\"""")
_FOR_A_SHELL = re.compile(r"[;&|<>(){}*?]|(^|\s)[~#]")
# These bring in flags or programs that we can't see, or make the binary write to the place where it was built.
_OPAQUE = re.compile(
    r"(^|,)@|(^|[,=])(--?specs|--options-file|-optf|-B(/|\.|$)|--sysroot|-isysroot|-wrapper|-fplugin"
    r"|--?coverage|-fprofile|-fauto-profile|-ftest-coverage|-gsplit-dwarf)"
)
_OPENMP = ("-fopenmp", "-lgomp")

_LEVEL_OF_FLAG = {
    f"-m{name}": level
    for level, names in {
        1: "64 mmx sse sse2 fpmath=sse arch=x86-64 arch=armv8-a",
        2: "sse3 ssse3 sse4 sse4.1 sse4.2 popcnt cx16 arch=x86-64-v2 arch=nehalem arch=core2 arch=nocona",
        3: "avx avx2 fma f16c bmi bmi2 lzcnt movbe xsave arch=x86-64-v3 arch=haswell arch=core-avx2",
        4: "avx512f avx512bw avx512cd avx512dq avx512vl arch=x86-64-v4 arch=skylake-avx512",
    }.items()
    for name in names.split()
}
_HARMLESS_FOR_CPUS = r"-m(no-|tune=|prefer-|cmodel=|tls-|axrregcount|branch-protection|(arch|cpu)=native$).*"


def words_of(fragments: Iterable[str]) -> list[str]:
    """Return the words that a compiler gets. torch joins the fragments, and hands the line to a shell."""
    line = " ".join(fragment.strip() for fragment in fragments)
    try:
        words = shlex.split(line)
    except ValueError:
        raise Unservable("its flags have an unclosed quote") from None
    if re.search(r"[$`\n]", line) or _FOR_A_SHELL.search(_QUOTED.sub("x", line)):
        raise Unservable("its flags are expanded by a shell")
    for word in filter(_OPAQUE.search, words):
        raise Unservable(f"its flag {word} has effects that can't be followed")
    return words


def link_words(words: Iterable[str]) -> list[str]:
    """Leave out the system's libgomp, which nodes may lack. torch's own comes first in the process in any case."""
    return [word for word in words if word not in _OPENMP]


def split_nvcc(words: Iterable[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the words that name neither the host nor a GPU, and each option that names a GPU with its value."""
    plain, gpu_options, rest = [], [], iter(words)
    for word in rest:
        joined = re.fullmatch(_JOINED, word)
        option, value = filter(None, joined.groups()) if joined else (word, "")
        if option in _GPU_OPTIONS:
            gpu_options.append((option, value or next(rest, "")))
        elif option not in _HOST_OPTIONS:
            plain.append(word)
        elif not value:
            next(rest, "")
    return plain, gpu_options


def archs_in(gpu_options: Sequence[tuple[str, str]]) -> list[Arch]:
    """Return the archs that nvcc's options ask for. `-arch=native` names none."""
    separate = [value for option, value in gpu_options if option not in _GPU_OPTIONS[:2] and value != "native"]
    clauses = [value for option, value in gpu_options if option in _GPU_OPTIONS[:2]]
    if any(option in _GPU_OPTIONS[4:] for option, _ in gpu_options):
        clauses.append(",".join(separate))
    else:
        clauses += [f"{value},{value.replace('sm_', 'compute_')}" for value in separate]  # nvcc adds the PTX.
    archs = set()
    for clause in clauses:
        found = re.findall(_GPU_CODE, clause)
        if len({tuple(each[1:3]) for each in found}) != 1:
            raise Unservable(f"its flags ask for GPU code ({clause}) that is not for exactly one arch")
        _, major, minor, suffix = found[0]
        archs.add(Arch(int(major), int(minor), suffix, ptx=any(kind == "compute" for kind, *_ in found[1:])))
    return list(each_once(archs))


def split_path(word: str) -> tuple[str, str]:
    """Return a word's option and the absolute path that follows it, or the word and nothing."""
    found = _PATH.fullmatch(word)
    return (found[1], found[2]) if found else (word, "")


def cpu_level_needed(words: Iterable[str]) -> int:
    """Return the lowest CPU level that has all the instructions which the flags switch on, or 0 if none does so."""
    levels = [0]
    for flag in (flag for word in words for flag in re.findall(r"(?:^|(?<=[,= '\"]))-m[\w.=+-]+", word)):
        if flag in _LEVEL_OF_FLAG:
            levels.append(_LEVEL_OF_FLAG[flag])
        elif not re.fullmatch(_HARMLESS_FOR_CPUS, flag):
            raise Unservable(f"no CPU level stands for its flag {flag}, so a node could not tell whether it fits")
    return max(levels) if max(levels) > 1 else 0
