"""A package with the habits of flash-attn and its kind. Tests steer it by the variables that start with TOY."""

import os
import subprocess
import urllib.error
import urllib.request

import torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

if address := os.environ.get("TOY_WHEEL_URL"):
    try:
        urllib.request.urlretrieve(address, "toy_kernels/downloaded.so")
    except urllib.error.HTTPError:
        print("Building from source.")

flags = ["-O1", "-std=c++14", f"-DFACTOR={os.environ.get('TOY_FACTOR', '2')}"]
sources = ["csrc/module.cpp", "csrc/factor.c"]
if torch.cuda.is_available() and CUDA_HOME and "TOY_NO_CUDA" not in os.environ:
    nvcc = [*flags, "--threads", "4", "-gencode", "arch=compute_75,code=sm_75"]
    nvcc += ["-gencode=arch=compute_80,code=sm_80", "--generate-code=arch=compute_90,code=sm_90"]
    if "TOY_ASKS_GPU" in os.environ and "TORCH_CUDA_ARCH_LIST" not in os.environ:
        flags.append(f"-DMAJOR={torch.cuda.get_device_capability()[0]}")
    arguments = {"cxx": flags, "nvcc": nvcc}
    extension = CUDAExtension("toy_kernels._native", [*sources, "csrc/kernel.cu"], extra_compile_args=arguments)
else:
    extension = CppExtension("toy_kernels._native", sources, extra_compile_args=flags)


class Probing(BuildExtension):
    def build_extension(self, extension):
        """Ask the compiler for a header that does not exist. A wrong answer would break the link."""
        probe = [self.compiler.compiler_so[0], "-include", "absent.h", "-xc", "-c", os.devnull, "-o", os.devnull]
        if subprocess.run(probe, capture_output=True).returncode == 0:
            extension.extra_link_args.append("-labsent")
        super().build_extension(extension)


setup(
    name="Toy_Kernels",
    version="1.2",
    packages=["toy_kernels"],
    package_data={"toy_kernels": ["*.so"]},
    ext_modules=[extension],
    cmdclass={"build_ext": Probing},
    install_requires=["torch", "triton>=99", "packaging"],
)
