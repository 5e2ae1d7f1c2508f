"""This script asks the target's DeepSpeed how it would compile its ops on hardware that is not here.

It runs the real `jit_load` with the hardware pretended, and stops torch as it is about to write its ninja
file. Builders write to the environment, so each op and target gets a process of its own.
"""

from __future__ import annotations

import importlib.util
import inspect
import json
import os
import platform
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Dict

BUILDERS = "deepspeed.ops.op_builder"
Json = Dict[str, Any]


class Captured(BaseException):
    """This carries torch's arguments out through any `except Exception` on the way."""


class Pretence:
    """This is the pretended machine that the builders see."""

    def __init__(self, cuda: list[int] | None, machine: list[str]) -> None:
        self.cuda = cuda
        self.machine, self.cpuinfo_name = machine
        self.gpus: list[list[int]] = []
        self.cpu_flags: list[str] = []

    def install_in_torch(self) -> None:
        import torch
        from torch.utils import cpp_extension

        def properties(device: int = 0) -> types.SimpleNamespace:
            return types.SimpleNamespace(major=self.gpus[device][0], minor=self.gpus[device][1])

        def stop(**arguments: object) -> None:
            raise Captured(arguments)

        vars(torch.cuda).update(
            is_available=lambda: bool(self.gpus),
            is_initialized=lambda: bool(self.gpus),
            _is_in_bad_fork=lambda: False,
            device_count=lambda: len(self.gpus),
            get_device_capability=lambda device=0: tuple(self.gpus[device]),
            get_device_properties=properties,
        )
        vars(cpp_extension).update(
            CUDA_HOME=os.path.abspath("cuda") if self.cuda else None,
            CUDNN_HOME=None,
            verify_ninja_availability=lambda: None,
            get_compiler_abi_compatibility_and_version=lambda compiler: (True, "0"),
            _get_cuda_arch_flags=lambda flags=None: [],
            _write_ninja_file=stop,
        )
        vars(platform).update(machine=lambda: self.machine)
        fake_module("ninja")
        fake_module("cpuinfo", get_cpu_info=lambda: {"arch": self.cpuinfo_name, "flags": self.cpu_flags})

    def install_in_builders(self, base: Any) -> None:
        def toolkit_version(*_: object) -> tuple[int, ...]:
            if not self.cuda:
                raise getattr(base, "MissingCUDAException", AssertionError)("no CUDA toolkit")
            return tuple(self.cuda)

        # The real toolchain and libraries are found and checked later.
        base.OpBuilder.has_function = lambda *_, **__: True
        pretended: Json = {"installed_cuda_version": toolkit_version}
        if self.cuda:
            # Older releases refuse a minor version that they had not heard of. We choose a toolkit of torch's major.
            pretended["assert_no_cuda_mismatch"] = lambda *_, **__: True
        for name, module in list(sys.modules.items()):
            if name.startswith(BUILDERS):
                vars(module).update({key: value for key, value in pretended.items() if key in vars(module)})


def fake_module(name: str, **members: object) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


def import_torch_without_binaries(folder: str, constants: Json, path: list[str]) -> None:
    """Make just enough of a torch for another type of machine that its own `cpp_extension` runs on this one."""
    from unittest.mock import MagicMock

    sys.path[:0] = [os.path.dirname(folder)]
    sys.path += path
    torch = fake_module("torch", __path__=[folder], __file__=f"{folder}/__init__.py")
    fake_module("torch.utils", __path__=[f"{folder}/utils"])
    fake_module("torch._C", **constants)
    version = importlib.import_module("torch.version")
    fake_module("torch.cuda", _is_compiled=lambda: bool(version.cuda), is_available=lambda: False)
    fake_module("torch.xpu", _is_compiled=lambda: False, is_available=lambda: False)
    sys.modules["psutil"] = MagicMock()  # The cpu accelerator notes how much memory is in use.
    vars(torch).update(__version__=importlib.import_module("torch.torch_version").__version__)
    sys.modules["torch.utils._filelock"] = MagicMock()  # It times its waits with torch's binaries.
    importlib.import_module("torch.utils.cpp_extension")


def fake_cutlass() -> None:
    """Make just enough of a CUTLASS checkout for `evoformer_attn` to name its include folders."""
    for file in ("include/cutlass/cutlass.h", "tools/util/include/README", "CHANGELOG.md"):
        Path("cutlass", file).parent.mkdir(parents=True, exist_ok=True)
        Path("cutlass", file).write_text("3.1.0")
    os.environ["CUTLASS_PATH"] = os.path.abspath("cutlass")


