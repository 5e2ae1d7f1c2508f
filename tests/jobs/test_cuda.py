"""Real CUDA ops in the cu124 environment. They are compiled and loaded; no GPU code runs."""

import re
import zipfile

import pytest

import lab
from support import driver
from support.processes import dsprebuild, dsprebuild_json, run, second_tries, without_toolchain
from support.scripts import BUILDERS_ONLY, GPU_NODE

LOAD = "from deepspeed.ops.op_builder import FusedAdamBuilder; print(FusedAdamBuilder().load().multi_tensor_adam)"


@pytest.fixture(scope="module")
def prefix(once_a_run, own_wheel):
    return once_a_run("cu124", lambda prefix: lab.install(lab.clone(lab.environment("cu124"), prefix), own_wheel))


@pytest.fixture(scope="module")
def cache(once_a_run):
    def make(folder):
        arguments = [
            "--arch",
            "7.0;7.5;8.0",
            "--cpu",
            "v3",
            "--ops",
            "fused_adam,cpu_adam",
            "--cache",
            folder / "cache",
        ]
        assert not second_tries(dsprebuild_json("build", "--python", lab.environment("cu124"), *arguments))

    return once_a_run("cu124-ops", make) / "cache"


@pytest.fixture(autouse=True)
def on_a_node(cache, isolated, monkeypatch):
    monkeypatch.setenv("DSPREBUILD_CACHE", str(cache))
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")


def test_cuobjdump_finds_all_three_archs(cache, tmp_path):
    for wheel in cache.glob("wheels/*/dsprebuild_fused_adam_*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(tmp_path)
    cuobjdump = lab.conda_package("cuda-cuobjdump 12.4.*") / "bin/cuobjdump"
    listing = "".join(run(cuobjdump, "--list-elf", binary).stdout for binary in tmp_path.rglob("*.so"))
    assert sorted(re.findall(r"sm_\d+", listing)) == ["sm_70", "sm_75", "sm_80"]


def test_status_describes_other_nodes(prefix):
    hits = dsprebuild_json("status", "--python", prefix, "--accelerator", "cuda", "--arch", "8.6")["ops"]
    assert {each["op"]: each["artifact"]["checks"][-1] for each in hits}["cpu_adam"] == "ran bf16"
    miss = dsprebuild("status", "--python", prefix, "--accelerator", "cuda", "--arch", "6.0", status=1)
    assert "7.0;7.5;8.0" in miss.stdout and "arch 6.0" in miss.stdout
    assert "--ops fused_adam --arch '6.0'" in miss.stderr


def test_the_real_cuda_op_loads_with_no_toolkit(prefix, tmp_path):
    program = f"{LOAD}; import torch; print(torch.cuda.is_initialized())"
    output = run(*without_toolchain(prefix), prefix / "bin/python", "-c", program).stdout
    assert re.search(r"<built-in method multi_tensor_adam .*>\nFalse\n$", output)
    assert not (tmp_path / "jit").exists()


def test_a_runtime_image_imports_deepspeed_and_runs_no_compiler(prefix, tmp_path):
    command = [*without_toolchain(prefix), prefix / "bin/python", "-c", f"{GPU_NODE}\nimport deepspeed\n{LOAD}"]
    node = driver.gpus(tmp_path, 80)
    assert "multi_tensor_adam" in run(*command, variables=node).stdout
    assert run(*command, variables=node | {"DSPREBUILD_DISABLE": 1}, status=None).returncode != 0


def test_a_node_with_a_gpu_that_was_not_built_for_is_refused_at_load(prefix, tmp_path):
    process = run(prefix / "bin/python", "-c", BUILDERS_ONLY + LOAD, variables=driver.gpus(tmp_path, 80, 90), status=1)
    assert "on arch 9.0" in process.stderr
    assert re.search("--arch '8.0;9.0' .*--mixed", process.stderr)


def test_a_cpp_exception_crosses_the_old_abi(prefix):
    program = """
import torch
from deepspeed.ops.op_builder import CPUAdamBuilder
op = CPUAdamBuilder().load()
op.create_adam(0, 0.1, 0.9, 0.999, 1e-8, 0, True, False)
op.adam_update(0, 1, 0.1, 0.9, 0.999, 1e-8, 0, True, *[torch.ones(9).int()] * 4)
"""
    process = run(prefix / "bin/python", "-c", BUILDERS_ONLY + program, status=1)
    assert "RuntimeError: Adam optimizer with param type Int" in process.stderr
