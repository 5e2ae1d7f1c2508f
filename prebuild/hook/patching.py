"""Applying a provider's patch to a module, in memory, as soon as that module has run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..load.loader import Loader


def patched_spec(
    provider: str, name: str, path: Sequence[str] | None, target: ModuleType | None, after: object
) -> ModuleSpec | None:
    """Return the spec that the remaining finders give, with the patch to follow the module's own code."""
    finders = sys.meta_path[[*sys.meta_path].index(after) + 1 :]  # type: ignore[arg-type]
    specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
    spec, patch = next(filter(None, specs), None), import_module(f"..providers.{provider}.patch", __package__)

    def get_loader(is_loading: bool = False) -> Loader | None:
        from .activation import loader_for

        return loader_for(provider, is_loading)

    if spec and spec.loader and spec.origin and (patch.IS_DEFERRED or _is_wanted(provider, patch, name, spec.origin)):
        run = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            patch.apply(name, module, get_loader)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
    return spec


def _is_wanted(provider: str, patch: ModuleType, name: str, origin: str) -> bool:
    if not patch.applies(name, origin):
        return False
    from .activation import is_wanted

    return is_wanted(provider)
