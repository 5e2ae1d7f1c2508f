"""A rule's fix without dsprebuild, in the words that suit the job's platform and the project that failed."""

from __future__ import annotations

import re

from ...model.support import Versions
from .culprit import Culprit
from .ops import OPS
from .scan import Hit

_NAMES_CUDA = re.compile("cuda|nvcc", re.IGNORECASE)
_ON_WINDOWS = "Install Visual Studio's C++ build tools and start the job from their prompt, or run it in WSL 2."
_ROCM_TOOLS = (
    "Install ROCm's development packages, with hipcc, in the version that torch was built with (`torch.version.hip`), "
    "and set ROCM_HOME to their root."
)
_ROCM_ARCHS = "Name your GPUs' archs in PYTORCH_ROCM_ARCH, and use a torch and a ROCm that have code for them."


def plain_fix(hit: Hit, versions: Versions, culprit: Culprit) -> str:
    rule, fields = hit.rule, hit.variants[0]
    if versions.system == "Windows" and rule.is_fix_for_linux:
        return _ON_WINDOWS
    fix = rule.fix if culprit is Culprit.DEEPSPEED else rule.foreign_fix or rule.fix
    if versions.accelerator == "rocm" and _NAMES_CUDA.search(fix):
        return _ROCM_ARCHS if "arch" in fix.lower() or rule.name == "torch-lacks-arch" else _ROCM_TOOLS
    return fix.format(**fields, oldest_gpu=_oldest_gpu(fields.get("op", "")))


def _oldest_gpu(op: str) -> str:
    return f"arch {OPS[op].oldest_gpu} or newer" if op in OPS and OPS[op].oldest_gpu else "a newer arch"
