import triton
import triton.language as tl
from triton_driver import Tensor, tell


@triton.jit
def fill(values):
    tl.store(values, 42.0)


fill[(1,)](Tensor())
tell()
