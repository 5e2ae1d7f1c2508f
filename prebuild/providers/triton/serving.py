"""This module answers Triton's requests for a C module, inside a running job."""

from __future__ import annotations

import ctypes
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ...model.selection import OpRequest
from ..loading import OpLoader, import_binary
from .provider import HELPER, HELPER_MODULE, LAUNCHER_MODULE, Triton

_DRIVER = "libcuda.so.1"


def _compile_module(stock: partial[Any], loader: OpLoader) -> Any:
    """From Triton 3.0, one function compiles a source and imports the result."""
    try:
        arguments = _arguments(stock)
        name = arguments["name"]
        source = arguments["src"] if "src" in arguments else Path(arguments["src_path"]).read_text()
    except (TypeError, KeyError, OSError):  # A later release or a fork may have other arguments.
        name = ""
    if not name:
        return stock()
    folders = arguments.get("include_dirs") or stock.func.__globals__.get("include_dir") or ()  # The latter up to 3.3.
    knobs = getattr(sys.modules.get("triton.knobs"), "build", None)
    is_usual = (
        not arguments.get("ccflags")
        and set(arguments.get("libraries") or ()) <= {"cuda", _DRIVER}
        and not getattr(knobs, "impl", None)  # The user's own function compiles in Triton's place.
        and _triton(loader).finds_usual_header(folders)
    )
    return _serve(name, source, partial(import_binary, name), stock, loader) if is_usual else stock()


def _make_stub(stock: partial[Any], loader: OpLoader) -> Any:
    """Triton 2 asks for the path of a launcher, and imports it later."""
    generate, arguments = stock.func.__globals__["generate_launcher"], _arguments(stock)
    source = generate(*(arguments[name] for name in inspect.signature(generate).parameters))
    return _serve(LAUNCHER_MODULE, source, str, stock, loader)


class _CacheManager:
    """Triton 2 asks its cache for the path of the helper. Any other question goes to the real cache."""

    def __init__(self, stock: partial[Any], loader: OpLoader) -> None:
        self._stock, self._loader = stock, loader

    def get_file(self, filename: str) -> Any:
        def stock() -> Any:
            return self._stock().get_file(filename)

        return _serve(HELPER_MODULE, None, str, stock, self._loader) if filename == f"{HELPER_MODULE}.so" else stock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock(), name)


SEAMS: dict[str, Callable[[partial[Any], OpLoader], Any]] = {
    "compile_module_from_src": _compile_module,
    "compile_module_from_file": _compile_module,
    "make_stub": _make_stub,
    "get_cache_manager": _CacheManager,
}


def _arguments(call: partial[Any]) -> dict[str, Any]:
    return inspect.signature(call.func).bind(*call.args, **call.keywords).arguments


def _triton(loader: OpLoader) -> Triton:
    triton = loader.provider
    assert isinstance(triton, Triton)
    return triton


def _serve(
    name: str, source: str | None, open_binary: Callable[[Path], Any], stock: Callable[[], Any], loader: OpLoader
) -> Any:
    def with_driver(binary: Path) -> Any:
        ctypes.CDLL(_DRIVER, os.RTLD_GLOBAL)  # The module is built on hosts with no driver, so it does not link it.
        return open_binary(binary)

    triton = _triton(loader)
    if loader.node.environment.accelerator_for(loader.provider.kind) != "cuda":
        return stock()
    if name == HELPER_MODULE and source in (None, triton.helper_source()):
        return loader.serve(OpRequest(HELPER, "cuda"), with_driver, stock)
    if name == LAUNCHER_MODULE and source:
        return loader.serve(OpRequest(triton.launcher_op(source), "cuda"), with_driver, stock, call={"source": source})
    return stock()
