"""Applying a provider's patch to a module, in memory, as soon as that module has run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from .loader import is_wanted, loader


def patched_spec(
    provider: str, name: str, path: Sequence[str] | None, target: ModuleType | None, after: object
) -> ModuleSpec | None:
    """Return the spec that the remaining finders give, with the patch to follow the module's own code."""
    finders = sys.meta_path[[*sys.meta_path].index(after) + 1 :]  # type: ignore[arg-type]
    specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
    spec, patch = next(filter(None, specs), None), import_module(f"..providers.{provider}.patch", __package__)
    if spec and spec.loader and spec.origin and patch.applies(name, spec.origin) and is_wanted():
        run = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            patch.apply(name, module, loader)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
    return spec
