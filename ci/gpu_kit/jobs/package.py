"""Runs causal-conv1d's kernels, forward and backward, against the package's own reference in plain torch."""

import sys

import job
import torch

sys.path.insert(0, sys.argv[1])
from causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_ref

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def results(function, dtype):
    torch.manual_seed(0)
    shapes = [((2, 64, 128), dtype), ((64, 4), torch.float32), ((64,), torch.float32)]
    inputs = [torch.randn(shape, dtype=kind, device=job.DEVICE, requires_grad=True) for shape, kind in shapes]
    output = function(*inputs, activation="silu")
    return [output, *torch.autograd.grad(output, inputs, torch.randn_like(output))]


job.ran("Imported causal-conv1d from its wheel")
for dtype, tolerance in TOLERANCES.items():
    expected = results(causal_conv1d_ref, dtype)
    if job.IS_REHEARSAL:
        job.ran(f"Ran only its reference in {dtype}", on=expected[0])
        continue
    found = results(causal_conv1d_fn, dtype)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * theirs.abs().max().item())
    job.ran(f"Its output and gradients matched its reference in {dtype}", on=found[0])
