"""Which op one of DeepSpeed's builder objects stands for, inside a running job."""

from __future__ import annotations

from typing import Any

from ...accelerators import ACCELERATORS
from ...model.selection import OpRequest
from ...model.support import OLDEST_CUDA
from ...node.facts import Node
from ...versions import parse_version
from . import releases


def request_for(builder: Any, node: Node) -> OpRequest | None:
    """Return None for a builder that is not ours to serve: another project's, or another accelerator's."""
    kind = type(builder)
    package, _, module = kind.__module__.partition("op_builder.")
    if package not in ("", "deepspeed.ops.") or not module or module.split(".")[:-1] not in ([], ["cpu"]):
        return None
    if not (accelerator := accelerator_of_job(node)):
        return None
    # A script may import the other accelerator's builder directly.
    offered = _deepspeeds_accelerator().get_op_builder(kind.__name__)
    if not getattr(offered, "__module__", "").endswith(f"op_builder.{module}") and node.environment.cuda:
        accelerator = "cpu" if module.startswith("cpu.") else "cuda"
    return OpRequest(builder.name, accelerator, f"{module}.{kind.__qualname__}")


def accelerator_of_job(node: Node) -> str | None:
    """Return None for a job that is left to DeepSpeed, such as one on GPUs whose CUDA `build` does not support."""
    name = _accelerator_in_use(node)
    return None if name == "cuda" and () < parse_version(node.environment.cuda) < OLDEST_CUDA else name


def _accelerator_in_use(node: Node) -> str | None:
    name: str = _deepspeeds_accelerator()._name
    if not releases.always_picks_cuda(node.environment.version_of("deepspeed")):
        return name if name in ACCELERATORS else None
    if name != "cuda":
        return None  # This is another accelerator, such as Intel's extension, with builders of its own.
    return (
        "cuda" if node.environment.cuda and node.environment.chosen_accelerator == "cuda" else node.likely_accelerator
    )


def _deepspeeds_accelerator() -> Any:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator()
