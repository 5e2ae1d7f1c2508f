"""The ops that a DeepSpeed configuration makes DeepSpeed load.

A launcher such as `accelerate` fills in each "auto" later, so it counts as every value that it might become.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from .. import releases

AUTO = "auto"
# Other programs have keys such as `optimizer` and `bf16` too, so only these prove that a file is DeepSpeed's.
OWN_KEYS = {"zero_optimization", "train_micro_batch_size_per_gpu"}
OFFLOADS = ("zero_optimization.offload_optimizer", "zero_optimization.offload_param")

# An optimizer's op on the accelerator, and with offload.
_OPTIMIZERS = {
    **dict.fromkeys(["adam", "adamw", "muon"], ("fused_adam", "cpu_adam")),
    "adagrad": ("", "cpu_adagrad"),
    "lamb": ("fused_lamb", "fused_lamb"),
    "lion": ("fused_lion", "cpu_lion"),
}
SWITCHES = {
    "zero_optimization.zero_quantized_weights": "quantizer",
    "zero_optimization.zero_quantized_nontrainable_weights": "quantizer",
    "zero_optimization.zero_quantized_gradients": "quantizer",
    "compression_training.weight_quantization.shared_parameters.quantizer_kernel": "quantizer",
    "data_efficiency.data_routing.random_ltd.enabled": "random_ltd",
    "hybrid_engine.enabled": "transformer_inference",
    "compile.deepcompile": "dc",
    "sparse_attention": "sparse_attn",
    "aio.use_gds": "gds",
}

# DeepSpeed reads the names of its own optimizers in any letter case, and those of `torch.optim` only as spelt.
_OWN_OPTIMIZERS = (*_OPTIMIZERS, "onebitadam", "onebitlamb", "zerooneadam", "muadam", "muadamw", "musgd")
_TORCH_OPTIMIZERS = "ASGD Adadelta Adafactor Adamax LBFGS NAdam RAdam RMSprop Rprop SGD SparseAdam".split()  # noqa: SIM905


def is_known_optimizer(name: str) -> bool:
    return name.lower() in (*_OWN_OPTIMIZERS, AUTO) or name in _TORCH_OPTIMIZERS


def value_at(table: object, path: str) -> Any:
    """Return the value at a dotted path of keys, or None if there is none."""
    for key in path.split("."):
        table = table.get(key) if isinstance(table, dict) else None
    return table


def ops_of(config: dict[str, Any], release: str) -> set[str]:
    value = partial(value_at, config)
    devices = [_device(value(f"{path}.device")) for path in OFFLOADS]
    offload = devices[0] or value("zero_optimization.cpu_offload")
    ops = {op for path, op in SWITCHES.items() if value(path)}
    ops |= set(_optimizer_ops(value("optimizer.type"), value("optimizer.params.torch_adam") is True, offload))
    if value("zero_optimization.reflow") is not None:
        ops |= {f"reflow_{op}" for op in ops & {"cpu_adam", "cpu_lion"}}
    if value("zero_optimization.offload_optimizer.ratio") not in (None, 1) and "cpu_adam" in ops:
        ops.update(releases.loaded_by_partial_offload(release))
    if "nvme" in devices or AUTO in devices:
        ops.add("async_io")
    if str(value("checkpoint.writer.type")).lower() == "fast":
        ops |= {"async_io", "utils"}
    return ops


def _device(value: object) -> str:
    """Return the device's name. A value that a trainer fills in later, such as `${device}`, may become any."""
    name = str(value or "").lower()
    return name if name in ("", "none", "cpu", "nvme") else AUTO


def _optimizer_ops(kind: object, torch_adam: bool, offload: object) -> Iterator[str]:
    places = (0, 1) if offload == AUTO else (int(offload in ("cpu", "nvme", True)),)
    if kind is None:
        # The script brings its own. With offload, DeepSpeed insists on its CPU Adam, and `Trainer` obliges.
        if 1 in places:
            yield "cpu_adam"
        return
    for name, ops in _OPTIMIZERS.items():
        if str(kind).lower() in (name, AUTO) and not (torch_adam and ops[1] == "cpu_adam"):
            yield from filter(None, (ops[place] for place in places))
