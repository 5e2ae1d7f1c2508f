"""The advice for a failure in code that only a running job shows: an extension, or a launcher of Triton's."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping

from ...model.request import BuildRequest
from .scan import Hit

PLACEHOLDER = "COMMAND"
TRITON_HELPER = "triton_helper"
TRITON_RULES = ("triton-toolchain", "triton-libcuda")  # Our builds of Triton's C modules cure these.
_STUB = "~/nvcc-stub"
# It answers `nvcc -V` with torch's CUDA version, and fails at all else, so nothing takes it for a compiler.
_PRINTS_STUB = 'import torch; print("#!/bin/sh\\ntest $1 = -V && echo release", torch.version.cuda)'


def needs_recording(hits: Mapping[str, Hit], root: Hit, *, is_foreign: bool) -> bool:
    """Tell whether the cure is `build --record`.

    `fix` builds Triton's helper, but not its launchers, and only in an environment with DeepSpeed.
    """
    if root.rule.name in TRITON_RULES:
        return "triton-launcher-code" in hits or "deepspeed-frame" not in hits
    is_extension = is_foreign and "jit-extension" in hits and "foreign-kernel" not in hits
    return is_extension or root.rule.name in ("dsprebuild-extension-miss", "asks-for-nvcc")


def recording_advice(request: BuildRequest, root_rule: str, python: str | None) -> list[str]:
    """A log does not show how its job was started, so the command holds a word for the user to replace."""
    is_triton = root_rule in TRITON_RULES
    command = request._replace(python=python or "", record=(PLACEHOLDER,)).command()
    if not request.record:
        lead = "  Up to Triton 3.6, a job that runs Triton's kernels also compiles launchers. To build those too:"
        lines = [lead, f"  {BuildRequest(python=python or '', record=(PLACEHOLDER,)).command()}"]
    elif is_triton:
        lines = ["This runs the job, and builds Triton's C modules once, so that no node compiles:", f"  {command}"]
    elif root_rule == "asks-for-nvcc":
        lines = [*_stub_advice(python), "Then this runs the job, and builds its extensions once:", f"  {command}"]
    else:
        lines = ["The code that failed is not DeepSpeed's. This runs the job, and builds its extensions once:"]
        lines.append(f"  {command}")
    lines.append(f"  {PLACEHOLDER} stands for the command that starts your job, such as `python train.py`.")
    if is_triton:
        lines.append("  Run it on a node with a GPU, since Triton starts only there. The node needs no compiler.")
    elif not request.archs:
        lines.append("  For CUDA sources, away from the job's GPUs, add their archs, as in --arch '8.0;9.0'.")
    return lines


def _stub_advice(python: str | None) -> list[str]:
    if python and os.path.isdir(python):
        python = os.path.join(python, "bin/python")
    return [
        "The project needs only nvcc's version. Make a stub that prints it, and set CUDA_HOME so in every job:",
        f"  mkdir -p {_STUB}/bin",
        f"  {shlex.join([python or 'python', '-c', _PRINTS_STUB])} > {_STUB}/bin/nvcc",
        f"  chmod +x {_STUB}/bin/nvcc",
        f"  export CUDA_HOME={_STUB}",
    ]
