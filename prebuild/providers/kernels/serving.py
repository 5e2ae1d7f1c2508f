"""Runs Triton's compile and its search for an autotune result with our cache manager, inside a job."""

from __future__ import annotations

import errno
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...backports import cache
from ...messages import say
from ...model.document import fingerprint
from ..loading import RECORDER, OpLoader
from . import running
from .constants import digest_of_constants
from .manager import Address, Manager
from .packs import Packs
from .recording import has_real_gpu, recording_folder

# With these, a user wants to watch a compile or to change its result, and Triton's key does not show that.
_DEBUGGING = ("TRITON_ALWAYS_COMPILE", "TRITON_KERNEL_DUMP", "TRITON_KERNEL_OVERRIDE", "USE_IR_LOC", "USE_TTGIR_LOC")
_OFF = ("", "0", "false", "off", "no")
_packs: dict[int, Packs] = {}
_say_once = cache(say)


def _compile(stock: partial[Any], loader: OpLoader) -> Any:
    arguments = inspect.signature(stock.func).bind(*stock.args, **stock.keywords).arguments
    target = arguments.get("target") or _driver().get_current_target()
    if not _is_served(target) or (arguments.get("options") or {}).get("ir_override"):
        return stock()
    if not (constants := _constants_of(arguments["src"])):
        return stock()
    recording = recording_folder(target.arch)

    def spare_hash(key: str) -> str:
        return fingerprint([key, constants], 64)

    def address(key: str, cache: Path | None) -> Address:
        return Address(f"{key}-{constants}", key, cache, recording, _spelled(spare_hash(key)))

    kernel = _run(stock, address, _packs_for(loader, target.arch))
    spare = spare_hash(_spelled(kernel.hash))
    if (folder := _tritons_cache()) and os.path.isdir(folder / _spelled(spare)):
        kernel.hash = spare  # Inductor finds the cubin by this.
    return kernel


def _check_disk_cache(stock: partial[Any], loader: OpLoader) -> Any:
    """Triton's key for an autotune result has the GPU's arch. Ours adds the model, which decides what is fastest."""
    driver = _driver()
    if not _is_served(target := driver.get_current_target()) or not (model := _model_of(driver)):
        return stock()
    if not (constants := _constants_of(stock.args[0])):
        return stock()
    if (recording := recording_folder(target.arch)) and not has_real_gpu(driver):
        _say_once("This job's autotune results are not recorded, because no real GPU measures them.")
        recording = None

    def address(key: str, cache: Path | None) -> Address:
        return Address(f"{key}-{constants}-{model}", key, cache, recording)

    return _run(stock, address, _packs_for(loader, target.arch))


SEAMS: dict[str, Callable[[partial[Any], OpLoader], Any]] = {"compile": _compile, "check_disk_cache": _check_disk_cache}


def _run(stock: partial[Any], address: Callable[[str, Path | None], Address], packs: Packs) -> Any:
    """Call Triton with our manager. If NFS lets a file go stale under it, call it again with the node's own cache."""

    def attempt(cache: Path | None) -> Any:
        with ExitStack() as held:
            token = running.set((stock.func.__code__, lambda key: Manager(address(_spelled(key), cache), packs, held)))
            held.callback(running.reset, token)
            return stock()

    try:
        return attempt(_tritons_cache())
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    return attempt(None)


def _packs_for(loader: OpLoader, arch: int) -> Packs:
    return _packs.setdefault(arch, Packs(loader.holdings, arch, is_recording=RECORDER in os.environ))


def _is_served(target: Any) -> bool:
    """Tell whether this call is ours to serve. It is not if the user has a manager, or works on Triton's compiler."""
    knobs = sys.modules.get("triton.knobs")  # from Triton 3.4
    manager = knobs.cache.manager_class if knobs else os.environ.get("TRITON_CACHE_MANAGER")
    reasons = [f"{name} is set" for name in _DEBUGGING if os.environ.get(name, "").lower() not in _OFF]
    if manager:
        reasons.append("it has a cache manager of its own")
    if knobs and getattr(knobs.runtime, "add_stages_inspection_hook", None):
        reasons.append("it changes the stages of Triton's compiler")
    if reasons and RECORDER in os.environ:
        _say_once(f"This job's Triton kernels are not recorded, because {reasons[0]}.")
    return not reasons and getattr(target, "backend", None) == "cuda"


def _constants_of(holder: Any) -> str:
    """Return a digest of a kernel's constants, or nothing if they can't be told."""
    with suppress(Exception):  # Triton tells what is wrong with a kernel. Inductor may have stripped it for pickling.
        return digest_of_constants(holder)
    return ""


def _model_of(driver: Any) -> str:
    """Return a digest of the GPU's name, or nothing if the driver is one that can't tell."""
    with suppress(Exception):
        cuda = sys.modules.get("torch.cuda") or driver.get_device_interface()
        return fingerprint(cuda.get_device_name(driver.get_current_device()), 12)
    return ""


def _tritons_cache() -> Path | None:
    """Return the folder that Triton would use now. Inductor changes it while a job runs."""
    if knobs := sys.modules.get("triton.knobs"):
        return Path(knobs.cache.dir).absolute() if knobs.cache.dir else None
    chosen = os.environ.get("TRITON_CACHE_DIR", "").strip()
    return Path(chosen or sys.modules["triton.runtime.cache"].default_cache_dir()).absolute()


def _spelled(key: str) -> str:
    """Return the name that this release of Triton gives to a key's folder."""
    names = vars(sys.modules["triton.runtime.cache"])
    return str(names.get("_base32", names.get("_base64", str))(key))


def _driver() -> Any:
    return sys.modules["triton.runtime"].driver.active
