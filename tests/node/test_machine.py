import re
import subprocess
import sys
from pathlib import Path

import pytest

import lab
from dsprebuild.accelerators.arch import Arch
from dsprebuild.accelerators.cuda.devices import Device, visible
from dsprebuild.errors import UsageError
from dsprebuild.model.cpu import level_of
from dsprebuild.node import elf
from dsprebuild.node.facts import cpu_level
from dsprebuild.node.finding import environment_at, find_environment
from dsprebuild.node.libraries import Libraries
from dsprebuild.providers.catalog import available_ops, training_set
from support import driver
from support.processes import run

DEVICES = [Device("GPU-aa11", Arch(7, 5)), Device("GPU-bb22", Arch(8, 0))]


def test_cpuid_agrees_with_the_kernel():
    assert cpu_level() == level_of(set(re.search(r"flags\s*:(.*)", Path("/proc/cpuinfo").read_text())[1].split()))


@pytest.mark.parametrize(("model", "level"), [("Nehalem", 2), ("Haswell-v4", 3)])
def test_cpuid_sees_an_emulated_cpu(model, level):
    program = "from dsprebuild.node.facts import cpu_level; print(cpu_level())"
    assert int(run("qemu-x86_64", "-cpu", model, sys.executable, "-c", program).stdout) == level


@pytest.mark.parametrize(
    ("listed", "order", "numbers"),
    [
        ("", "", []),
        ("-1", "", []),
        ("1", "PCI_BUS_ID", [1]),
        ("0,7,1", "PCI_BUS_ID", [0]),
        ("1", "", [0, 1]),
        ("GPU-bb", "", [1]),
        ("MIG-1234", "", [0, 1]),
    ],
)
def test_visible_devices(listed, order, numbers):
    variables = {"CUDA_VISIBLE_DEVICES": listed, "CUDA_DEVICE_ORDER": order}
    assert visible(DEVICES, variables) == [DEVICES[number] for number in numbers]


def test_gpus_come_from_the_management_library(tmp_path):
    program = "from dsprebuild.accelerators.cuda.devices import find_gpus; g = find_gpus(); print(*g.archs, g.driver)"
    assert run(sys.executable, "-c", program, variables=driver.gpus(tmp_path, 80, 75, 80)).stdout == "7.5 8.0 (12, 2)\n"


@pytest.mark.parametrize("name", ["cpu", "cu124"])
def test_files_tell_what_torch_itself_would(name):
    prefix = lab.environment(name)
    environment = find_environment(str(prefix))
    found = environment.stack("deepspeed")
    program = "import torch; print(torch.__version__, torch.version.cuda or '', torch._C._GLIBCXX_USE_CXX11_ABI)"
    assert run(prefix / "bin/python", "-c", program).stdout == f"{found.torch} {found.cuda} {found.cxx11_abi}\n"
    assert environment_at(prefix).stack("deepspeed") == found
    c10 = environment.torch / "lib/libc10.so"
    assert f"Build ID: {elf.build_id(c10)}" in run("readelf", "-n", c10, status=None).stdout


def test_the_probe_runs_no_code_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    assert find_environment(str(lab.environment("cpu"))).version_of("deepspeed") == "0.20.3"


def test_a_python_that_is_slow_to_start_is_not_called_a_wrong_one(monkeypatch):
    def hang(command, *, timeout, **_):
        raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setattr(subprocess, "run", hang)
    with pytest.raises(UsageError, match="60 seconds"):
        find_environment(sys.executable)


def test_the_training_set_follows_the_release_and_the_accelerator():
    environment = find_environment(str(lab.environment("cu124")))
    cuda = ["async_io", "cpu_adagrad", "cpu_adam", "cpu_lion", "fused_adam", "fused_lamb", "fused_lion"]
    assert training_set(environment, "cuda") == cuda
    assert training_set(environment, "cpu") == ["async_io", "cpu_adam", "deepspeed_shm_comm", "fused_adam"]
    assert "transformer_inference" in available_ops(environment, "cuda")


def test_libraries_are_found_in_torchs_packages_and_on_the_library_path(monkeypatch):
    old = lab.conda_package("libstdcxx-ng 8.5.*") / "lib"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(old))
    environment = find_environment(str(lab.environment("cu124")))
    libraries = Libraries(environment._replace(base_prefix=environment.prefix))
    assert "site-packages/nvidia/curand" in str(libraries.find("libcurand.so.10"))
    assert libraries.symbol_version("GLIBCXX") == (3, 4, 25)
    assert libraries.find("libnothing.so.1") is None
