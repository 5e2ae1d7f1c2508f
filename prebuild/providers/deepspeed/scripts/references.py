"""This script runs DeepSpeed's optimizers and `async_io` against plain torch. The builder's check calls `run`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch

Step = Callable[[int, Any, Any, Any, Any], object]  # number, parameters, gradients and two states

# The size is 127 more than a multiple of 128, so every loop gets a share, from the widest vectors down to scalars.
# It also fills more than one of a fused kernel's chunks.
SHAPE = (127, 641)
LR, BETAS, EPS = 0.05, (0.9, 0.99), 1e-8
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Case(NamedTuple):
    name: str
    decay: float = 0.1
    is_adamw: bool = True  # Otherwise Adam adds the decay to the gradient. The other optimizers have one mode.
    is_transposed: bool = False


CASES = (
    Case("without weight decay", decay=0.0),
    Case("with weight decay"),
    Case("with adam_w_mode off", is_adamw=False),
    Case("on non-contiguous tensors", is_transposed=True),
)


def adam(case: Case, number: int, p: Any, g: Any, m: Any, v: Any) -> None:
    g = g if case.is_adamw else g + case.decay * p
    m.lerp_(g, 1 - BETAS[0])
    v.lerp_(g * g, 1 - BETAS[1])
    update = m / (1 - BETAS[0] ** number) / ((v / (1 - BETAS[1] ** number)).sqrt() + EPS)
    p.sub_(LR * (update + case.decay * p if case.is_adamw else update))


def adagrad(case: Case, number: int, p: Any, g: Any, m: Any, v: Any) -> None:
    g = g + case.decay * p
    v.add_(g * g)
    p.sub_(LR * g / (v.sqrt() + EPS))


def lion(case: Case, number: int, p: Any, g: Any, m: Any, v: Any) -> None:
    p.sub_(LR * (m.lerp(g, 1 - BETAS[0]).sign() + case.decay * p))
    m.lerp_(g, 1 - BETAS[1])


def lamb(case: Case, number: int, p: Any, g: Any, m: Any, v: Any) -> None:
    m.lerp_(g, 1 - BETAS[0])
    v.lerp_(g * g, 1 - BETAS[1])
    update = m / (v.sqrt() + EPS) + case.decay * p
    p.sub_(LR * (p.norm() / update.norm()).clamp(0.01, 10) * update)


def cpu_adam(op: Any, case: Case) -> Step:
    op.create_adam(0, LR, *BETAS, EPS, case.decay, case.is_adamw, False)
    return lambda n, p, g, m, v: op.adam_update(0, n, LR, *BETAS, EPS, case.decay, True, p, g, m, v)


def cpu_adagrad(op: Any, case: Case) -> Step:
    op.create_adagrad(0, LR, EPS, case.decay, False)
    return lambda n, p, g, m, v: op.adagrad_update(0, n, LR, EPS, case.decay, p, g, v)


def cpu_lion(op: Any, case: Case) -> Step:
    op.create_lion(0, LR, *BETAS, case.decay, False)
    return lambda n, p, g, m, v: op.lion_update(0, n, LR, *BETAS, case.decay, p, g, m)


def reflow_cpu_adam(op: Any, case: Case) -> Step:
    op.reflow_create_adam(0, adamw_mode=case.is_adamw)
    update = op.reflow_adam_update_state_halfgrad
    return lambda n, p, g, m, v: update(0, n, LR, *BETAS, EPS, case.decay, True, p, g.bfloat16(), m, v, 1.0)


def reflow_cpu_lion(op: Any, case: Case) -> Step:
    op.reflow_create_lion(0)
    update = op.reflow_lion_update_state_halfgrad
    return lambda n, p, g, m, v: update(0, n, LR, *BETAS, case.decay, p, g.bfloat16(), m, 1.0)


def fused_adam(op: Any, case: Case) -> Step:
    return lambda n, p, g, m, v: op.multi_tensor_adam(
        2**16, no_overflow(p), [[g], [p], [m], [v]], LR, *BETAS, EPS, n, int(case.is_adamw), 1, case.decay
    )


def fused_lion(op: Any, case: Case) -> Step:
    return lambda n, p, g, m, v: op.multi_tensor_lion(2**16, no_overflow(p), [[g], [p], [m]], LR, *BETAS, n, case.decay)


def fused_lamb(op: Any, case: Case) -> Step:
    return lambda n, p, g, m, v: op.lamb(p, p.new_empty(0), m, v, g, LR, *BETAS, 10, 0.01, EPS, 1, n, 1, 0, case.decay)


def no_overflow(like: Any) -> Any:
    return like.new_zeros(1, dtype=torch.int32)


OPTIMIZERS: dict[str, tuple[Callable[[Any, Case], Step], Callable[..., None]]] = {
    "cpu_adam": (cpu_adam, adam),
    "cpu_adagrad": (cpu_adagrad, adagrad),
    "cpu_lion": (cpu_lion, lion),
    "reflow_cpu_adam": (reflow_cpu_adam, adam),
    "reflow_cpu_lion": (reflow_cpu_lion, lion),
    "fused_adam": (fused_adam, adam),
    "fused_lion": (fused_lion, lion),
    "fused_lamb": (fused_lamb, lamb),
}


def compare(step: Step, reference: Callable[..., None], case: Case, dtype: Any, device: str) -> None:
    """Compare three steps. The reference starts each from the op's state, so that rounding cannot add up."""

    def placed(tensor: Any) -> Any:
        return tensor.to(device, dtype).t() if case.is_transposed else tensor.to(device, dtype)

    torch.manual_seed(0)
    # The signs are fixed and the decay is small, so no sum comes near zero, where rounding could turn its sign.
    p, m, v = map(placed, (torch.randn(SHAPE).clamp(-3, 3), torch.zeros(SHAPE), torch.zeros(SHAPE)))
    signs = torch.randn(SHAPE).sign()
    tolerance = 1e-4 if dtype == torch.float32 else 2**-7
    for number in (1, 2, 3):
        g = placed((signs * (torch.rand(SHAPE) + 0.5)).bfloat16())
        expected = [tensor.double() for tensor in (p, g, m, v)]
        reference(case, number, *expected)
        try:
            step(number, p, g, m, v)
        except RuntimeError as refusal:
            if case.is_transposed and "contiguous" in str(refusal):
                return
            raise
        for found, wanted in zip((p, m, v), (expected[0], *expected[2:])):
            if not torch.allclose(found.double(), wanted, rtol=tolerance, atol=tolerance / 10):
                worst = (found.double() - wanted).abs().max().item()
                raise AssertionError(f"in {dtype} and {case.name}, it differs from the reference by up to {worst:.3g}")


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
        for label in subject["types"]:
            for case in CASES:
                if case.is_adamw or reference is adam:
                    compare(make_step(op, case), reference, case, TYPES[label], device)
            yield f"ran {label} on a GPU" if device == "cuda" else f"ran {label}"
