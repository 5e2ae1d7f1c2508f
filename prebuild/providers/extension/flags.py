"""This module sorts a call's flags into what names a place, what names hardware, and what stays as it is.

Places differ between installs and hardware between nodes, so neither may be part of an extension's identity.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from ...model.gpu import Arch
from ..loading import Unservable

FORCED_HEADER = "-include"
SEARCH_ORDER = ("-iquote", "-I", "-isystem", "-idirafter")
_SYNONYMS = {"--include-path": "-I", "--system-include": "-isystem", "--pre-include": FORCED_HEADER}
_PLACES = (*SEARCH_ORDER, FORCED_HEADER, "-L")
_GPU_OPTIONS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
_HOST_OPTIONS = ("-ccbin", "--compiler-bindir", "--threads", "-t")  # These describe the host that compiles.
_JOINED = re.compile(r"(-iquote|-isystem|-idirafter|-I|-L)=?(.+)|(--?[a-z-]+)=(.+)|(-t)(\d+)")

_NOT_FOR_LINKING = re.compile(
    r"""
      -Wl,-?-rpath[,=].*      # a path on the build host
    | -fopenmp | -lgomp       # would need the system's libgomp, and torch has loaded its own already
    | -l(c|m|stdc\+\+|gcc_s)  # g++ links these by itself
    """,
    re.VERBOSE,
)

NATIVE = re.compile(r"-m(?:arch|cpu)=native\b")
_LEVEL_OF_FLAG = {
    f"-m{name}": level
    for level, names in {
        1: "64 mmx sse sse2 fpmath=sse arch=x86-64",
        2: "sse3 ssse3 sse4 sse4.1 sse4.2 popcnt cx16 arch=x86-64-v2 arch=nehalem arch=core2",
        3: "avx avx2 fma f16c bmi bmi2 lzcnt movbe xsave arch=x86-64-v3 arch=haswell arch=core-avx2",
        4: "avx512f avx512bw avx512cd avx512dq avx512vl arch=x86-64-v4 arch=skylake-avx512",
    }.items()
    for name in names.split()
}
_HARMLESS_FOR_CPUS = re.compile(r"-m(no-|tune=|prefer-|cmodel=|tls-|axrregcount|(arch|cpu)=native).*")


def split_flags(fragments: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each option that this module knows with its value, and every other word with an empty option."""
    line = " ".join(fragments)  # torch joins them so, and hands the line to a shell.
    if re.search(r"[$`]", line):
        raise Unservable("its flags are expanded by a shell")
    try:
        words = iter(shlex.split(line))
    except ValueError:
        raise Unservable("its flags have an unclosed quote") from None
    known = (*_PLACES, *_GPU_OPTIONS, *_HOST_OPTIONS)
    for word in words:
        joined = _JOINED.fullmatch(word)
        option, value = filter(None, joined.groups()) if joined else (word, "")
        if (option := _SYNONYMS.get(option, option)) in known:
            yield option, value or next(words, "")
        else:
            yield "", word


def plain_flags(flags: Sequence[tuple[str, str]]) -> list[str]:
    """Return the words that name neither a place nor a GPU."""
    words = [word for option, word in flags if not option]
    for previous, word in zip(["", *words], words):
        names_file = "/" in word or word.startswith("@") or re.search(r"\.(a|o|so|map|lds?)$", word)
        if names_file and not word.startswith("-D") and previous != "-D":
            raise Unservable(f"its flag {word} names a file, whose changes would go unnoticed")
    return words


def link_flags(flags: Sequence[tuple[str, str]]) -> list[str]:
    return plain_flags([(option, word) for option, word in flags if not _NOT_FOR_LINKING.fullmatch(word)])


def places_in(flags: Sequence[tuple[str, str]], folder: str) -> list[tuple[str, str]]:
    """Return the options that name a folder or a header. torch runs its compilers in `folder`."""
    return [(option, os.path.normpath(os.path.join(folder, value))) for option, value in flags if option in _PLACES]


def archs_in(flags: Sequence[tuple[str, str]]) -> list[Arch]:
    """Return the GPU archs that the flags ask for."""
    text = " ".join(value for option, value in flags if option in _GPU_OPTIONS)
    found = re.findall(r"(?:sm|compute)_(\d\d?)(\d)(a?)", text)
    return sorted({Arch(int(major), int(minor), suffix) for major, minor, suffix in found})


def cpu_level_needed(words: Iterable[str]) -> int:
    """Return the lowest CPU level that has all the instructions which the flags switch on, or 0 if none does so."""
    levels = [0]
    for flag in (flag for word in words for flag in re.findall(r"(?:^|(?<=[,= '\"]))-m[\w.=+-]+", word)):
        if flag in _LEVEL_OF_FLAG:
            levels.append(_LEVEL_OF_FLAG[flag])
        elif not _HARMLESS_FOR_CPUS.fullmatch(flag):
            raise Unservable(f"no CPU level stands for its flag {flag}, so a node could not tell whether it fits")
    return max(levels) if max(levels) > 1 else 0
