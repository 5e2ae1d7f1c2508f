"""Bad requests get one paragraph, before anything is compiled."""

import sys

import pytest

import lab
from support.processes import dsprebuild, run
from support.relabelled import relabelled


def refusal(tmp_path, *arguments, status=2, **variables):
    variables["DSPREBUILD_BUILD_DIR"] = tmp_path / "build"
    process = dsprebuild("build", *arguments, status=status, variables=variables)
    [line] = process.stderr.splitlines()
    assert not process.stdout
    assert not (tmp_path / "build").exists()
    return line


@pytest.mark.parametrize(
    ("environment", "arguments", "message"),
    [
        ("cpu", "--ops cpu_adm", "mean 'cpu_adam'?"),
        ("cu124", "--arch 7.0;8.x", "'8.x' is not"),
        ("cu124", "--arch 12.0", "CUDA 12.8"),
        ("cu124", "--arch 8.0 --accelerator cpu", "Leave out"),
        ("cpu", "--cpu native", "'native' is not"),
        ("cpu", "--from-config nothing.json", "Cannot read nothing.json"),
        ("cpu", "--cache ftp://host/ops", "cache location"),
    ],
)
def test_bad_usage(tmp_path, environment, arguments, message):
    variables = {"DS_ACCELERATOR": "cpu"} if environment == "cpu" else {}
    assert message in refusal(tmp_path, "--python", lab.environment(environment), *arguments.split(), **variables)


def test_no_arch_and_no_gpu(tmp_path):
    assert "--arch '7.0;7.5;8.0'" in refusal(tmp_path, "--python", lab.environment("cu124"), CUDA_VISIBLE_DEVICES="")


def test_an_unsupported_accelerator(tmp_path):
    assert "not the xpu accelerator" in refusal(tmp_path, "--python", lab.environment("cpu"), DS_ACCELERATOR="xpu")


def test_volta_on_cuda_13(tmp_path):
    line = refusal(tmp_path, "--python", relabelled(tmp_path, "'12.4'", "'13.0'"), "--arch", "7.0;8.0")
    assert "CUDA 13.0" in line and "arch 7.0" in line and "CUDA 12.x" in line


def test_an_arch_for_a_torch_without_cuda(tmp_path):
    assert "is CPU-only" in refusal(tmp_path, "--python", relabelled(tmp_path, "'12.4'", "None"), "--arch", "8.0")


def test_rocm(tmp_path):
    assert "not ROCm" in refusal(tmp_path, "--python", relabelled(tmp_path, "= None", "= '6.2'"))


def test_a_target_without_torch_or_deepspeed(tmp_path):
    assert "no torch" in refusal(tmp_path, "--python", sys.executable)
    prefix = lab.clone(lab.environment("cpu"), tmp_path / "env")
    (lab.site_packages(prefix) / "deepspeed").unlink()
    assert "as deepspeed" in refusal(tmp_path, "--python", prefix)
    assert "Cannot run" in refusal(tmp_path, "--python", tmp_path / "nothing")


def test_an_unwritable_cache(cpu_base, tmp_path):
    read_only = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", tmp_path, tmp_path]
    process = run(*read_only, sys.executable, "-m", "dsprebuild", "build", "--python", cpu_base, status=1)
    [error] = process.stderr.splitlines()
    assert f"{tmp_path}/cache: Read-only" in error and "--cache" in error


def test_a_command_that_lacks_its_extra_says_which(cpu_env):
    assert "needs the 'build' extra" in run(cpu_env / "bin/dsprebuild", "build", status=1).stderr
