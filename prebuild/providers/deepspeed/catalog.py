"""This module reads the names of a DeepSpeed's ops from its files.

Asking DeepSpeed takes an import of torch, which `status` and a prolog have no time for. The builder does
ask, and the version matrix checks that both agree.
"""

from __future__ import annotations

import re
from pathlib import Path

from ...errors import UsageError
from . import releases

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


def available_ops(root: Path, release: str, accelerator: str) -> list[str]:
    builders = root / "ops/op_builder"
    general, host = _ops_by_class(builders), _ops_by_class(builders / "cpu")
    if not general:
        raise UsageError(
            f"The DeepSpeed in {root} has no op builders that dsprebuild recognises.",
            fix=f"It supports {releases.OLDEST} and newer: upgrade DeepSpeed or dsprebuild.",
        )
    if releases.borrows_cuda_builders(release, accelerator):
        return sorted(op for op in general.values() if releases.is_host_op(op))
    # Each accelerator names the classes that it takes from the other's folder; cpu names all that it has.
    named = _text(root / f"accelerator/{accelerator}_accelerator.py")
    own = general if accelerator == "cuda" else {}
    classes = {**{name: op for name, op in {**general, **host}.items() if re.search(rf"\b{name}\b", named)}, **own}
    return sorted(set(classes.values()) - {releases.PLACEHOLDER_OP})


def has_code_for(root: Path, op: str, machine: str) -> bool:
    """Some ops' sources use x86-64's intrinsics, although DeepSpeed offers them everywhere."""
    if machine == "x86_64":
        return True
    if op == "deepspeed_shm_comm":
        return (root / "ops/csrc/cpu/comm/arm64").is_dir()
    return not op.startswith("reflow_")


def _ops_by_class(folder: Path) -> dict[str, str]:
    pattern = r"""(?ms)^class (\w+Builder)\((?:(?!^class ).)*?^\s+NAME = ['"](\w+)['"]"""
    return {name: op for file in folder.glob("*.py") for name, op in re.findall(pattern, _text(file))}


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8", errors="replace")
    except FileNotFoundError:
        return ""
