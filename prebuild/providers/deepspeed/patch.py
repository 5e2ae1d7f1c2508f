"""The changes that we make to DeepSpeed's builder, in memory, as soon as its module has run.

`jit_load` is the seam: it comes after a subclass's `load` and before the checks for ninja and nvcc.
"""

from __future__ import annotations

import functools
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Callable

from ...accelerators import ACCELERATORS
from ...errors import DsprebuildError, UsageError, only_our_errors
from ...messages import say
from ...model.selection import OpRequest
from ...model.support import OLDEST_CUDA
from ...versions import parse_version
from ..loading import WAY_OUT, GetLoader, OpLoader, own_compile
from . import releases
from .provider import why_other_code

Method = Callable[..., Any]
IS_DEFERRED = False


class _Thread(threading.local):
    in_stock_code = False  # A call that we handed to DeepSpeed must not be caught again.
    has_tools = True


class _NeedsTools(Exception):
    """A probe reached for a compiler."""


_thread = _Thread()


def applies(name: str, origin: str) -> bool:
    """Other projects have an `op_builder` too, and DeepSpeed's own setup.py needs the real probes."""
    if any(_is_deepspeeds_setup(frame.f_globals.get("__file__")) for frame, _ in traceback.walk_stack(None)):
        return False
    if name.startswith("deepspeed."):
        return True
    package = find_spec("deepspeed")  # In a checkout, the top-level `op_builder` is linked into the package.
    linked = os.path.join(os.path.dirname((package and package.origin) or ""), "ops/op_builder/builder.py")
    return os.path.realpath(linked) == os.path.realpath(origin)


def apply(name: str, module: ModuleType, get_loader: GetLoader) -> None:
    patches = {"deepspeed.ops": _patch_ops, "deepspeed.env_report": _patch_report}
    patches.get(name, _patch_builder)(module, get_loader)


def _is_deepspeeds_setup(script: object) -> bool:
    folder, name = os.path.split(str(script))
    return name == "setup.py" and os.path.isdir(os.path.join(folder, "op_builder"))


def _patch_builder(module: Any, get_loader: GetLoader) -> None:
    base = getattr(module, "OpBuilder", None)
    has_methods = all(hasattr(base, name) for name in ("jit_load", "is_compatible", "has_function"))
    if base is None or not has_methods or not hasattr(module, "installed_cuda_version"):
        say("this DeepSpeed's op builder is not one that it knows, so ops will be compiled. Upgrade dsprebuild.")
        return
    base.jit_load = _prebuilt_first(base.jit_load, getattr(base, "_loaded_ops", {}), get_loader)
    # Op files bind this function by name when they are imported, which is just after this.
    module.installed_cuda_version = _needing_tools(module.installed_cuda_version)
    base.has_function = _needing_tools(base.has_function)

    def wrap_probe(kind: Any) -> None:
        if "is_compatible" in vars(kind):
            kind.is_compatible = _counting_prebuilt(kind.is_compatible, get_loader)

    for kind in vars(module).values():
        if isinstance(kind, type) and issubclass(kind, base):
            wrap_probe(kind)
    base.__init_subclass__ = classmethod(wrap_probe)


def _patch_ops(module: Any, get_loader: GetLoader) -> None:
    with suppress(Exception):  # A load reports the fault.
        loader = get_loader()
        if loader and releases.probes_at_install(loader.provider.version):
            known, accelerator = module.__compatible_ops__, _accelerator_of_job(loader)
            lacking = [op for op in known if accelerator and not known[op]]
            known.update({op: True for op in lacking if loader.is_available(OpRequest(op, str(accelerator)))})


def _patch_report(module: Any, get_loader: GetLoader) -> None:
    """`ds_report` prints a row for each op: its name, dots, whether it is installed, dots, and whether it could be."""

    def print_marking_prebuilt(*cells: Any, **options: Any) -> None:
        with suppress(Exception):  # Any other line fails to unpack, and is printed as it is.
            op, dots, installed, _, compatible = cells
            loader = get_loader()
            if loader and loader.is_available(OpRequest(op, _accelerator_of_job(loader) or "")):
                marked = installed.replace(f"{module.YELLOW}[NO]", f"{module.GREEN}[prebuilt]")
                cells = (op, dots, marked, ".", compatible) if marked != installed else cells
        print(*cells, **options)

    module.print = print_marking_prebuilt


def _ours(builder: Any, get_loader: GetLoader, *, is_loading: bool = False) -> tuple[OpLoader, OpRequest] | None:
    """Return the loader and what to ask it for, unless this builder is left to DeepSpeed."""
    with only_our_errors(WAY_OUT):
        loader = get_loader(is_loading)
        return (loader, request) if loader and (request := _request_for(builder, loader)) else None


