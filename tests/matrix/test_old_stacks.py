"""The stacks of the classic reports: a job fails on each, `fix` reads its log, and the job then needs no toolchain.

The GPU is a stand-in, so CUDA ops are loaded and not run.
"""

import json
import shutil
import sys
import zipfile

import lab
from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.builder.toolchain.managed import managed_toolkit
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from support import cuda_mirror, driver
from support.artifacts import settings
from support.processes import as_a_user, dsprebuild, run, without_toolchain
from support.scripts import PRETENDED_GPU

BUILD_DIR = lab.ROOT / "build-old-stacks"  # The mirror's nvcc must not pass for NVIDIA's in other builds.
FUSED_ADAM = """
torch.cuda.IntTensor = torch.IntTensor  # The optimizer makes one on the GPU, after it has loaded its op.
from deepspeed.ops.adam import FusedAdam
FusedAdam([torch.zeros(1, requires_grad=True)])
print('cured')
"""
LOAD_CPU_ADAM = "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"
CPU_ADAM_STEP = """
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
p = torch.ones(5000, requires_grad=True)
p.grad = torch.ones(5000)
DeepSpeedCPUAdam([p], lr=0.1, weight_decay=0).step()
assert torch.allclose(p, torch.full_like(p, 0.9))
print('cured')
"""


class Site:
    """A user's environment, with nothing of ours, on a host that each test breaks in its own way."""

    def __init__(self, name, folder):
        self.prefix = lab.clone(lab.environment(name), folder / "env", copy=["deepspeed"])
        self.log = folder / "job.out"
        self.host = []  # the start of each command that runs there
        path = f"{lab.environment(name)}/bin:/usr/bin:/bin"
        self.variables = as_a_user(folder) | driver.gpus(folder, 80) | {"PATH": path, "CUDA_HOME": folder / "none"}

    def fails(self, program, message):
        job = run(*self.host, self.prefix / "bin/python", "-c", program, variables=self.variables, status=1)
        self.log.write_text(job.stdout + job.stderr)
        assert message in self.log.read_text()

    def fix(self, *arguments, python=sys.executable):
        ours = {"DSPREBUILD_BUILD_DIR": BUILD_DIR, "DSPREBUILD_CUDA_MIRROR": cuda_mirror.mirror()}
        command = [*cuda_mirror.dsprebuild_with_its_pins(python), "fix", "--log", self.log, "--yes", "--json"]
        process = run(
            *self.host, *command, "--cpu", level_name(cpu_level()), *arguments, variables=self.variables | ours
        )
        published = {each["op"]: each for each in json.loads(process.stdout)["published"]}
        for op, each in published.items():
            print(f"\n| `{op}` | {', '.join(each['checks'][1:])} | {each['compiler']} {each['nvcc']} |")
        return published

    def trains(self, program):
        hidden = [*without_toolchain(self.prefix), "--tmpfs", BUILD_DIR, "--tmpfs", cuda_mirror.mirror()]
        variables = self.variables | {"CUDA_HOME": None}
        assert run(*hidden, self.prefix / "bin/python", "-c", program, variables=variables).stdout.endswith("cured\n")


def toolkit_of(folder, *components):
    for component in components:
        shutil.copytree(cuda_mirror.unpacked(component), folder, symlinks=True, dirs_exist_ok=True)
    return folder


def test_python_38_with_an_nvcc_but_no_gcc(tmp_path, own_wheel):
    """dsprebuild is installed into the environment itself, so the builder runs on Python 3.8 too."""
    site = Site("py38", tmp_path)
    site.variables["CUDA_HOME"] = toolkit_of(tmp_path / "cuda", "cuda_nvcc", "cuda_cudart", "cuda_cccl")
    site.host = without_toolchain()
    site.fails(PRETENDED_GPU + FUSED_ADAM, "c++")
    lab.install(site.prefix, f"{own_wheel}[build]")
    built = site.fix("--ops", "fused_adam", python=site.prefix / "bin/python")["fused_adam"]
    assert (built["compiler"][:6], built["nvcc"]) == ("g++ 11", "nvcc 11.8.89 (system)")
    site.trains(PRETENDED_GPU + FUSED_ADAM)
    for command in ("status", "fetch", "list", "verify", "doctor", "pin"):
        run(site.prefix / "bin/dsprebuild", command, variables=site.variables)


def test_cuda_11_with_toolkit_12_only_and_no_python_headers(tmp_path):
    site = Site("cu117", tmp_path)
    site.variables["CUDA_HOME"] = managed_toolkit(Conda(settings(build_dir=lab.BUILD_DIR)), (12, 1)).nvcc.parent.parent
    site.host = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", lab.interpreter("3.10").parent.parent / "include"]
    site.fails(PRETENDED_GPU + FUSED_ADAM, "Error building extension")
    assert site.fix("--ops", "fused_adam")["fused_adam"]["nvcc"] == "nvcc 11.8.89 (managed)"
    site.trains(PRETENDED_GPU + FUSED_ADAM)


def test_an_nvcc_without_the_runtimes_headers(tmp_path):
    site = Site("cu117", tmp_path)
    site.variables["CUDA_HOME"] = toolkit_of(tmp_path / "cuda", "cuda_nvcc")
    site.fails(PRETENDED_GPU + FUSED_ADAM, "cuda_runtime.h: No such file")
    assert site.fix("--ops", "fused_adam")["fused_adam"]["nvcc"] == "nvcc 11.8.89 (system)"
    site.trains(PRETENDED_GPU + FUSED_ADAM)


def test_torch_113_with_no_nvcc(tmp_path):
    """This torch brings no cuRAND, which its `cpu_adam` calls, so the wheel has to."""
    site = Site("torch113", tmp_path)
    site.fails(PRETENDED_GPU + FUSED_ADAM, "nvcc")
    assert site.fix("--ops", "cpu_adam").keys() >= {"fused_adam", "cpu_adam"}
    site.trains(f"{PRETENDED_GPU}{LOAD_CPU_ADAM}\n{FUSED_ADAM}")
    with zipfile.ZipFile(next(tmp_path.rglob("dsprebuild_cpu_adam_*.whl"))) as wheel:
        assert any(name.endswith("/libcurand.LICENSE") for name in wheel.namelist())


def test_torch_112_gets_its_cpu_ops_and_the_way_to_the_rest(tmp_path):
    site = Site("torch112", tmp_path)
    site.variables["TEST_GPUS"] = ""
    site.host = without_toolchain()
    site.fails(CPU_ADAM_STEP, "c++")
    assert site.fix("--ops", "cpu_adam", "--accelerator", "cpu")["cpu_adam"]["checks"][-1].startswith("ran")
    site.trains(CPU_ADAM_STEP)
    assert "1.12.1+cu116" in dsprebuild("build", "--python", site.prefix, "--arch", "7.0", status=2).stderr


def test_condas_old_libstdcxx(tmp_path):
    site = Site("cu124", tmp_path)
    site.variables["TEST_GPUS"] = ""
    site.variables["LD_PRELOAD"] = lab.conda_package("libstdcxx-ng 8.5.*") / "lib/libstdc++.so.6"
    site.fails(CPU_ADAM_STEP, "not found (required by")
    site.fix("--ops", "cpu_adam")
    site.trains(CPU_ADAM_STEP)
