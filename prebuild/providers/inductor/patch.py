"""The change that we make to torch.compile, in memory: if it finds no C++ compiler, it gets the one from `fix`."""

from __future__ import annotations

import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..loading import GetLoader

IS_DEFERRED = True


def apply(name: str, module: Any, get_loader: GetLoader) -> None:
    # torch moved the function from one of the watched modules to the other.
    if getattr(getattr(module, "cpp_compiler_search", None), "__module__", "") == name:
        module.cpp_compiler_search = _ours_last(module.cpp_compiler_search)


def _ours_last(stock: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(stock)
    def search(*args: Any, **kwargs: Any) -> str:
        try:
            return stock(*args, **kwargs)
        except (sys.modules["torch._inductor.exc"].InvalidCxxCompiler, PermissionError):
            from .serving import lend_compiler

            if compiler := lend_compiler():
                return compiler
            raise

    for method in ("cache_clear", "cache_info"):
        setattr(search, method, getattr(stock, method, None))
    return search
