"""The language of the rule table: a message as its program prints it, with `{fields}` for what varies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ...accelerators import ACCELERATORS
from ...backports import zip_strict
from ...machines import MACHINES
from ...model.cpu import LEVELS_BY_NAME
from .ops import OPS
from .window import Window, squeeze


def _any_of(names: Iterable[str]) -> str:
    """Return a pattern for these names. The longest is first, so that one which starts with another matches whole."""
    return "|".join(map(re.escape, sorted(names, key=lambda name: (-len(name), name))))


_OP = f"(?P<op>{_any_of(OPS)})"
# Other projects' names may start with an op's, as fused_adam_8bit and dcn do.
_WHOLE_OP = f"(?!dcn(?!inja))(?:{_any_of(OPS)})(?!_)"
_ARCH = r"[1-9]\d?\.\d(?:[af](?![a-z]))?(?:\+PTX)?"
_LEVEL = f"(?:{_any_of(LEVELS_BY_NAME)})"
_UNSUPPORTED_MACHINES = ("ppc64le", "powerpc64le", "s390x")

# Each field is a regular expression for squeezed text. Named groups reach the rule's sentences.
# Some reach the command too, so they must never match more than a name or a number.
FIELDS = {
    "gap": r".{0,300}?",
    "path": r"(?:[^:,()]|:(?=[/\d])){0,300}?",  # A path may hold a time, or be a list of paths.
    "number": r"\d{1,6}",
    "word": r"\w{1,80}?",
    "dotted": r"[\w.]{1,80}?",
    "hash": r"[0-9a-f]{4,32}",
    "abi": r"[\w-]{1,40}",
    "colon_or_bracket": r"[:)]",
    # This is what lies between a frame's file and its function, as Python, IPython, Colab, rich and pytest write it.
    "line_in": r"(?:,line\d{1,6}|:\d{1,6}|\]\([^)]{0,80}\))?[,:]?in",
    "function": r"(?!<module>)",
    "place_in_makefile": r"(?:Makefile:\d{1,4}:)?",
    "version": r"(?P<version>\d{1,3}(?:\.\d{1,3}){1,3})",
    "op": f"(?P<op>{_WHOLE_OP})",
    "no_op": f"(?!{_WHOLE_OP})",
    "any_op": r"(?P<op>[a-z][a-z0-9_]{0,39}?)",
    "builder": f"(?P<op_sign>{_any_of(op.builder for op in OPS.values())})",
    "caller": rf"(?P<op_sign>{_any_of(each for op in OPS.values() for each in op.callers)})[\w/]{{0,99}}",
    # This matches an op that the JIT built, and one that DS_BUILD_OPS installed.
    "op_file": rf"/{_OP}(?:_op|_v\d+)?(?:\.cpython-[\w-]{{1,40}})?\.so",
    "installed_op": rf"{_OP}_op(?!_)",
    "op_module": rf"{_OP}(?:_op)?",
    "op_object": rf"(?:\[code=\d{{1,3}}\])?{_OP}(?:_impl|_frontend)?\.s?o",
    "library": r"(?P<library>lib[\w+-]{1,40}\.so[.\dt]{0,12})",
    "header": r"(?P<header>[\w/+-]{1,80}\.(?:hpp|cuh|h))",
    "cuda_header": r"(?P<header>(?:cu(?:da|blas|solver|sparse|rand|file)\w{0,20}|crt/\w{1,20})\.h"
    r"|nv/target|(?:thrust|cub|cuda/std)/[\w/]{1,40}?(?:\.h|\.cuh|(?=:)))",
    "cuda_link": r"(?P<library>-lcu(?:rand|dart|blas|sparse|solver))",
    "other_link": r"-l(?!aio|cufile)",  # Healthy runs probe for these two libraries.
    # gcc translates "fatal error", so a place in a source file and a few words count as well.
    "fatal": r"(?:error:|\.(?:h|cu|cpp):\d[^/<]{0,40}?)",
    # C files are left out: those are DeepSpeed's probes, which fail in healthy runs.
    "source_line": r"\.(?:cpp|cc|cu|cuh|hpp|h|tcc)[:(][\d:)]{0,14}",
    "compiler": r"(?:c\+\+|g\+\+|gcc)",
    "sm": r"(?P<arch>[1-9]\d{1,2}[af]?)",
    "arch": rf"(?P<arch>{_ARCH})",
    "archs": rf"(?P<arch>{_ARCH}(?:[;,]{_ARCH}){{0,20}})",
    "levels": rf"(?P<cpu>{_LEVEL}(?:,{_LEVEL}){{0,3}})",
    "accelerator": f"(?P<accelerator>{_any_of(ACCELERATORS)})",
    "any_accelerator": r"(?P<accelerator>cuda|cpu|[hnx]pu|mlu|mps|musa|sdaa|supa)",
    "machine": f"(?P<machine>{_any_of({*MACHINES, *_UNSUPPORTED_MACHINES})})",
    "python": r"(?P<python>3\.\d\d?)t?",
    "python_tag": r"(?P<python>3\d\d?)t?",
    "torch": r"(?P<torch>[1-9]\.\d\d?\.\d)",
    "cuda": r"(?P<cuda>1\d\.\d)",
    "cuda_tag": r"(?P<cuda>cu1\d\d|cpu)",
    "release": r"(?P<release>\d\.\d\d?\.\d\d?)",
    "two_digit_arch": r"(?P<arch>1\d\.\d)",
    "package": r"(?P<package>[A-Za-z0-9][\w.-]{0,60}?)",
    "package_version": r"(?P<package_version>\d{1,4}(?:\.\d{1,4}){1,3}(?:(?:a|b|rc|\.post|\.dev)\d{1,4}){0,2})",
    "pin_or_address": r"(?:==|@)",
    "build_file": r"(?:setup\.py|pyproject\.toml|PEP517)",
    "other_packages": r"(?:[\w.+-]{0,900}?\d)?",
    "in_place": r"[\d.,<>=!~*]{0,40}in(?:(?!Requirement).){0,300}?",
    "module": r"(?!deepspeed/|torch/)(?P<module>[A-Za-z_]\w{0,60})",
    "torch_symbol": r"_Z[A-Z]{0,4}(?:3c10|2at|5torch|6caffe2)",
    "site": r"(?:site|dist)",
    "dots": r"\.{3,40}",
    "gpu": r"(?P<arch>GH200|G?B[23]00|[AHPV]100|[AH]800|H200?|A[456]000|A10G?|A[34]0|L40S?|L4|T4"
    r"|RTX[2-5]0[89]0)(?!0)",
}

# No match is longer than this many bytes.
_REACH = 1000

# A message that follows one of these texts did not stop an op.
_MENTION = re.compile(
    rb"""(?: raise\w{1,40}\(f? | assert\w{1,40}isnotNone,           # A traceback shows source code.
           | compatibilitycheckfailed\((?:(?!treating).){0,300}    # DeepSpeed 0.19 and later carry on.
           | DeepSpeedwillcompile\w{1,64}\.                        # With on_miss = jit, the job carries on.
           | (?:slurm_script|\.s(?:h|batch)):line\d+:(?!\d+\Z)[\w/.]{0,100}  # The job script ran it. A pid is a crash.
        )\Z""",
    re.VERBOSE,
)


class Pattern:
    def __init__(self, template: str) -> None:
        parts = re.split(r"\{(\w+)\}", template)
        # The dot keeps a literal that begins like a rank's label from being dropped as one.
        literals = [squeeze(f".{literal}".encode())[1:] for literal in parts[::2]]
        fields = [FIELDS[name].encode() for name in parts[1::2]]
        pairs = zip_strict(literals, [*fields, b""])
        self._regex = re.compile(b"".join(re.escape(literal) + field for literal, field in pairs))
        self._anchor = max(literals, key=len)
        self._alphabet = frozenset(b"".join(literals))

    def matches(self, window: Window) -> Iterator[re.Match[bytes]]:
        """Yield the matches. Nearly all windows have none, so two cheap tests come before the regular expression."""
        text = window.squeezed
        if not self._alphabet <= window.alphabet or (first := text.find(self._anchor)) < 0:
            return
        for match in self._regex.finditer(text, max(first - _REACH, 0), text.rfind(self._anchor) + _REACH):
            if match.start() in window.body:
                yield match

    def last_place(self, window: Window) -> int:
        """Return where the message's longest literal part is last found in the window."""
        return window.squeezed.rfind(self._anchor)


def is_mention(match: re.Match[bytes]) -> bool:
    """Tell whether the log only quotes the message, or shows that the job went on after it."""
    return bool(_MENTION.search(match.string, max(match.start() - 350, 0), match.start()))
