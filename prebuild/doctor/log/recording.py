"""The advice for a failure in code that only a running job shows: an extension, or a launcher of Triton's."""

from __future__ import annotations

import os
import shlex

from ...model.request import BuildRequest
from .culprit import Culprit

PLACEHOLDER = "COMMAND"
TRITON_HELPER = "triton_helper"
_STUB = "~/nvcc-stub"
# It answers `nvcc -V` with torch's CUDA version, and fails at all else, so nothing takes it for a compiler.
_PRINTS_STUB = 'import torch; print("#!/bin/sh\\ntest $1 = -V && echo release", torch.version.cuda)'


def recording_advice(request: BuildRequest, culprit: Culprit, root_rule: str, python: str | None) -> list[str]:
    """Return the lines that lead to `build --record`. A log does not show how its job was started."""
    if not request.record:
        request = BuildRequest(record=(PLACEHOLDER,))
        lines = ["  Up to Triton 3.6, a job that runs Triton's kernels also compiles launchers. To build those too:"]
    elif culprit is Culprit.TRITON:
        lines = ["This runs the job, and builds Triton's C modules once, so that no node compiles:"]
    elif root_rule == "asks-for-nvcc":
        lines = [*_stub_advice(python), "Then this runs the job, and builds its extensions once:"]
    else:
        lines = ["The code that failed is not DeepSpeed's. This runs the job, and builds its extensions once:"]
    lines.append(f"  {request._replace(python=python or '').command()}")
    lines.append(f"  {PLACEHOLDER} stands for the command that starts your job, such as `python train.py`.")
    if culprit is Culprit.TRITON:
        lines.append("  Run it on a node with a GPU, since Triton starts only there. The node needs no compiler.")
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