def _prebuilt_first(jit_load: Method, loaded_ops: dict[str, object], get_loader: GetLoader) -> Method:
    @functools.wraps(jit_load)
    def wrapper(builder: Any, *args: Any, **kwargs: Any) -> Any:
        ours = _ours(builder, get_loader, is_loading=True)
        if ours and (op := _load(*ours, builder)):
            loaded_ops[builder.name] = op
            return op
        before, own_compile.is_running = own_compile.is_running, bool(ours)
        try:
            with _stock_code(has_tools=True):
                return jit_load(builder, *args, **kwargs)
        finally:
            own_compile.is_running = before

    return wrapper


def _load(loader: OpLoader, request: OpRequest, builder: Any) -> ModuleType | None:
    """Return the prebuilt op, or None if DeepSpeed is to compile it."""
    is_swallowed = request.op in releases.ops_with_silent_callers(loader.provider.version)
    reason = why_other_code(lambda: request.accelerator == "cuda" and _has_cuda_sources(builder))
    if not reason:
        return loader.load(request, is_error_swallowed=is_swallowed)
    if not loader.may_compile and not is_swallowed:
        raise UsageError(
            f"No prebuilt {request.op} fits this job: {reason}.",
            fix="Take the flag out, or set DSPREBUILD_ON_MISS=jit, and DeepSpeed compiles the op with it.",
        )
    loader.pass_over(request.op, reason)
    return None


def _has_cuda_sources(builder: Any) -> bool:
    return any(source.endswith(".cu") for source in builder.sources())


def _counting_prebuilt(is_compatible: Method, get_loader: GetLoader) -> Method:
    """An op is compatible if DeepSpeed says so without a compiler, or if it is prebuilt."""

    @functools.wraps(is_compatible)
    def wrapper(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.in_stock_code:
            return is_compatible(builder, *args, **kwargs)
        stock = functools.partial(is_compatible, builder, *args, **kwargs)
        try:
            ours = _ours(builder, get_loader)
        except DsprebuildError:  # A load reports the fault.
            return bool(_answer(stock, has_tools=False))
        if ours:
            return _probe(*ours, builder, stock, verbose=any([*args, *kwargs.values()]))
        with _stock_code(has_tools=True):
            return stock()

    return wrapper


def _probe(loader: OpLoader, request: OpRequest, builder: Any, stock: Callable[[], Any], verbose: bool) -> bool:
    answer = _answer(stock, has_tools=False)
    if answer or loader.is_available(request):
        return True
    if answer is None and loader.may_compile:
        return bool(_answer(stock, has_tools=True))
    if answer is None and verbose:
        advice = f"`dsprebuild fetch` gets it if the cache has it, and `dsprebuild fix --ops {builder.name}` builds it"
        builder.warning(f"{builder.name} is not prebuilt on this node; {advice}")
    return False


def _answer(stock: Callable[[], Any], *, has_tools: bool) -> bool | None:
    """Return None if the probe raised. On a GPU node with no toolkit, that would fail `import deepspeed`."""
    try:
        with _stock_code(has_tools=has_tools):
            return bool(stock())
    except Exception:
        return None


def _needing_tools(function: Method) -> Method:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _thread.has_tools:
            raise _NeedsTools
        return function(*args, **kwargs)

    return wrapper


@contextmanager
def _stock_code(*, has_tools: bool) -> Iterator[None]:
    before = _thread.in_stock_code, _thread.has_tools
    _thread.in_stock_code, _thread.has_tools = True, has_tools
    try:
        yield
    finally:
        _thread.in_stock_code, _thread.has_tools = before


def _request_for(builder: Any, loader: OpLoader) -> OpRequest | None:
    """Return None for a builder that is not ours to serve: another project's, or another accelerator's."""
    kind = type(builder)
    package, _, module = kind.__module__.partition("op_builder.")
    if package not in ("", "deepspeed.ops.") or not module or module.split(".")[:-1] not in ([], ["cpu"]):
        return None
    if not (accelerator := _accelerator_of_job(loader)):
        return None
    # A script may import the other accelerator's builder directly.
    offered = _deepspeeds_accelerator().get_op_builder(kind.__name__)
    if not getattr(offered, "__module__", "").endswith(f"op_builder.{module}") and loader.node.environment.cuda:
        accelerator = "cpu" if module.startswith("cpu.") else "cuda"
    return OpRequest(builder.name, accelerator, f"{module}.{kind.__qualname__}")


def _accelerator_of_job(loader: OpLoader) -> str | None:
    """Return None for a job that is left to DeepSpeed, such as one on GPUs whose CUDA `build` does not support."""
    name: str = _deepspeeds_accelerator()._name
    environment = loader.node.environment
    if releases.always_picks_cuda(loader.provider.version):
        if name != "cuda":
            return None  # This is another accelerator, such as Intel's extension, with builders of its own.
        if not (environment.cuda and environment.chosen_accelerator == "cuda"):
            name = loader.node.likely_accelerator
    is_too_old = name == "cuda" and () < parse_version(environment.cuda) < OLDEST_CUDA
    return name if name in ACCELERATORS and not is_too_old else None


def _deepspeeds_accelerator() -> Any:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()
