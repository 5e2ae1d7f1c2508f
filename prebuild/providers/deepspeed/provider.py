"""The provider of DeepSpeed's ops. Every rank imports this module, so the rest is imported on demand."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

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
        from .catalog import available_ops

        return available_ops(self.root, self.version, accelerator)

    def default_ops(self, accelerator: str) -> list[str]:
        from .catalog import TRAINING

        return self._offered([*TRAINING, *releases.loaded_in_every_run(self.version)], accelerator)

    def unasked_ops(self, accelerator: str) -> list[str]:
        return self._offered(releases.loaded_in_every_run(self.version), accelerator)

    def _offered(self, ops: Sequence[str], accelerator: str) -> list[str]:
        from .catalog import has_code_for

        available = self.available_ops(accelerator)
        return sorted(op for op in ops if op in available and has_code_for(self.root, op, self.environment.machine))

    def ops_in_config(self, source: str) -> set[str]:
        from .config import ops_in_config

        return ops_in_config(source, self.version)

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
        from .checks import reference_check

        return reference_check(self.root, identity)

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


PROVIDER = DeepSpeed
