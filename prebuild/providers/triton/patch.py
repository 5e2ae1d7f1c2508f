"""The changes that we make to Triton, in memory, as soon as its modules have run.

Each comes before Triton opens its own cache, so a job that is served needs no writable home for these modules.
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
    def replace(names: dict[str, Any], function: str) -> None:
        if function in names:
            names[function] = _prebuilt_first(function, names[function], get_loader)

    if name == "triton.backends":
        # Up to 3.2 the driver's module is run without being imported, so only its functions lead to it.
        driver = getattr(getattr(module, "backends", {}).get("nvidia"), "driver", None)
        for function in ("compile_module_from_src", "compile_module_from_file"):
            replace(getattr(getattr(driver, "__init__", None), "__globals__", {}), function)
    elif name == "triton.compiler.make_launcher":
        replace(vars(module), "make_stub")
    elif hasattr(module, "CudaUtils"):
        replace(vars(module), "get_cache_manager")


def _prebuilt_first(function: str, stock: Callable[..., Any], get_loader: GetLoader) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        from .serving import SEAMS

        call = functools.partial(stock, *args, **kwargs)
        loader = get_loader(is_loading=True)
        return SEAMS[function](call, loader) if loader else call()

    return wrapper
