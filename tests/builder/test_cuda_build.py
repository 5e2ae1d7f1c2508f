"""A real nvcc and a real CUDA torch, with a kernel that compiles in a second. No GPU code runs."""

import shutil

import pytest

import lab
from support import toy
from support.libraries import library
from support.processes import dsprebuild, dsprebuild_json, run
from support.scripts import BUILDERS_ONLY, PRETENDED_GPU


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    (tmp_path / "build").mkdir()
    (lab.BUILD_DIR / "toolchains").mkdir(parents=True, exist_ok=True)
    (tmp_path / "build/toolchains").symlink_to(lab.BUILD_DIR / "toolchains")
    monkeypatch.setenv("DSPREBUILD_BUILD_DIR", str(tmp_path / "build"))
    return toy.plant_cuda(lab.clone(lab.environment("cu124"), tmp_path / "env", copy=["deepspeed"]))


def build(prefix, *more):
    report = dsprebuild_json("build", "--python", prefix, "--ops", toy.CUDA_OP, "--arch", "8.0", "--cpu", "v3", *more)
    [published] = report["published"]
    return published


def test_a_leftover_cuda_13_is_neither_included_nor_linked(prefix):
    nvidia = lab.site_packages(prefix) / "nvidia"
    real = nvidia.resolve()
    nvidia.unlink()
    library(nvidia / "cu13/lib/libcudart.so.13")
    for package in real.iterdir():
        (nvidia / package.name).symlink_to(package)
    (nvidia / "cu13/include").mkdir()
    (nvidia / "cu13/include/cublas_v2.h").write_text("#error this is CUDA 13's\n")
    kernel = toy.source(prefix).with_suffix(".cu")
    kernel.write_text("#include <cublas_v2.h>\n" + kernel.read_text())
    assert build(prefix)["requirements"]["libraries"] == ["libcudart.so.12"]


def test_a_job_whose_nvcc_gets_more_flags_has_them_obeyed_or_stops(prefix, own_wheel):
    lab.install(prefix, own_wheel)
    flags = {"NVCC_APPEND_FLAGS": "-DK=7"}
    arguments = ["--python", prefix, "--ops", toy.CUDA_OP, "--arch", "8.0", "--cpu", "v3"]
    assert "NVCC_APPEND_FLAGS" in dsprebuild("build", *arguments, variables=flags).stderr

    program = f"""{PRETENDED_GPU}{BUILDERS_ONLY}
from deepspeed.ops.op_builder import SpatialInferenceBuilder
SpatialInferenceBuilder.is_compatible = lambda *_: sys.exit("DeepSpeed compiles")
print(SpatialInferenceBuilder().load().answer)
"""

    def job(**variables):
        process = run(prefix / "bin/python", "-c", program, variables=variables, status=None)
        return (process.stderr + process.stdout).splitlines()[-1]

    assert job(NVCC_APPEND_FLAGS="-allow-unsupported-compiler") == "42"
    assert job(**flags).startswith("dsprebuild.errors.UsageError")
    assert job(**flags, DSPREBUILD_ON_MISS="jit") == "DeepSpeed compiles"


@pytest.mark.matrix
def test_the_audit_tells_plain_specific_and_family_code_apart(tmp_path):
    prefix = toy.plant_cuda(lab.clone(lab.environment("cu130"), tmp_path / "env", copy=["deepspeed"]))
    arguments = ["--python", prefix, "--ops", toy.CUDA_OP, "--arch", "9.0a 10.0f+PTX 12.0", "--cpu", "v3"]
    [needs] = [each["requirements"] for each in dsprebuild_json("build", *arguments)["published"]]
    assert (needs["cubins"], needs["ptx"]) == (["9.0a", "10.0f", "12.0"], ["10.0f"])
    for gpu, status in [("10.3", 0), ("11.0", 1)]:
        dsprebuild("status", *arguments[:4], "--arch", gpu, "--cpu", "v3", "--accelerator", "cuda", status=status)


@pytest.mark.matrix
def test_separate_builds_give_the_same_id_whatever_their_paths_and_jobs(prefix, tmp_path):
    """Line tables hold paths, and spare jobs become nvcc's threads."""
    with (lab.site_packages(prefix) / f"deepspeed/ops/op_builder/{toy.CUDA_OP}.py").open("a") as file:
        file.write("\n    def nvcc_args(self):\n        return ['-lineinfo']\n")
    first = build(prefix, "-j", "1")
    shutil.rmtree(next(tmp_path.glob("build/cp3*")))
    assert build(prefix, "-j", "4", "--cache", tmp_path / "another cache")["id"] == first["id"]
    assert ["--threads=" in log.read_text() for log in sorted(tmp_path.glob("build/logs/*"))] == [False, True]
