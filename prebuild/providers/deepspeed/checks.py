"""This module decides which reference checks apply to one of DeepSpeed's ops."""

from pathlib import Path

from ...model.manifest import Identity
from ..base import ReferenceCheck
from ..sources import mentions


def reference_check(root: Path, identity: Identity) -> ReferenceCheck:
    return ReferenceCheck(
        script=Path(__file__).parent / "scripts/references.py",
        options={"types": ["fp32", "bf16"] if _takes_bf16_parameters(root, identity) else ["fp32"]},
    )


def _takes_bf16_parameters(root: Path, identity: Identity) -> bool:
    """An early cpu_adam takes any tensor that is not fp16 for fp32, and would write past the end of a bf16 one.

    Reflow's optimizers take bf16 gradients, but keep their parameters in fp32.
    """
    sources = [file for file in identity.inputs if file.endswith((".cpp", ".cu"))]
    headers = [file for file in identity.inputs if file.endswith("type_shim.h")]
    dispatches = mentions(root, sources, "DISPATCH_DOUBLE_FLOAT_AND_HALF") and mentions(root, headers, "BFloat16")
    return not identity.op.startswith("reflow_") and (dispatches or mentions(root, sources, "c10::BFloat16"))
