"""The parts of CUDA that a recipe may need, and where each can be had."""

from __future__ import annotations

from ..outside import Package


def _cuda_library(name: str, header: str) -> Package:
    fix = f"install the CUDA toolkit's lib{name} development files"
    return Package(header, name, f"lib{name}-dev", fix, archive="" if name == "cufile" else f"lib{name}")


# torch's CUDA headers include these, whatever the op does.
INCLUDED_BY_TORCH = (
    _cuda_library("cublas", "cublas_v2.h"),
    _cuda_library("cusparse", "cusparse.h"),
    _cuda_library("cusolver", "cusolverDn.h"),
)
# NVIDIA packages these apart from nvcc, so a toolkit may lack them.
RUNTIME = Package(
    "cuda_runtime.h", "cudart", "", "install the CUDA toolkit's cudart development files", archive="cuda_cudart"
)
CCCL = Package("thrust/complex.h", "", "", "install the CUDA toolkit's cuda-cccl package", archive="cuda_cccl")
DRIVER = Package("", "cuda", "cuda-driver-dev_{platform}", "install the CUDA toolkit's stub of the driver")
CUDA_PACKAGES = (
    RUNTIME,
    CCCL,
    *INCLUDED_BY_TORCH,
    _cuda_library("curand", "curand.h"),
    _cuda_library("curand", "curand_kernel.h"),
    _cuda_library("cufile", "cufile.h"),
    DRIVER,
    Package(
        "cuda_profiler_api.h",
        "",
        "cuda-profiler-api",
        "install the CUDA toolkit's profiler API",
        archive="cuda_profiler_api",
    ),
    Package("nccl.h", "nccl", "nccl", "install NCCL's development files"),
)
