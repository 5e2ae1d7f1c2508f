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


KERNEL = """
#include <cuda_profiler_api.h>
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == {arch} && !defined({macro})
#error The target has lost its suffix.
#endif
static_assert(K == 7, "nvcc has not read its variable.");
__global__ void kernel(int* x) {{ *x = 1; }}
"""


@pytest.mark.parametrize(
    ("base", "target", "macro", "asking"),
    [
        ("cu124", "9.0a", "__CUDA_ARCH_FEAT_SM90_ALL", "os.environ['TORCH_CUDA_ARCH_LIST'] = arch"),
        ("cu124", "9.0a", "__CUDA_ARCH_FEAT_SM90_ALL", "flags += [f'-gencode=arch=compute_{sm},code=sm_{sm}']"),
        ("cu130", "10.0f", "__CUDA_ARCH_FAMILY_SPECIFIC__", "flags += [f'-gencode arch=compute_{sm},code=sm_{sm}']"),
    ],
    ids=["list", "flag", "family"],
)
def test_a_suffix_and_nvccs_variables_are_built_and_matched_as_asked(base, target, macro, asking, env_from, tmp_path):
    python, plain = env_from(lab.environment(base), "env", without=["deepspeed"]) / "bin/python", target[:-1]
    job = f"""
    arch, flags, os.environ["NVCC_APPEND_FLAGS"] = sys.argv[1], ["-x cu"], f"-DK={{sys.argv[2]}}"
    sm = arch.replace(".", "")
    {asking}
    tell(module(sources=["kernel.cuh"], extra_cuda_cflags=flags).answer)
    """
    script, number = write_project(tmp_path / "project", job), plain.replace(".", "")
    (script.parent / "src/kernel.cuh").write_text(KERNEL.format(arch=f"{number}0", macro=macro))
    command = [python, script, target, "7"]
    assert record_then_serve(command, command, tmp_path, "--arch", f"8.0;{plain}") == ([f"8.0;{target}"], [42])

    def error(gpu, *arguments):
        node = {"DSPREBUILD_ON_EXTENSION_MISS": "error", **driver.gpus(tmp_path, gpu)}
        return run(python, script, *arguments, variables=node, status=None).stderr

    assert "Error" not in error(number, target, "7")
    assert "MissError" in error(number, plain, "7") and "MissError" in error(number, target, "8")
    assert "--arch '7.5'" in error(75, target, "7")


def test_a_kernel_with_torchs_cuda_headers_is_served_in_another_environment(env_from, tmp_path):
    job = """
    source = "#include <ATen/cuda/CUDAContext.h>\\n__global__ void kernel() {}\\nint answer() { return 42; }"
    tell(cpp_extension.load_inline("real", "int answer();", source, ["answer"], extra_ldflags=["-lcublas"]).answer())
    """
    prefixes = [env_from(lab.environment("cu124"), name, without=["deepspeed"]) for name in ("first", "second")]
    commands = [[prefix / "bin/python", write_project(prefix / "project", job)] for prefix in prefixes]
    assert record_then_serve(*commands, tmp_path, "--arch", "8.0") == (["8.0"], [42])
