"""Projects from PyPI, unchanged, and the oldest and newest torch. CUDA code is loaded, and not run."""

import json

import pytest

import lab
from support import driver
from support.extensions import hardware, told, write_project
from support.processes import dsprebuild, run, without_toolchain

pytestmark = pytest.mark.matrix

QUANTO = """
import torch, optimum.quanto
print("told:", torch.ops.quanto.unpack(torch.tensor([0b11100100], dtype=torch.uint8), 2).tolist())
"""
QTORCH = """
import torch
from qtorch.quant import fixed_point_quantize
print("told:", fixed_point_quantize(torch.tensor([0.3, 1.6]), wl=4, fl=1, rounding="nearest").tolist())
"""
RWKV = """
import json, os, torch
os.environ["RWKV_CUDA_ON"] = "1"
import rwkv.model
print("told:", json.dumps([rwkv.model.DISABLE_CUBLAS_GEMM, str(torch.ops.rwkv.wkv_forward)]))
"""


def record_then_serve(recorded, served, tmp_path, *flags):
    """Returns what was published, and what the job tells on an A100 node that has no compiler."""
    command = ["build", *flags, "--jobs", 1, "--json", "--record", "--", *recorded]
    published = json.loads(dsprebuild(*command).stdout)["published"]
    node = {"DSPREBUILD_ON_EXTENSION_MISS": "error", "DSPREBUILD_STORE": tmp_path / "node", **driver.gpus(tmp_path, 80)}
    output = run(*without_toolchain(served[0].parent.parent), *served, variables=node).stdout
    assert not list(tmp_path.glob("jit/**/*.so"))
    return [hardware(each) for each in published], told(output)


@pytest.mark.parametrize(
    ("base", "requirements", "program", "needs", "expected"),
    [
        ("cpu", ["optimum-quanto==0.2.7"], QUANTO, "any hardware", [0, 1, 2, 3]),
        ("cpu", ["qtorch==0.3.0"], QTORCH, "any hardware", [0.5, 1.5]),
        ("cu124", ["--no-deps", "rwkv==0.8.32"], RWKV, "8.0", [False, "rwkv.wkv_forward"]),
    ],
    ids=["optimum-quanto", "qtorch", "rwkv"],
)
def test_a_project_loads_its_extension_from_another_install(
    base, requirements, program, needs, expected, env_from, tmp_path
):
    prefixes = [env_from(lab.environment(base), name, without=["deepspeed"]) for name in ("first", "second install")]
    commands = [[lab.install(prefix, *requirements) / "bin/python", "-c", program] for prefix in prefixes]
    flags = ["--arch", "8.0"] * (base != "cpu")
    assert record_then_serve(*commands, tmp_path, *flags) == ([needs], expected)


@pytest.mark.parametrize("base", ["torch112", "py38", "cu132"])
def test_each_series_of_torch(base, env_from, tmp_path):
    """`load_inline` takes its arguments in another order from torch 2.7 on."""
    python = env_from(lab.environment(base), "env", without=["deepspeed"]) / "bin/python"
    job = "tell(module().answer, module(1).answer, library().twice(4), inline().answer)"
    commands = [[python, write_project(tmp_path / name, job)] for name in ("first", "second")]
    assert record_then_serve(*commands, tmp_path) == (["any hardware"] * 4, [42, 43, 8, 142])


def test_a_kernel_is_built_for_the_archs_that_are_asked_for_and_not_for_those_in_its_flags(env_from, tmp_path):
    python = env_from(lab.environment("cu124"), "env", without=["deepspeed"]) / "bin/python"
    job = "tell(module(sources=['kernel.cu'], extra_cuda_cflags=[f'-arch=sm_{sys.argv[1]}']).answer)"
    script = write_project(tmp_path / "project", job)
    answer = record_then_serve([python, script, "90a"], [python, script, "80"], tmp_path, "--arch", "8.0;9.0")
    assert answer == (["8.0;9.0a"], [42])
    node = {"DSPREBUILD_ON_EXTENSION_MISS": "error", **driver.gpus(tmp_path, 75)}
    error = run(python, script, "75", variables=node, status=1).stderr
    assert "does not run on arch 7.5" in error and "--arch '7.5'" in error
