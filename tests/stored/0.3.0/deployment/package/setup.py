from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

extension = CUDAExtension("stored", ["answer.cpp", "kernel.cu"])
setup(name="stored-package", version="1.0", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
