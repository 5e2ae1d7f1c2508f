"""This script runs DeepSpeed's optimizers and `async_io` against plain torch. The builder's check calls `run`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from typing import Any, Callable

import torch

Step = Callable[[int, Any, Any, Any, Any], object]  # number, parameters, gradients and two states

SIZE = 70_001  # This leaves a remainder after every vector width.
LR, BETAS, EPS, DECAY = 0.05, (0.9, 0.99), 1e-8, 0.1
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def adamw(number: int, p: Any, g: Any, m: Any, v: Any) -> None:
    m.lerp_(g, 1 - BETAS[0])
    v.lerp_(g * g, 1 - BETAS[1])
    update = m / (1 - BETAS[0] ** number) / ((v / (1 - BETAS[1] ** number)).sqrt() + EPS)
    p.sub_(LR * (update + DECAY * p))


def adagrad(number: int, p: Any, g: Any, m: Any, v: Any) -> None:
    v.add_(g * g)
    p.sub_(LR * g / (v.sqrt() + EPS))


def lion(number: int, p: Any, g: Any, m: Any, v: Any) -> None:
    p.sub_(LR * (m.lerp(g, 1 - BETAS[0]).sign() + DECAY * p))
    m.lerp_(g, 1 - BETAS[1])


def lamb(number: int, p: Any, g: Any, m: Any, v: Any) -> None:
    m.lerp_(g, 1 - BETAS[0])
    v.lerp_(g * g, 1 - BETAS[1])
    update = m / (v.sqrt() + EPS) + DECAY * p
    p.sub_(LR * (p.norm() / update.norm()).clamp(0.01, 10) * update)


def cpu_adam(op: Any) -> Step:
    op.create_adam(0, LR, *BETAS, EPS, DECAY, True, False)
    return lambda n, p, g, m, v: op.adam_update(0, n, LR, *BETAS, EPS, DECAY, True, p, g, m, v)


def cpu_adagrad(op: Any) -> Step:
    op.create_adagrad(0, LR, EPS, 0.0, False)
    return lambda n, p, g, m, v: op.adagrad_update(0, n, LR, EPS, 0.0, p, g, v)


def cpu_lion(op: Any) -> Step:
    op.create_lion(0, LR, *BETAS, DECAY, False)
    return lambda n, p, g, m, v: op.lion_update(0, n, LR, *BETAS, DECAY, p, g, m)


def reflow_cpu_adam(op: Any) -> Step:
    op.reflow_create_adam(0)
    update = op.reflow_adam_update_state_halfgrad
    return lambda n, p, g, m, v: update(0, n, LR, *BETAS, EPS, DECAY, True, p, g.bfloat16(), m, v, 1.0)


def reflow_cpu_lion(op: Any) -> Step:
    op.reflow_create_lion(0)
    update = op.reflow_lion_update_state_halfgrad
    return lambda n, p, g, m, v: update(0, n, LR, *BETAS, DECAY, p, g.bfloat16(), m, 1.0)


def fused_adam(op: Any) -> Step:
    return lambda n, p, g, m, v: op.multi_tensor_adam(
        2**16, no_overflow(p), [[g], [p], [m], [v]], LR, *BETAS, EPS, n, 1, 1, DECAY
    )


def fused_lion(op: Any) -> Step:
    return lambda n, p, g, m, v: op.multi_tensor_lion(2**16, no_overflow(p), [[g], [p], [m]], LR, *BETAS, n, DECAY)


def fused_lamb(op: Any) -> Step:
    return lambda n, p, g, m, v: op.lamb(p, p.new_empty(0), m, v, g, LR, *BETAS, 10, 0.01, EPS, 1, n, 1, 0, DECAY)


def no_overflow(like: Any) -> Any:
    return like.new_zeros(1, dtype=torch.int32)


OPTIMIZERS: dict[str, tuple[Callable[[Any], Step], Step]] = {
    "cpu_adam": (cpu_adam, adamw),
    "cpu_adagrad": (cpu_adagrad, adagrad),
    "cpu_lion": (cpu_lion, lion),
    "reflow_cpu_adam": (reflow_cpu_adam, adamw),
    "reflow_cpu_lion": (reflow_cpu_lion, lion),
    "fused_adam": (fused_adam, adamw),
    "fused_lion": (fused_lion, lion),
    "fused_lamb": (fused_lamb, lamb),
}


def compare(step: Step, reference: Step, dtype: Any, device: str, first: int) -> None:
    """Compare three steps. The reference starts each from the op's state, so that rounding cannot add up."""
    torch.manual_seed(0)
    p, m, v = (start.to(device, dtype) for start in (torch.randn(SIZE), torch.zeros(SIZE), torch.zeros(SIZE)))
    signs = torch.randn(SIZE).sign()  # Fixed signs keep Lion's sign away from zero.
    tolerance = 1e-4 if dtype == torch.float32 else 2**-7
    for number in range(first, first + 3):
        g = (signs * (torch.rand(SIZE) + 0.5)).bfloat16().to(device, dtype)
        expected = [tensor.double() for tensor in (p, g, m, v)]
        reference(number, *expected)
        step(number, p, g, m, v)
        for found, wanted in zip((p, m, v), (expected[0], *expected[2:])):
            if not torch.allclose(found.double(), wanted, rtol=tolerance, atol=tolerance / 10):
                worst = (found.double() - wanted).abs().max().item()
                raise AssertionError(f"in {dtype} it differs from the reference by up to {worst:.3g}")


def write_and_read(op: Any) -> None:
    """Use a small tensor of bytes, since early releases oversize other locked tensors and little may be locked."""
    handle = op.aio_handle(2**12, 4, False, False, 1)
    written, read = (handle.new_cpu_locked_tensor(2**14, torch.empty(0, dtype=torch.uint8)) for _ in range(2))
    written.random_()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        handle.sync_pwrite(written, f"{folder}/tensor")
        handle.sync_pread(read, f"{folder}/tensor")
    if not torch.equal(written, read):
        raise AssertionError("it read back other bytes than it wrote")


def can_do_direct_io() -> bool:
    try:
        os.close(os.open("direct", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        return False
    return True


def run(op: Any, subject: dict[str, Any]) -> Iterator[str]:
    name = subject["op"]
    if name == "async_io" and can_do_direct_io():
        write_and_read(op)
        yield "ran write and read"
    if name in OPTIMIZERS:
        make_step, reference = OPTIMIZERS[name]
        device = "cuda" if subject["needs_gpu"] and name.startswith("fused") else "cpu"
        step = make_step(op)
        for number, label in enumerate(subject["types"]):
            compare(step, reference, TYPES[label], device, first=1 + 3 * number)
            yield f"ran {label}" + " on a GPU" * (device == "cuda")
