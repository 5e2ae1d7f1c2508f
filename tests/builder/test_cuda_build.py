"""A real nvcc and a real CUDA torch, with a kernel that compiles in a second. No GPU code runs."""

import shutil

import pytest

import lab
from support import toy
from support.libraries import library
from support.processes import dsprebuild_json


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


@pytest.mark.matrix
def test_separate_builds_give_the_same_id_whatever_their_paths_and_jobs(prefix, tmp_path):
    """Line tables hold paths, and spare jobs become nvcc's threads."""
    with (lab.site_packages(prefix) / f"deepspeed/ops/op_builder/{toy.CUDA_OP}.py").open("a") as file:
        file.write("\n    def nvcc_args(self):\n        return ['-lineinfo']\n")
    first = build(prefix, "-j", "1")
    shutil.rmtree(next(tmp_path.glob("build/cp3*")))
    assert build(prefix, "-j", "4", "--cache", tmp_path / "another cache")["id"] == first["id"]
    assert ["--threads=" in log.read_text() for log in sorted(tmp_path.glob("build/logs/*"))] == [False, True]
