"""A job in which Inductor's worker processes compile a kernel like those of `torch.compile`. It needs no GPU."""

import json

import torch
from torch._inductor.async_compile import AsyncCompile

_IS_OLD = torch.__version__ < "2.7"
_SIGNATURE = {0: "*fp32", 1: "i32"} if _IS_OLD else {"values": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"}
_ATTRIBUTES = "triton.compiler.AttrsDescriptor((0, 1), ())" if _IS_OLD else "{}"
SOURCE = f"""
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

triton_helpers.set_driver_to_gpu = lambda: None

@triton_heuristics.pointwise(
    size_hints={[64] if _IS_OLD else {"x": 64}},
    filename=__file__,
    triton_meta={{
        "signature": {_SIGNATURE},
        "device": DeviceProperties(type="cuda", index=0, cc=80, major=8, multi_processor_count=108, warp_size=32),
        "constants": {{}},
        "configs": [{_ATTRIBUTES}],
    }},
    inductor_meta={{"kernel_name": "triton_poi_fused_add_0", "grid_type": "Grid1D", "mutated_arg_names": []}},
)
@triton.jit
def triton_poi_fused_add_0(values, xnumel, XBLOCK: tl.constexpr):
    index = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(values + index, tl.load(values + index, index < xnumel) + 1, index < xnumel)
"""
if _IS_OLD:
    SOURCE = SOURCE.replace(", warp_size=32", "")

AsyncCompile.process_pool().submit(int).result()
AsyncCompile.process_pool().ready_future.result() if _IS_OLD else AsyncCompile.wait_pool_ready()
result = AsyncCompile().triton("triton_poi_fused_add_0", SOURCE).future.result()
# From torch 2.7, the worker returns what it made. Its kind tells whether Inductor found the cubin for its own launcher.
kinds = [type(each).__name__ for each in result[0].compile_results] if result else []
print("told:", json.dumps(kinds))
