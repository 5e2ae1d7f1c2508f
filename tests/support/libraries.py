"""Tiny shared libraries, and a stand-in for a CUDA torch that needs them."""

import lab
from support.artifacts import stand_in_environment


def library(file, *needed, soname=None, flags=()):
    """An empty library that needs the files `needed`. Its soname is its name, unless another is given."""
    file.parent.mkdir(parents=True, exist_ok=True)
    options = [f"-Wl,--no-as-needed,-soname,{soname or file.name}", *flags]
    lab.run("gcc", "-shared", "-nostdlib", *options, "-o", file, *(needed or ["-xassembler", "/dev/null"]))
    return file


def cuda_environment(prefix):
    """torch for CUDA 12.4 with its runtime and cuBLAS, beside the libraries that CUDA 11 and 13 left behind."""
    environment = stand_in_environment(prefix)
    nvidia = environment.torch.parent / "nvidia"
    for name in ("cuda_runtime/lib/libcudart.so.11.0", "cu13/lib/libcudart.so.13", "cu13/lib/libcufile.so.0"):
        library(nvidia / name)
    library(environment.torch / "lib/libc10_cuda.so", library(nvidia / "cuda_runtime/lib/libcudart.so.12"))
    library(environment.torch / "lib/libtorch_cuda.so", library(nvidia / "cublas/lib/libcublas.so.12"))
    return environment
