"""Gives Triton our cache manager while it compiles a kernel or looks for an autotune result.

Whoever else asks for a manager gets Triton's own. So its C modules, which fit one host only, never pass through ours.
"""

from __future__ import annotations

import functools
import sys

from . import running

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..loading import GetLoader

IS_DEFERRED = True


def apply(name: str, module: Any, get_loader: GetLoader) -> None:
    if name == "triton.runtime.cache" and hasattr(module, "get_cache_manager"):
        module.get_cache_manager = _ours_while_running(module.get_cache_manager)
    elif name == "triton.compiler.compiler" and hasattr(module, "GPUTarget"):  # from Triton 3.0
        module.compile = _served(module.compile, get_loader)
    elif name == "torch._inductor.compile_fx":
        if details := getattr(sys.modules.get("torch._inductor.codecache"), "FxGraphHashDetails", None):
            details.__init__ = _with_revocations(details.__init__, get_loader)
    elif hasattr(getattr(module, "Autotuner", None), "check_disk_cache"):  # from Triton 3.4
        module.Autotuner.check_disk_cache = _served(module.Autotuner.check_disk_cache, get_loader)


def _ours_while_running(stock: Callable[[str], object]) -> Callable[[str], object]:
    @functools.wraps(stock)
    def get_cache_manager(key: str) -> object:
        code, make = running.get() or (None, stock)
        return make(key) if sys._getframe(1).f_code is code else stock(key)

    return get_cache_manager


def _served(stock: Callable[..., Any], get_loader: GetLoader) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not (loader := get_loader(is_loading=True)):
            return stock(*args, **kwargs)
        from .serving import SEAMS

        return SEAMS[stock.__name__](functools.partial(stock, *args, **kwargs), loader)

    return wrapper


def _with_revocations(stock: Callable[..., None], get_loader: GetLoader) -> Callable[..., None]:
    """Put the revoked packs into the key of Inductor's cached graphs, which hold cubins and don't ask Triton again."""

    @functools.wraps(stock)
    def describe(details: Any, *args: Any, **kwargs: Any) -> None:
        stock(details, *args, **kwargs)
        if "triton" in sys.modules and (loader := get_loader()) and (revoked := loader.holdings.revoked()):
            details.dsprebuild_revoked = revoked

    return describe
