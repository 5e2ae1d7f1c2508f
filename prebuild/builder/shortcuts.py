"""Nearly all of a compile goes on torch's headers, so the builder first tries to read fewer of them, and less often.

A shortcut is taken only where the source's text shows no way for it to change a meaning. What it breaks all the
same fails to compile, and is then compiled the plain way.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..model.recipe import Source
from ..providers.sources import text_of

_TYPES = "#include <torch/types.h>\n"  # An older torch/fft.h relies on one of the others to include this.
# These headers of torch's C++ frontend are for writing models, which ops don't do.
_WITHOUT_FRONTEND = {f"torch/{name}.h": _TYPES for name in ("autograd", "data", "jit", "nn", "optim", "serialize")}
# Most ops use tensors and pybind11 alone, and none of ATen's functions, the dispatcher or autograd.
_TENSORS_ONLY = {
    **_WITHOUT_FRONTEND,
    "torch/all.h": f"{_TYPES}#include <torch/version.h>\n",
    "torch/python.h": f"{_TYPES}#include <torch/csrc/utils/pybind.h>\n",
    "torch/library.h": "",
    "torch/csrc/autograd/variable.h": "",
    "torch/csrc/autograd/generated/variable_factories.h": "",
}
_PLAIN_NAMES = re.compile(
    r"k[A-Z]\w*|Tensor(Options)?|Device(Type)?|Scalar(Type)?|Type|Half|BFloat16|IntArrayRef|MemoryFormat"
    r"|typeMetaToScalarType|elementSize|acc_type|cuda"
)
_NEEDS_MORE = re.compile(
    r"""
      \bnamespace\s+torch\b | \bTORCH_LIBRARY | \btorch\s*::\s*cuda\b
    # A test of a macro that a left-out header defines would take the other branch.
    | \#\s*(el)?if(.|\\\n)*?\b(AT|ATEN|C10|CAFFE2|THP|TORCH)_(?!VERSION|CHECK\b|EXTENSION_NAME)
    """,
    re.VERBOSE,
)
_GUARD = re.compile(r"#\s*pragma\s+once|#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b")
_OVERLOADED_ELSEWHERE = ("std", "std_mean", "var", "var_mean")  # ATen/Functions.h adds overloads to their own headers'.


def stand_ins(root: Path, sources: Iterable[Source], torch: Path) -> dict[str, str]:
    """Return the text of each header that is to take the place of one of torch's.

    `torch::empty` is not `at::empty`, though it would fall back on it. So a file that names such a function through
    `torch::` keeps all of ATen and autograd.
    """
    text = _text(root, sources)
    headers = ["Config", "core/Tensor", "Dispatch"]
    if re.search(r"device_of|DeviceGuard", text):
        headers.append("DeviceGuard")
    for namespace, name in sorted(set(re.findall(r"\b(at|torch)\s*::\s*(\w+)", text))):
        if _PLAIN_NAMES.fullmatch(name):
            continue
        if namespace != "at" or name in _OVERLOADED_ELSEWHERE or not (torch / f"include/ATen/ops/{name}.h").is_file():
            return _WITHOUT_FRONTEND
        headers.append(f"ops/{name}")
    if _NEEDS_MORE.search(text):
        return _WITHOUT_FRONTEND
    return {**_TENSORS_ONLY, "ATen/ATen.h": "".join(f"#include <ATen/{header}.h>\n" for header in headers)}


def units(root: Path, sources: Sequence[Source]) -> list[list[Source]]:
    """Group an op's files into units, each of which reads torch's headers and compiles pybind11 only once."""
    groups: list[list[Source]] = []
    for source in sorted(sources, key=lambda source: len(_namespaces(root, [source]))):
        if group := next((group for group in groups if _may_follow(root, group, source)), None):
            group.append(source)
        else:
            groups.append([source])
    return groups


def prelude(root: Path, unit: Sequence[Source]) -> str:
    """Return the text that is read ahead of a unit's last source. Its paths start with the name of `root`.

    Some headers have no include guard. gcc's `#import` of a file that it has read already acts as one.
    """
    lines = []
    for number, source in enumerate(unit[:-1], 1):
        shared = {file for later in unit[number:] for file in later.files}.intersection(source.files)
        unguarded = [file for file in sorted(shared) if not _GUARD.search(text_of(root / file))]
        lines += [f'#include "{root.name}/{source.path}"', *(f'#import "{root.name}/{file}"' for file in unguarded)]
    return "".join(f"{line}\n" for line in lines)


def _may_follow(root: Path, earlier: Sequence[Source], source: Source) -> bool:
    """No macro, static name or `using namespace` of one file may reach another, whose meaning it could change."""
    if not all(each.starts_with_torch and not each.is_cuda for each in (*earlier, source)):
        return False
    own_names = _private_names(text_of(root / source.path))
    unseen_files = {file for each in earlier for file in each.files}.difference(source.files)
    unseen_names = {name for file in unseen_files for name in _private_names(text_of(root / file))}
    return (
        _namespaces(root, earlier) <= _namespaces(root, [source])
        and unseen_names.isdisjoint(re.findall(r"\w+", _text(root, [source])))
        and own_names.isdisjoint(re.findall(r"\w+", _text(root, earlier)))
    )


def _text(root: Path, sources: Iterable[Source]) -> str:
    """Return the sources and their headers, less the lines that are only a comment."""
    return re.sub(r"(?m)^[ \t]*//.*", "", "\n".join(text_of(root / file) for each in sources for file in each.files))


def _private_names(text: str) -> set[str]:
    macros = re.findall(r"(?m)^[ \t]*#[ \t]*(?:define|undef)[ \t]+(\w+)", text)
    return {*macros, *re.findall(r"(?m)^static\b[^=(;\[]*?(\w+)\s*[=(;\[]", text)}


def _namespaces(root: Path, sources: Iterable[Source]) -> set[str]:
    """A namespace of literals only adds suffixes, so it does not count."""
    names = re.findall(r"(?m)^using\s+namespace\s+([\w:]+)", _text(root, sources))
    return {name for name in names if not name.endswith("literals")}
