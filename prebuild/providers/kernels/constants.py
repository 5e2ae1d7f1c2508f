"""Finds the constants that a kernel reads from outside its own source.

Triton's key leaves some out: all global values up to 3.4, and any that is read as `module.NAME`. Its users get over
that by emptying its cache, which would not help against a pack. So an entry's name also has a digest of these values.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ...model.document import fingerprint


def digest_of_constants(source: Any) -> str:
    """`source` is what Triton is to compile. If that is the path of a file, it reads no constants."""
    kernel = getattr(source, "fn", None)
    used = kernel.used_global_vals if kernel and kernel.cache_key else {}  # Triton notes them as it makes that key.
    values = {f"{name}={value!r}" for (name, _), (value, _) in used.items()}
    values.update(_attributes_read(kernel, set()))
    return fingerprint(sorted(re.sub(r" at 0x[0-9a-f]+", "", value) for value in values), 12)


def _attributes_read(function: Any, seen: set[int]) -> Iterator[str]:
    """Yield the attributes of modules and classes that a kernel reads, and that the functions which it names read."""
    if not _is_kernel(function) or id(function) in seen:
        return
    seen.add(id(function))
    for node in ast.walk(function.parse()):
        value = _value_of(node, function.fn)
        if _is_kernel(value):
            yield from _attributes_read(value, seen)
        elif isinstance(node, ast.Attribute) and value is not None and not isinstance(value, ModuleType):
            yield f"{node.attr}={value!r}"


def _value_of(node: ast.AST, function: Any) -> object:
    """Return what a global name or a dotted one stands for. Triton's own modules are in its key already."""
    if isinstance(node, ast.Name) and node.id not in function.__code__.co_varnames:
        return function.__globals__.get(node.id)
    if isinstance(node, ast.Attribute) and isinstance(owner := _value_of(node.value, function), (ModuleType, type)):
        return None if owner.__name__.partition(".")[0] == "triton" else getattr(owner, node.attr, None)
    return None


def _is_kernel(value: object) -> bool:
    return any(each.__name__ in ("JITFunction", "JITCallable") for each in type(value).__mro__)
