"""The table of accelerators. One that needs code of its own has a folder here, and another in `builder/`.

Every rank imports this module and `arch.py`. A folder is imported only by a job that needs it.
"""

from __future__ import annotations

from ..lazy import NamedTuple


class Accelerator(NamedTuple):
    name: str  # as manifests store it and DeepSpeed spells it
    title: str  # in messages
    torch_field: str = ""  # A torch that was built for its GPUs states this in `version.py`. It is empty for a CPU.
    is_supported: bool = True


CUDA = Accelerator("cuda", "CUDA", torch_field="cuda")
CPU = Accelerator("cpu", "CPU")
KNOWN_ACCELERATORS = {each.name: each for each in (CUDA, CPU, Accelerator("rocm", "ROCm", "hip", is_supported=False))}
ACCELERATORS = tuple(name for name, each in KNOWN_ACCELERATORS.items() if each.is_supported)


def has_gpus(accelerator: str) -> bool:
    """Tell whether we build an accelerator's ops for GPU archs."""
    return accelerator in ACCELERATORS and bool(KNOWN_ACCELERATORS[accelerator].torch_field)


def accelerator_with(gpus: object) -> str:
    """Return the name of the accelerator for a job that has GPUs, or for one that has none."""
    return (CUDA if gpus else CPU).name
