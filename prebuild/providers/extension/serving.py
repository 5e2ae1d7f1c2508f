"""This module answers one call of `load` or `load_inline`, inside a running job."""

from __future__ import annotations

import inspect
import os
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

from ...model.selection import OpRequest
from ..loading import GetLoader, Unservable, import_binary, own_compile
from .call import MODULE, Call, Extension

# This holds each extension under the name that it has in this process, by its digest under the name that the job gave.
_loaded_as: dict[str, Extension] = {}


def serve(stock: partial[Any], cpp_extension: Any, get_loader: GetLoader) -> Any:
    """`stock` is the job's call, as torch itself would run it."""
    if own_compile.is_running or not (loader := get_loader(is_loading=True)):
        return stock()
    try:
        bound = inspect.signature(stock.func).bind(*stock.args, **stock.keywords)  # Releases differ in the order.
    except TypeError:
        return stock()  # torch says what is wrong with the call.
    bound.apply_defaults()
    name, accelerator = bound.arguments["name"], loader.node.installation.default_accelerator
    versions = cpp_extension.JIT_EXTENSION_VERSIONER
    extension: Extension | None
    try:
        extension = _read(bound.arguments, os.path.dirname(os.path.dirname(cpp_extension.__file__)))
        if extension.call.with_cuda and accelerator != "cuda":
            raise Unservable("it uses CUDA, and this torch has no CUDA 11 or newer")
        last = versions.entries.get(name)
        if last and extension.registers_its_name:
            named = extension._replace(call=extension.call._replace(name=f"{name}_v{last.version + 1}"))
            extension = _loaded_as.setdefault(extension.digest, named)
    except Unservable as reason:
        loader.pass_over(name, str(reason))
        extension = None
    if not extension:
        return stock()  # Out here, an error of torch's does not show ours as its context.

    def open_binary(binary: Path) -> Any:
        call = extension.call
        if call.kind == MODULE:
            # Python and pybind11 both remember a module by its name, so only the first may have the plain one.
            result = import_binary(f"{binary.stem}.{call.name}" if last else call.name, binary)
        else:
            result = cpp_extension._import_module_from_library(binary.stem, str(binary.parent), False)
        _take_name(versions, name, last.version + 1 if last else 0, extension.digest)
        return result

    request = OpRequest(extension.op, accelerator, extension.builder)
    result = loader.serve(request, open_binary, stock, call=extension.call._asdict())
    _loaded_as[extension.digest] = extension
    return result


def _read(arguments: dict[str, Any], torch: str) -> Extension:
    try:
        return Call.of(arguments, [f"{torch}/include", sysconfig.get_path("include", "posix_prefix")]).read()
    except (TypeError, ValueError, LookupError, AttributeError) as error:  # If the call is wrong, torch says how.
        raise Unservable(f"its arguments are not understood ({error})") from None


def _take_name(versions: Any, name: str, version: int, digest: str) -> None:
    """Tell torch that the name is in use, so that an edited source which it compiles later gets another."""
    from torch.utils._cpp_extension_versioner import Entry

    versions.entries[name] = Entry(version, digest)
