"""`fix` gives torch.compile a compiler, for the nodes that have none."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import lab
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from support import processes
from support.processes import dsprebuild, losses, run, torchrun, without_toolchain

ASK = "from torch._inductor import codecache, cpp_builder; print(cpp_builder.get_cpp_compiler())"
# Older releases of torch compile nothing of a model that has only torch's own modules.
GATE = """
class Gate(torch.nn.Module):
    def forward(self, x):
        return x * x.sigmoid()
"""
MODULE = """
#include <Python.h>
#include <omp.h>
#include <filesystem>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "lent"};
PyMODINIT_FUNC PyInit_lent() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", std::filesystem::exists("/") + 40 + (omp_get_max_threads() > 0));
    return module;
}
"""


@pytest.fixture
def as_a_user(tmp_path, toolchains):
    """Their build folder has the lab's compilers as hard links, where it can, so that `gc` may empty it."""
    (folder := tmp_path / "build/toolchains").mkdir(parents=True)
    for compiler in toolchains.glob("g++-12-glibc-2.??"):
        if run("cp", "-al", compiler, folder, status=None).returncode:
            run("cp", "-a", compiler, folder)
    own = {"DSPREBUILD_BUILD_DIR": folder.parent, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor", "CXX": None}
    yield processes.as_a_user(tmp_path) | own | {"UV": Path(sys.executable).with_name("uv"), "UV_SYSTEM_CERTS": 1}
    shutil.rmtree(folder.parent)


def bare_node(prefix):
    """The start of a command that sees no compiler, none of the system's headers, and no openssl."""
    openssl = os.path.realpath(shutil.which("openssl") or "/dev/null")
    return [*without_toolchain(prefix), "--tmpfs", "/usr/include", "--ro-bind", "/dev/null", openssl]


def fix_and_empty_the_build_folder(prefix, log, variables):
    dsprebuild("fix", "--log", log, "--yes", variables=variables)
    dsprebuild("gc", "--build-dir", "--older-than", "0s", "--delete", variables=variables)
    assert not list(variables["DSPREBUILD_BUILD_DIR"].glob("toolchains/g++*[0-9]"))
    return next(prefix.glob("libexec/dsprebuild/*/g++"))


def test_the_compiler_comes_last_outlasts_gc_and_is_undone(cpu_base, as_a_user, tmp_path):
    prefix = lab.clone(cpu_base, tmp_path / "env", without=["deepspeed"])
    python, before = prefix / "bin/python", {*prefix.iterdir(), *lab.site_packages(prefix).glob("*-info")}

    def ask(*node, status=0, **variables):
        return run(*node, python, "-c", ASK, variables=as_a_user | variables, status=status)

    # The lab's packages are links, so a traceback would not name this environment.
    as_a_user["VIRTUAL_ENV"] = prefix
    (log := tmp_path / "job.out").write_text(ask(status=1, PATH="").stderr)
    dsprebuild("fix", "--log", log, "--yes", "--toolchain", "system", variables=as_a_user, status=2)
    compiler = fix_and_empty_the_build_folder(prefix, log, as_a_user)
    assert not (prefix / "etc/dsprebuild/fix.toml").exists()  # No miss has come to stop its jobs.

    assert ask(*bare_node(prefix)).stdout.strip() == str(compiler)
    assert ask().stdout.strip() == "g++"
    (config := tmp_path / "off.toml").write_text("disable = true")
    assert "InvalidCxxCompiler" in ask(status=1, PATH="", DSPREBUILD_CONFIG=config).stderr

    flags = ["-std=c++17", "-xc++", "-", "-shared", "-fPIC", "-fopenmp", "-L/usr/lib/x86_64-linux-gnu", "-o", "lent.so"]
    run(*bare_node(prefix), compiler, *flags, input=MODULE, cwd=tmp_path, variables={"CPATH": "/absent", "PATH": ""})
    assert run(python, "-c", "import lent; print(lent.answer)", cwd=tmp_path).stdout == "42\n"

    dsprebuild("fix", "--undo", "--yes", variables=as_a_user)
    assert {*prefix.iterdir(), *lab.site_packages(prefix).glob("*-info")} == before


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["cpu", "cu124"], ids=["debians-python", "condas-python"])
def test_a_job_that_compiles_its_model_trains_as_it_does_with_the_systems_compiler(name, as_a_user, tmp_path):
    prefix = lab.clone(lab.environment(name), tmp_path / "env")
    text = processes.TRAIN.read_text().replace("torch.nn.ReLU()", "Gate()").replace("CONFIG = ", f"{GATE}\nCONFIG = ")
    (script := tmp_path / "train.py").write_text(text.replace("losses = []", "losses = []\nengine.compile()"))
    as_a_user |= {"VIRTUAL_ENV": prefix, "DS_ACCELERATOR": "cpu"}
    ops = ["--ops", "cpu_adam", "--accelerator", "cpu", "--cpu", level_name(cpu_level())]
    dsprebuild("fix", *ops, "--yes", variables=as_a_user | {"DSPREBUILD_BUILD_DIR": lab.BUILD_DIR})

    def train(*node, status=0, **variables):
        return run(*node, *torchrun(prefix, 1, script), variables=as_a_user | variables, status=status)

    (log := tmp_path / "job.out").write_text(train(*bare_node(prefix), status=1).stderr)
    fix_and_empty_the_build_folder(prefix, log, as_a_user)
    ours = losses(train(*bare_node(prefix)).stdout)
    stock = losses(train(TORCHINDUCTOR_CACHE_DIR=tmp_path / "stock").stdout)
    assert list(tmp_path.glob("inductor/*/*.so")) and ours[-1] < ours[0]
    assert ours == pytest.approx(stock, rel=1e-5)
