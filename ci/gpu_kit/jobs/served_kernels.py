"""Runs an autotuned Triton kernel, and a function under `torch.compile`. A rehearsal only gets one kernel's cubin."""

import job
import torch
import triton
import triton.language as tl

COUNT = 4096


@triton.jit
def add_index(source, result, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + index, tl.load(source + index) + index)


def gate(values):
    return torch.sigmoid(values) * values + 1


if job.IS_REHEARSAL:
    from triton.backends.compiler import GPUTarget

    signature = {"source": "*fp32", "result": "*fp32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(add_index, signature, {"BLOCK": 64})
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).kernel
    job.ran("Triton got a kernel's cubin, and launched nothing", benchmarked=False)
else:
    configs = [triton.Config({"BLOCK": block}) for block in (64, 256, 1024)]
    tuned = triton.autotune(configs, key=[], cache_results=True)(add_index)
    ones, result = torch.ones(COUNT, device="cuda"), torch.empty(COUNT, device="cuda")
    tuned[lambda meta: (COUNT // meta["BLOCK"],)](ones, result)
    assert torch.equal(result, torch.arange(1.0, COUNT + 1, device="cuda")), "The kernel's result is wrong."
    job.ran("An autotuned Triton kernel gave the right result", on=result, benchmarked=hasattr(tuned, "bench_time"))

    values = torch.linspace(-3, 3, COUNT, device="cuda")
    torch.testing.assert_close(result := torch.compile(gate)(values), gate(values))
    job.ran("A function under torch.compile gave the result of eager torch", on=result)
