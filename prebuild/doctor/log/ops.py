"""DeepSpeed's ops, and how a traceback shows each one.

Knowing the names keeps the failures of other projects' extensions, which read the same, from being taken for
DeepSpeed's. A load checks the toolkit before it prints the op's name, so often only the traceback tells the op.
"""

from __future__ import annotations

from typing import NamedTuple


class Op(NamedTuple):
    builder: str  # This is the name of its builder's class, less "Builder".
    callers: tuple[str, ...] = ()  # The files that load it have paths that start so, below DeepSpeed's folder.
    oldest_gpu: str = ""  # DeepSpeed refuses to compile it for an older arch.


OPS = {
    "async_io": Op("AsyncIO", ("runtime/swap_tensor/",)),
    "cpu_adagrad": Op("CPUAdagrad", ("ops/adagrad/cpu_adagrad",)),
    "cpu_adam": Op("CPUAdam", ("ops/adam/cpu_adam",)),
    "cpu_lion": Op("CPULion", ("ops/lion/cpu_lion",)),
    "custom_collective": Op("CustomCollective"),
    "cutlass_ops": Op("InferenceCutlass", ("inference/v2/kernels/cutlass_ops/",), "8.0"),
    "dc": Op("DeepCompile", ("compile/util",)),
    "deepspeed_ccl_comm": Op("CCLComm"),
    "deepspeed_shm_comm": Op("ShareMemComm"),
    "evoformer_attn": Op("EvoformerAttn", ("ops/deepspeed4science/",), "7.0"),
    "fp_quantizer": Op("FPQuantizer", ("ops/fp_quantizer/quantize",), "8.0"),
    "fused_adam": Op("FusedAdam", ("ops/adam/fused_adam",)),
    "fused_glu": Op("FusedGLU", ("ops/module_inject/fused_glu",), "8.0"),
    "fused_lamb": Op("FusedLamb", ("ops/lamb/fused_lamb",)),
    "fused_lion": Op("FusedLion", ("ops/lion/fused_lion",)),
    "gds": Op("GDS"),
    "inference_core_ops": Op("InferenceCore", ("inference/v2/kernels/core_ops/",), "6.0"),
    "pin_memory": Op("PinMemory", ("utils/pin_memory",)),
    "quantizer": Op("Quantizer", ("ops/quantizer/", "runtime/zero/weight_quantizer", "inference/quantization/utils")),
    "ragged_device_ops": Op("RaggedOps", ("inference/v2/kernels/ragged_ops/",), "8.0"),
    "ragged_ops": Op("RaggedUtils", ("inference/v2/ragged/",), "6.0"),
    "random_ltd": Op("RandomLTD", ("ops/random_ltd/",)),
    "reflow_cpu_adam": Op("ReflowCPUAdam", ("runtime/reflow/reflow_cpu_adam",)),
    "reflow_cpu_lion": Op("ReflowCPULion", ("runtime/reflow/reflow_cpu_lion",)),
    "sparse_attn": Op("SparseAttn", ("ops/sparse_attention/",)),
    "spatial_inference": Op("SpatialInference", ("ops/transformer/inference/bias_add",)),
    "stochastic_transformer": Op("StochasticTransformer"),
    "transformer": Op("Transformer", ("ops/transformer/transformer",)),
    "transformer_inference": Op("Inference", ("ops/transformer/inference/op_binding/",), "6.0"),
    "utils": Op("Utils", ("io/fast_file_writer",)),
}

# This gives the op that a builder's name or a caller's path stands for.
OP_SHOWN_BY = {sign: name for name, op in OPS.items() for sign in (op.builder, *op.callers)}
