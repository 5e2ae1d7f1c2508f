"""The whole training set of the cpu accelerator, of which the other tests build a part, and stock JIT beside it."""

import os

import pytest

import lab
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from support.portability import assert_portable
from support.processes import dsprebuild, dsprebuild_json, losses, run, torchrun, without_toolchain


@pytest.fixture(scope="module")
def cache(shared, cpu_base):
    target = ["--python", cpu_base, "--accelerator", "cpu", "--cpu", level_name(cpu_level())]
    dsprebuild("build", *target, "--cache", shared / "training-set")
    return shared / "training-set"


def test_it_is_portable_and_proven(cpu_base, cache, tmp_path):
    report = dsprebuild_json("status", "--python", cpu_base, "--cache", cache)
    ops = {each["op"]: each["artifact"] for each in report["ops"]}
    for op in ("cpu_adagrad", "cpu_adam", "cpu_lion", "fused_adam"):
        assert ops[op]["checks"] == ["audited", "loaded", "ran fp32", "ran bf16"]
    for op in ("reflow_cpu_adam", "reflow_cpu_lion"):
        assert ops[op]["checks"] == ["audited", "mended: non-contiguous tensors are refused", "loaded", "ran fp32"]
    assert_portable(cache, ops, tmp_path / "unpacked")


def test_a_node_that_has_it_has_no_finding(cpu_env, cache):
    assert "warning" not in run(cpu_env / "bin/dsprebuild", "doctor", "--cache", cache).stdout.partition("\n\n")[2]


def test_a_job_trains_as_it_does_with_stock_jit(cpu_base, cpu_env, cache):
    for lock in lab.ROOT.glob("jit/**/lock"):
        lock.unlink()
    variables = {"TORCH_EXTENSIONS_DIR": lab.ROOT / "jit", "PATH": f"{cpu_base}/bin:{os.environ['PATH']}"}
    stock = run(*torchrun(cpu_base), variables=variables)
    ours = run(*without_toolchain(cpu_env), *torchrun(cpu_env), variables={"DSPREBUILD_CACHE": cache})
    assert losses(ours.stdout) == pytest.approx(losses(stock.stdout), rel=1e-5)
