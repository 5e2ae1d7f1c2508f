"""A job that runs flash-linear-attention's gated delta rule, forward and backward, on the stand-in driver."""

import os
import time

import torch
import triton_driver

triton_driver.pretend_to_torch()
if "DSPREBUILD_RECORDER" in os.environ:
    triton_driver.pass_for_a_gpu()

from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # noqa: E402


def cpu_seconds():
    return time.process_time() + sum(os.times()[2:4])  # ptxas is a child.


q, k, v = (torch.zeros(1, 256, 4, 128, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
g, beta = (torch.zeros(1, 256, 4, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
started = cpu_seconds()
output, _ = chunk_gated_delta_rule(q, k, v, g, beta)
output.backward(torch.zeros_like(output))
triton_driver.tell(seconds=cpu_seconds() - started)