def import_builders_alone(root: str, accelerator: str) -> Any:
    """The rest of DeepSpeed is slow to import, and would put a pretended GPU to work."""
    fake_module("deepspeed", __path__=[root], __spec__=importlib.util.find_spec("deepspeed"))
    fake_module("deepspeed.ops", __path__=[f"{root}/ops"])
    fake_module(
        "deepspeed.git_version_info", installed_ops=defaultdict(bool), torch_info={}, accelerator_name=accelerator
    )
    for blocked in ("deepspeed.utils", "op_builder", "accelerator"):
        sys.modules[blocked] = None  # type: ignore[assignment]
    return importlib.import_module(f"{BUILDERS}.builder")


def is_recognised(base: Any, accelerator: str) -> bool:
    from deepspeed.accelerator import get_accelerator

    seam = getattr(getattr(base, "OpBuilder", None), "jit_load", None)
    has_seam = seam is not None and list(inspect.signature(seam).parameters) == ["self", "verbose"]
    return has_seam and get_accelerator()._name == accelerator


def builder_classes() -> dict[str, Any]:
    from deepspeed.accelerator import get_accelerator

    builders = importlib.import_module(f"{BUILDERS}.all_ops").ALL_OPS.values()
    classes = [type(builder) for builder in builders] + list(vars(sys.modules[BUILDERS]).values())
    # The cuda accelerator takes some from the cpu folder, which ALL_OPS does not look into.
    classes += (getattr(get_accelerator(), "class_dict", None) or {}).values()
    return {kind.NAME: kind for kind in classes if isinstance(kind, type) and hasattr(kind, "NAME")}


def prerequisites_of(base: Any, kind: Any) -> list[str]:
    names: list[str] = []
    real = base.OpBuilder.jit_load
    base.OpBuilder.jit_load = lambda self, verbose=True: names.append(self.name)
    try:
        kind().load()
    finally:
        base.OpBuilder.jit_load = real
    return [name for name in names if name != kind.NAME]


def is_incompatible(kind: Any) -> bool:
    """Return whether DeepSpeed says that the op is not for this target, rather than failing on the way."""
    try:
        return not kind().is_compatible()
    except Exception:
        return False


def capture(base: Any, kind: Any) -> Json:
    files = {inspect.getfile(ancestor) for ancestor in kind.__mro__ if ancestor.__module__.startswith(BUILDERS)}
    try:
        first = prerequisites_of(base, kind)
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        kind().jit_load(True)
    except Captured as captured:
        sys.setprofile(None)
        folder = os.path.dirname(base.__file__)
        return {
            **{key: captured.args[0][key] or [] for key in ("sources", "cflags", "cuda_cflags", "ldflags")},
            "builder": f"{kind.__module__.replace(BUILDERS + '.', '', 1)}.{kind.__qualname__}",
            "builder_files": sorted(file for file in files if file.startswith(folder)),
            "loads_first": first,
            "with_cuda": bool(captured.args[0].get("with_cuda")),
        }
    except Exception as error:
        return {"error": str(error) or type(error).__name__, "is_incompatible": is_incompatible(kind)}
    return {"error": "its builder did not hand it to torch.utils.cpp_extension.load"}


def in_own_process(work: Callable[[], Json]) -> Json:
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with open(writer, "w") as pipe:
                json.dump(work(), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        answer: Json = json.loads(pipe.read() or '{"error": "its builder crashed"}')
    os.waitpid(child, 0)
    return answer


def capture_all(request: Json) -> Json:
    os.environ["TORCH_EXTENSIONS_DIR"] = os.path.abspath("jit")
    fake_cutlass()
    if request["torch"]:
        import_torch_without_binaries(**request["torch"])
    pretence = Pretence(request["cuda"], request["machine"])
    pretence.install_in_torch()
    base = import_builders_alone(request["deepspeed"], request["accelerator"])
    if not is_recognised(base, request["accelerator"]):
        return {"recognised": False}
    classes = builder_classes()
    pretence.install_in_builders(base)
    queue = list(request["ops"]) + (sorted(classes) if request["everything"] else [])
    recipes: dict[str, list[Json]] = {}
    for op in queue:
        if op in recipes or op not in classes:
            continue
        recipes[op] = []
        for target in request["targets"]:
            pretence.gpus, pretence.cpu_flags = target["gpus"], target["cpu_flags"]
            recipes[op].append(in_own_process(lambda: capture(base, classes[op])))  # noqa: B023
            queue += recipes[op][-1].get("loads_first", [])
    roots = {name: os.path.abspath(name) for name in ("cuda", "cutlass")}
    roots["python"] = sysconfig.get_path("include", scheme="posix_prefix")
    return {"recognised": True, "recipes": recipes, "roots": roots}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(capture_all(json.load(sys.stdin))))
