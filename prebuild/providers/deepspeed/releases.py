"""This module lists every way in which we treat one DeepSpeed release differently from another, but for mends."""

from __future__ import annotations

from ...accelerators.arch import Arch
from ...errors import UsageError
from ...versions import parse_version

OLDEST = "0.9.2"

# An accelerator offers this op in place of one that it lacks.
PLACEHOLDER_OP = "deepspeed_not_implemented"


def _before(release: str, other: str) -> bool:
    """A checkout with no version counts as the newest."""
    return () < parse_version(release) < parse_version(other)


def why_release_unsupported(release: str) -> UsageError | None:
    if not _before(release, OLDEST):
        return None
    return UsageError(f"DeepSpeed {release} is too old.", fix=f"Upgrade to {OLDEST} or newer.")


def ops_with_silent_callers(release: str) -> tuple[str, ...]:
    """Return the ops that have a caller which catches a failed load and carries on with slower code."""
    always = ("custom_collective", "fused_glu")
    # `async_io` loads `pin_memory` first.
    return always if _before(release, "0.20.4") else (*always, "async_io", "pin_memory")


def loaded_in_every_run(release: str) -> tuple[str, ...]:
    """Early engines flatten tensors with `utils`; a later op of that name is unrelated. The cpu accelerator
    loads its shared-memory op in `init_distributed`."""
    return ("utils",) if _before(release, "0.9.5") else ("deepspeed_shm_comm",)


def loaded_by_partial_offload(release: str) -> tuple[str, ...]:
    """Return the ops for the optimizer's share that stays on the accelerator. Later releases take torch's Adam."""
    return ("fused_adam",) if _before(release, "0.13.5") else ()


def probes_at_install(release: str) -> bool:
    """Return whether `__compatible_ops__` holds what was true on the machine that installed DeepSpeed."""
    return _before(release, "0.14.1")


def always_picks_cuda(release: str) -> bool:
    """Early releases pick cuda even with no GPU. Telling them to sends 0.12.6 into endless recursion."""
    return _before(release, "0.14.1")


def borrows_cuda_builders(release: str, accelerator: str) -> bool:
    """Return whether a node without a GPU uses the cuda accelerator's builders, which then leave CUDA out."""
    return accelerator == "cpu" and always_picks_cuda(release)


def is_host_op(op: str) -> bool:
    """Return whether a builder of the cuda accelerator works without CUDA."""
    return op.startswith("cpu_") or op in ("async_io", "utils")


def gpu_to_pretend(release: str, arch: Arch) -> Arch:
    """Early builders read 10.0 and 12.0 as 1.x, and would drop bf16. No recipe differs above 9.0."""
    return Arch(9, 0) if arch.major >= 10 and _before(release, "0.16.4") else arch.gpu


def install_variables(release: str) -> str:
    """Return the variables with which DeepSpeed installs with no CUDA toolkit. An empty version means the newest."""
    # Its setup.py looks for nvcc once it sees a GPU. Early releases have no cpu accelerator that works by itself.
    no_gpu = "CUDA_VISIBLE_DEVICES=" if always_picks_cuda(release) else "DS_ACCELERATOR=cpu"
    return f"{no_gpu} DS_BUILD_OPS=0"
