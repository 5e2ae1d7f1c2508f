"""The change that we make to `torch.utils.cpp_extension`, in memory, as soon as that module has run.

`load` and `load_inline` are the seam, because both write to torch's build folder before they meet further down.
"""

from __future__ import annotations

import functools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..loading import GetLoader

IS_DEFERRED = True


def apply(name: str, module: Any, get_loader: GetLoader) -> None:
    for function in ("load", "load_inline"):
        if hasattr(module, function):
            setattr(module, function, _prebuilt_first(getattr(module, function), module, get_loader))


def _prebuilt_first(stock: Callable[..., Any], cpp_extension: Any, get_loader: GetLoader) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        from .serving import serve

        return serve(functools.partial(stock, *args, **kwargs), cpp_extension, get_loader)

    return wrapper
