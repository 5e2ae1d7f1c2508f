"""Runs a Triton kernel. A rehearsal compiles it and gets its launcher, but launches nothing."""

import job
import torch
import triton
import triton.language as tl


@triton.jit
def add_index(values, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(values + index, tl.load(values + index) + index)


if job.IS_REHEARSAL:
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    source = triton.compiler.ASTSource(add_index, {"values": "*fp32", "COUNT": "constexpr"}, {"COUNT": 64})
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert CudaDriver().launcher_cls(source, kernel.metadata).launch
    job.ran("Triton compiled a kernel and got its launcher, and launched nothing")
else:
    values = torch.ones(64, device="cuda")
    add_index[(1,)](values, 64)
    assert torch.equal(values, torch.arange(1.0, 65, device="cuda")), "The kernel's result is wrong."
    job.ran("A Triton kernel gave the right result", on=values)
