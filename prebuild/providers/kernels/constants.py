"""Finds the constants that a kernel reads from outside its own source.

Triton's key leaves some out: all global values up to 3.4, and always a function's default arguments and whatever is
read as `module.NAME`. Its users get over that by emptying its cache, which would not help against a pack. So an
entry's name also has a digest of these values. What a plain Python function adds to a kernel can't be told.
"""

from __future__ import annotations

import ast
import inspect
import os
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from ...model.document import fingerprint

_PRECISION = "TRITON_F32_DEFAULT"  # It decides how `tl.dot` rounds, and older Tritons leave it out of their key.
_UNKNOWN = object()
_TRITONS = re.compile(r"triton(\.|$)")  # Triton's key has its own code.
_INDUCTORS_HELPERS = "torch._inductor.runtime.triton_helpers"  # A pack is for one build of torch.


def digest_of_constants(holder: Any) -> str:
    """`holder` is an autotuner, or the source that Triton is to compile. A file's path reads no constants."""
    kernel = getattr(holder, "fn", None)
    while kernel is not None and not _is_kernel(kernel):
        kernel = kernel.fn
    arguments = getattr(holder, "constants", {})
    values = [os.environ.get(_PRECISION), kernel, *(arguments[name] for name in sorted(arguments, key=str))]
    return fingerprint([re.sub(r" at 0x[0-9a-f]+", "", line) for line in _described(values, {})], 12)


def _described(value: Any, seen: dict[int, tuple[int, Any]]) -> Iterator[str]:
    """Yield lines that differ if the value does. `seen` numbers the functions and objects that were described."""
    value = _unwrapped(value)
    if isinstance(value, ModuleType):
        return
    if id(value) in seen:
        yield f"again {seen[id(value)][0]}"
        return
    label, parts = _label_and_parts(value)
    if parts and hasattr(value, "__dict__"):
        seen[id(value)] = len(seen), value
    yield f"{len(parts)} {label}"
    for part in parts:
        yield from _described(part, seen)


def _label_and_parts(value: Any) -> tuple[str, list[Any]]:
    if hasattr(value, "__func__") and hasattr(value, "__self__"):
        return "method", [value.__func__, value.__self__]
    if _TRITONS.match(str(getattr(value, "__module__", ""))):
        return repr(value), []
    if isinstance(value, FunctionType) and value.__module__ != _INDUCTORS_HELPERS:
        raise ValueError(f"{value.__name__} runs while Triton compiles, and may read anything")
    if _is_kernel(value):
        return value.src, _values_read_by(value)
    if isinstance(value, (list, tuple, dict)):
        return type(value).__name__, list(value.items() if isinstance(value, dict) else value)
    if isinstance(value, (set, frozenset)):
        return "set", sorted(value, key=repr)
    owners = value.__mro__ if isinstance(value, type) else (value,)
    fields = [field for owner in owners for field in getattr(owner, "__dict__", {}).items()]
    return repr(value), [field for field in fields if not field[0].startswith("_")]


def _values_read_by(kernel: Any) -> list[Any]:
    """Return what the global names in a function stand for, in the order of its source."""
    [definition] = kernel.parse().body
    outer = {**kernel.fn.__globals__, **inspect.getclosurevars(kernel.fn).nonlocals}
    # Unlike Python, Triton reads a global constant until the function has assigned to that name.
    assigned = set(kernel.fn.__code__.co_varnames).difference(outer.get("__annotations__", ()))
    own = [*inspect.signature(kernel.fn).parameters, *(name for name in assigned if not _is_constexpr(outer.get(name)))]
    inner = {**outer, **dict.fromkeys(own, _UNKNOWN)}
    defaults = filter(None, [*definition.args.defaults, *definition.args.kw_defaults])
    values = [value for default in defaults for value in _values_in(default, outer)]
    return values + [value for statement in definition.body for value in _values_in(statement, inner)]


def _values_in(node: ast.AST, scope: dict[str, Any]) -> Iterator[Any]:
    if (value := _value_of(node, scope)) is not _UNKNOWN:
        yield value
        return
    for child in ast.iter_child_nodes(node):
        yield from _values_in(child, scope)


def _value_of(node: ast.AST, scope: dict[str, Any]) -> Any:
    """Return what a name or a dotted one stands for. A built-in method, such as a table's `get`, tells nothing."""
    if isinstance(node, ast.Name):
        return scope.get(node.id, _UNKNOWN)
    if isinstance(node, ast.Attribute) and (owner := _value_of(node.value, scope)) is not _UNKNOWN:
        value = getattr(_unwrapped(owner), node.attr, _UNKNOWN)
        return _UNKNOWN if inspect.isbuiltin(value) else value
    return _UNKNOWN


def _unwrapped(value: Any) -> Any:
    return _unwrapped(value.value) if _is_constexpr(value) else value


def _is_constexpr(value: object) -> bool:
    return type(value).__name__ == "constexpr"


def _is_kernel(value: object) -> bool:
    return any(each.__name__ in ("JITFunction", "JITCallable") for each in type(value).__mro__)
