"""This module answers one call of `load` or `load_inline`, inside a running job."""

from __future__ import annotations

import inspect
import os
import sys
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

from ...backports import cache
from ...lazy import NamedTuple
from ...model.selection import OpRequest
from ..loading import GetLoader, Unservable, import_binary, own_compile
from .call import MODULE, Call, Torch
from .extension import Extension


class _Load(NamedTuple):
    extension: Extension  # under the name that the job gave
    version: int


_last_loads: dict[str, _Load] = {}


def serve(stock: partial[Any], cpp_extension: Any, get_loader: GetLoader) -> Any:
    """`stock` is the job's call, as torch itself would run it."""
    if own_compile.is_running or not (loader := get_loader(is_loading=True)):
        return stock()
    try:
        bound = inspect.signature(stock.func).bind(*stock.args, **stock.keywords)  # Releases differ in the order.
    except TypeError:
        return stock()  # torch says what is wrong with the call.
    bound.apply_defaults()
    name, accelerator = bound.arguments["name"], loader.node.environment.accelerator_for(loader.provider.kind)
    versions = cpp_extension.JIT_EXTENSION_VERSIONER
    try:
        load = _next_load(_read(bound.arguments, cpp_extension), versions.get_version(name))
        call = load.extension.call
        if call.with_cuda and accelerator != "cuda":
            raise Unservable("it uses CUDA, and this torch has no CUDA 11 or newer")
        extension = Extension(call._replace(name=f"{name}_v{load.version}")) if load.version else load.extension
    except Unservable as reason:
        loader.pass_over(name, str(reason))
    else:

        def open_binary(binary: Path) -> Any:
            from torch.utils._cpp_extension_versioner import Entry

            if call.kind == MODULE:
                result = import_binary(extension.call.name, binary)
            else:
                result = cpp_extension._import_module_from_library(binary.stem, str(binary.parent), False)
            versions.entries[name] = Entry(load.version, extension.digest)  # What torch compiles next gets another.
            return result

        _last_loads[name] = load
        request = OpRequest(extension.op, accelerator, extension.builder, extension)
        return loader.serve(request, open_binary, stock, call=extension.call._asdict())
    return stock()  # Out here, an error of torch's does not show ours as its context.


def _next_load(extension: Extension, last_version: int | None) -> _Load:
    """A name that comes again with other sources or flags becomes NAME_v1, and so on, as it does in torch."""
    if last_version is None:
        return _Load(extension, 0)
    is_repeat = _last_loads.get(extension.call.name) == (extension, last_version)
    return _Load(extension, last_version if is_repeat else last_version + 1)


def _read(arguments: dict[str, Any], cpp_extension: Any) -> Extension:
    try:
        torch = Torch(
            folder=os.path.dirname(os.path.dirname(cpp_extension.__file__)),
            python_headers=sysconfig.get_path("include", "posix_prefix"),
            build_folder=os.path.join(_build_root(cpp_extension), arguments["name"]),
            toolkits=[os.path.abspath(home) for home in (cpp_extension.CUDA_HOME, cpp_extension.CUDNN_HOME) if home],
            yields_to_flags=_yields_to_flags(cpp_extension),
        )
        return Extension(Call.of(arguments, torch, os.environ))
    except (TypeError, ValueError, LookupError, AttributeError) as error:  # If the call is wrong, torch says how.
        raise Unservable(f"its arguments are not understood ({error})") from None


@cache
def _yields_to_flags(cpp_extension: Any) -> bool:
    return b"COMMON_NVCC_FLAGS + _get_cuda_arch_flags()" not in Path(cpp_extension.__file__).read_bytes()


def _build_root(cpp_extension: Any) -> str:
    """torch's own function for this would also make the folder, and a served load writes nothing."""
    cuda = cpp_extension.torch.version.cuda
    stack = f"py3{sys.version_info.minor}{sys.abiflags}_" + (f"cu{cuda.replace('.', '')}" if cuda else "cpu")
    return os.environ.get("TORCH_EXTENSIONS_DIR", os.path.join(cpp_extension.get_default_build_root(), stack))
