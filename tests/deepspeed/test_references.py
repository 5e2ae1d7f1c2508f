"""The reference checks, on optimizers in plain torch that have each kind of DeepSpeed's defects."""

import json

import lab
from support.processes import run

REFERENCES = lab.CHECKOUT / "prebuild/providers/deepspeed/scripts/references.py"

PROGRAM = """
import json, runpy, sys, torch

class Op:
    def __init__(self, fault):
        self.fault = fault

    def create_adagrad(self, *_):
        pass

    def adagrad_update(self, _, number, lr, eps, decay, p, g, v):
        decayed = g + decay * p
        v += decayed**2
        step = lr * (g if self.fault == "decay" else decayed) / (v.sqrt() + eps)
        if self.fault == "refusal" and not p.is_contiguous():
            raise RuntimeError("A tensor was not contiguous.")
        if self.fault == "narrow vectors":  # These are the last 8 that a vector of that width takes.
            step.view(-1)[p.numel() // 16 * 16 : p.numel() // 8 * 8] = 0
        (p.contiguous() if self.fault == "copy" else p).sub_(step)

    def multi_tensor_adam(self, _, flag, lists, lr, first, second, eps, number, mode, is_corrected, decay):
        (g,), (p,), (m,), (v,) = lists
        kind = torch.optim.AdamW if mode or self.fault == "mode" else torch.optim.Adam
        optimizer, p.grad = kind([p], lr, (first, second), eps, decay), g
        optimizer.state[p] = dict(step=torch.tensor(number - 1.0), exp_avg=m, exp_avg_sq=v)
        optimizer.step()

def verdict(op, fault):
    try:
        return list(runpy.run_path(sys.argv[1])["run"](Op(fault), dict(op=op, needs_gpu=False, types=["fp32"])))
    except AssertionError:
        return "wrong"

print(json.dumps([verdict(*each) for each in json.loads(sys.argv[2])]))
"""


def test_each_kind_of_defect_is_found_and_a_right_op_passes(cpu_base):
    expected = {
        ("cpu_adagrad", ""): ["ran fp32"],
        ("cpu_adagrad", "refusal"): ["ran fp32"],
        ("cpu_adagrad", "decay"): "wrong",
        ("cpu_adagrad", "copy"): "wrong",
        ("cpu_adagrad", "narrow vectors"): "wrong",
        ("fused_adam", ""): ["ran fp32"],
        ("fused_adam", "mode"): "wrong",
    }
    found = json.loads(run(cpu_base / "bin/python", "-c", PROGRAM, REFERENCES, json.dumps([*expected])).stdout)
    assert dict(zip(expected, found, strict=True)) == expected
