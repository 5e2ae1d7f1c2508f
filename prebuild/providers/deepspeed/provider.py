"""The provider of DeepSpeed's ops. Every rank imports this module, so the rest is imported on demand."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import UsageError
from ...messages import say
from ...model.providers import PROVIDERS
from ..base import Provider, ReferenceCheck
from . import releases

if TYPE_CHECKING:
    from ...model.manifest import Identity
    from ...model.recipe import Capture
    from ...model.request import BuildRequest
    from ...versions import Version

_INSTALL_RECORD = "git_version_info_installed.py"
_SOURCE_FOLDERS = ("ops/csrc", "ops/op_builder", "inference/v2/kernels")
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".py")

# The default set has these, if the release does, and the ops that it loads unasked.
TRAINING = (
    "async_io",
    "cpu_adagrad",
    "cpu_adam",
    "cpu_lion",
    "fused_adam",
    "fused_lamb",
    "fused_lion",
    "pin_memory",
    "reflow_cpu_adam",
    "reflow_cpu_lion",
)

# These variables add flags to the compilers of DeepSpeed's JIT build. A prebuilt op has none of those flags.
# nvcc reads the first two itself, and torch pastes the others into its commands.
_FOR_CUDA_SOURCES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PYTORCH_NVCC", "CC")
_FOR_ALL_SOURCES = ("CXX",)
# These flags choose the tools or what they print. conda's nvcc sets the first wherever it is activated.
_KEEPS_THE_CODE = r"""(?x)(?<!\S)(
      (-ccbin | --compiler-bindir | -t | --threads | --?diag-suppress)(=|\s+)\S+
    | (-Xptxas | --ptxas-options)(=|\s+)(-v | --verbose)
    | --?allow-unsupported-compiler | -t\d+ | -v | --verbose | -w | --?Wno-[\w-]+ | -L\S+ | -pthread | -pipe
)(?!\S)"""


class DeepSpeed(Provider):
    """This is the `Provider` for an installed DeepSpeed."""

    kind = PROVIDERS["deepspeed"]
    has_gpu_code = True

    def require_support(self) -> None:
        if error := releases.why_release_unsupported(self.version):
            raise error

    def available_ops(self, accelerator: str) -> list[str]:
        """Read the names from DeepSpeed's files.

        Asking DeepSpeed takes an import of torch, which `status` and a prolog have no time for. The builder does
        ask, and the version matrix checks that both agree.
        """
        builders = self.root / "ops/op_builder"
        general, host = _ops_by_class(builders), _ops_by_class(builders / "cpu")
        if not general:
            raise UsageError(
                f"The DeepSpeed in {self.root} has no op builders that dsprebuild recognises.",
                fix=f"It supports {releases.OLDEST} and newer: upgrade DeepSpeed or dsprebuild.",
            )
        if releases.borrows_cuda_builders(self.version, accelerator):
            return sorted(op for op in general.values() if releases.is_host_op(op))
        # Each accelerator names the classes that it takes from the other's folder; cpu names all that it has.
        named = _text(self.root / f"accelerator/{accelerator}_accelerator.py")
        own = general if accelerator == "cuda" else {}
        classes = {**{name: op for name, op in {**general, **host}.items() if re.search(rf"\b{name}\b", named)}, **own}
        return sorted(set(classes.values()) - {releases.PLACEHOLDER_OP})

    def default_ops(self, accelerator: str) -> list[str]:
        return self._offered([*TRAINING, *releases.loaded_in_every_run(self.version)], accelerator)

    def unasked_ops(self, accelerator: str) -> list[str]:
        return self._offered(releases.loaded_in_every_run(self.version), accelerator)

    def likely_ops(self, accelerator: str) -> list[str]:
        return self._offered(("cpu_adam", "fused_adam"), accelerator)

    def _offered(self, ops: Sequence[str], accelerator: str) -> list[str]:
        available = self.available_ops(accelerator)
        return sorted(op for op in ops if op in available and self._has_code_for(op))

    def _has_code_for(self, op: str) -> bool:
        """Some ops' sources use x86-64's intrinsics, although DeepSpeed offers them everywhere."""
        if self.environment.machine == "x86_64":
            return True
        if op == "deepspeed_shm_comm":
            return (self.root / "ops/csrc/cpu/comm/arm64").is_dir()
        return not op.startswith("reflow_")

    def ops_in_config(self, source: str) -> set[str]:
        from .config import ops_in_config

        ops = ops_in_config(source, self.version)
        if "async_io" in ops and "pin_memory" in self.available_ops(self.environment.default_accelerator):
            ops.add("pin_memory")  # `async_io` loads it first.
        return ops

    def why_passed_over(self, *, has_gpu_code: bool) -> str | None:
        return why_other_code(lambda: has_gpu_code)

    def warnings(self) -> Iterator[tuple[str, str]]:
        if reason := why_other_code():
            yield reason, "Take the flag out for your jobs, or they stop at those ops unless on_miss lets them compile."
        with suppress(OSError):
            listed = "".join(re.findall(r"(?m)^installed_ops=.*", (self.root / _INSTALL_RECORD).read_text("utf-8")))
            if ops := re.findall(r"'(\w+)': (?:True|[1-9]|'1')", listed):
                cause = f"DeepSpeed was installed with {', '.join(ops)} compiled in, and loads those instead of ours"
                yield cause, "If they fail, install DeepSpeed again without DS_BUILD_*."

    def source_files(self) -> list[str]:
        folders = (each for top in _SOURCE_FOLDERS for each in os.walk(self.root / top))
        files = (
            Path(parent, name) for parent, _, names in folders for name in names if name.endswith(_SOURCE_SUFFIXES)
        )
        return [str(file.relative_to(self.root)) for file in files if file.is_file()]

    def files_to_compile(self, inputs: Sequence[str]) -> Sequence[str]:
        """All ops share one tree, whose path nvcc writes into them. `ops/csrc` is a link in a checkout."""
        folders = (each for each in os.walk(self.root, followlinks=True) if "__pycache__" not in each[0])
        files = (Path(parent, name) for parent, _, names in folders for name in names)
        return [
            str(file.relative_to(self.root)) for file in files if file.suffix not in (".py", ".so") and file.is_file()
        ]

    def capture(self, request: BuildRequest, cuda: Version) -> Capture:
        from .recipes import capture

        if reason := why_other_code():
            say(f"Warning: {reason}.")
        return capture(self, request, cuda)

    def reference_check(self, identity: Identity) -> ReferenceCheck:
        types = ["fp32", "bf16"] if self._takes_bf16_parameters(identity) else ["fp32"]
        return ReferenceCheck(Path(__file__).parent / "scripts/references.py", {"types": types})

    def _takes_bf16_parameters(self, identity: Identity) -> bool:
        """An early cpu_adam takes any tensor that is not fp16 for fp32, and would write past the end of a bf16 one.

        Reflow's optimizers take bf16 gradients, but keep their parameters in fp32.
        """
        from ..sources import mentions

        sources = [file for file in identity.inputs if file.endswith((".cpp", ".cu"))]
        headers = [file for file in identity.inputs if file.endswith("type_shim.h")]
        mention = partial(mentions, self.root)
        dispatches = mention(sources, "DISPATCH_DOUBLE_FLOAT_AND_HALF") and mention(headers, "BFloat16")
        return not identity.op.startswith("reflow_") and (dispatches or mention(sources, "c10::BFloat16"))

    def load_as_job(
        self, accelerator: str, ops: Sequence[str], variables: Mapping[str, str]
    ) -> tuple[dict[str, str], dict[str, str]]:
        from ...node.scripts import run_script

        is_told = not releases.always_picks_cuda(self.version)
        request = {"accelerator": accelerator if is_told else "cuda", "wanted_accelerator": accelerator, "ops": ops}
        request["deepspeed"] = str(self.root)
        told = {"DS_ACCELERATOR": accelerator} if is_told else {}
        answer = run_script(
            self.environment.python, Path(__file__).parent / "scripts/load.py", request, {**variables, **told}
        )
        return answer["loaded"], answer["errors"]


def why_other_code(has_cuda_sources: Callable[[], bool] = lambda: True) -> str | None:
    """Return why the JIT would give this process other code than a prebuilt op has, or None."""
    for name in filter(os.environ.get, (*_FOR_ALL_SOURCES, *_FOR_CUDA_SOURCES)):
        has_flags = re.search(r"(?<!\S)['\"]?[-@]", re.sub(_KEEPS_THE_CODE, "", os.environ[name]))
        if has_flags and (name in _FOR_ALL_SOURCES or has_cuda_sources()):
            return f"{name} holds a flag that can change compiled code, and prebuilt ops are made without it"
    return None


def _ops_by_class(folder: Path) -> dict[str, str]:
    pattern = r"""(?ms)^class (\w+Builder)\((?:(?!^class ).)*?^\s+NAME = ['"](\w+)['"]"""
    return {name: op for file in folder.glob("*.py") for name, op in re.findall(pattern, _text(file))}


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8", errors="replace")
    except FileNotFoundError:
        return ""


PROVIDER = DeepSpeed
