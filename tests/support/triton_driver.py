"""A stand-in for Triton's driver. Triton compiles real cubins with it, and nothing is launched.

Jobs import this file in a training environment, so it needs nothing but Triton. `TEST_GPU` has the arch and model.
"""

import hashlib
import json
import os
import sys
import types

import triton
from triton.backends.compiler import GPUTarget

ARCH, _, MODEL = os.environ.get("TEST_GPU", "80 NVIDIA A100").partition(" ")
seen = {"compiled": [], "loaded": [], "benchmarks": 0}  # the kernels' names, and their cubins' digests


class Tensor:
    dtype = triton.language.float32

    def data_ptr(self):
        return 0


class Driver:
    def __init__(self):
        self.utils = self

    def get_current_target(self):
        return GPUTarget("cuda", int(ARCH), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_interface(self):
        return types.SimpleNamespace(get_device_name=lambda device: MODEL)

    def get_device_properties(self, device):
        return {"max_shared_mem": 166_912, "multiprocessor_count": 108}

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None

    def load_binary(self, name, cubin, shared, device):
        seen["loaded"].append(hashlib.sha256(cubin).hexdigest())
        return (1, 1, 32, 0, 1024)[: 5 if _release() >= (3, 4) else 4]

    def unload_module(self, module):
        pass

    def get_benchmarker(self):
        return self._benchmark

    def _benchmark(self, call, quantiles):
        """Each configuration seems faster than the one before, so the winner is not merely the first."""
        call()
        seen["benchmarks"] += 1
        return [1 / seen["benchmarks"]] * len(quantiles)


def _release():
    return tuple(map(int, triton.__version__.split(".")[:2]))


def _count_compiles():
    """Every compile ends in ptxas, whatever a cache manager says."""
    backend = triton.backends.backends["nvidia"].compiler
    stock = backend.add_stages

    def add_stages(self, stages, *arguments):
        stock(self, stages, *arguments)
        assemble = stages["cubin"]

        def counted(source, metadata):
            seen["compiled"].append(metadata["name"])
            return assemble(source, metadata)

        stages["cubin"] = counted

    backend.add_stages = add_stages


def pass_for_a_gpu():
    """Let a recording publish this driver's timings, which only a test may want."""
    from dsprebuild.providers.kernels import serving

    serving.has_real_gpu = lambda driver: True


def pretend_to_torch():
    """Libraries also ask torch about the GPU."""
    import torch

    major, minor = divmod(int(ARCH), 10)
    properties = types.SimpleNamespace(name=MODEL, major=major, minor=minor, multi_processor_count=108)
    torch.cuda.device_count = lambda: 1
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_name = lambda device=0: MODEL
    torch.cuda.get_device_capability = lambda device=0: (major, minor)
    torch.cuda.get_device_properties = lambda device=0: properties


def tell(**more):
    sys.stdout.write(f"told: {json.dumps({**seen, **more})}\n")
    sys.stdout.flush()


triton.runtime.driver.set_active(Driver())
_count_compiles()
