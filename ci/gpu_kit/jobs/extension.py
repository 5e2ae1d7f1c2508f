"""Loads a CUDA extension with `load_inline`, as any project might, and runs its kernel."""

import job
import torch
from torch.utils.cpp_extension import load_inline

# torch's headers would take a minute to compile, so the tensor travels as an address.
_KERNEL = """
#include <cstdint>
__global__ void add_index(float* values) { values[threadIdx.x] += threadIdx.x; }
int launch(int64_t address, int count) {
    add_index<<<1, count>>>(reinterpret_cast<float*>(address));
    return cudaDeviceSynchronize();
}
"""
_MODULE = """
#include <pybind11/pybind11.h>
int launch(int64_t address, int count);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("launch", &launch); }
"""

extension = load_inline("kit_kernel", _MODULE, _KERNEL, no_implicit_headers=True)
job.ran(f"Loaded a CUDA extension through {job.SOURCE}")
if not job.IS_REHEARSAL and torch.cuda.is_available():
    values = torch.ones(64, device="cuda")
    torch.cuda.synchronize()
    assert extension.launch(values.data_ptr(), 64) == 0, "The launch failed."
    assert torch.equal(values, torch.arange(1.0, 65, device="cuda")), "The kernel's result is wrong."
    job.ran("Its kernel gave the right result", on=values)
