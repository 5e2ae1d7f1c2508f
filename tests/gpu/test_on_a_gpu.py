"""The checks that need a GPU. `ci/gpu` runs them."""

import os
from pathlib import Path

import pytest

import lab
from dsprebuild.accelerators.cuda.devices import find_gpus
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from support.processes import dsprebuild, dsprebuild_json, losses, run, torchrun

pytestmark = pytest.mark.skipif(not find_gpus().archs, reason="no GPU is visible")


def test_the_optimizers_match_the_reference_and_a_job_trains(own_wheel, tmp_path):
    given = os.environ.get("DSPREBUILD_LAB_GPU_ENV")
    base = Path(given) if given else lab.environment("cu130" if find_gpus().archs[-1].major >= 10 else "cu124")
    prefix = lab.install(lab.clone(base, tmp_path / "env"), own_wheel)
    report = dsprebuild_json("build", "--python", prefix, "--cpu", level_name(cpu_level()))
    checks = {each["op"]: each["checks"] for each in report["published"]}
    print(checks)
    assert "ran bf16 on a GPU" in checks["fused_adam"]
    assert "ran fp32 on a GPU" in checks["fused_lamb"]
    assert "on a GPU" in dsprebuild("verify", "--run", "--python", prefix).stdout

    job = run(*torchrun(prefix, ranks=1), variables={"DSPREBUILD_LOG": "info"})
    assert "dsprebuild: loaded cpu_adam" in job.stderr
    assert losses(job.stdout)[-1] < losses(job.stdout)[0]
    assert not (tmp_path / "jit").exists()
