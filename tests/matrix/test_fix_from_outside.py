"""The README's commands as they stand: an install from a wheel or a git URL, and `fix` with no list of ops."""

import sys
from pathlib import Path

import pytest

import lab
from support.processes import as_a_user, losses, run, torchrun, without_toolchain


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_failed_job_trains_after_the_plain_command(source, own_wheel, cpu_base, tmp_path):
    run(sys.executable, "-m", "venv", tool := tmp_path / "tool")
    sources = {"wheel": f"{own_wheel}[build]", "git": f"dsprebuild[build] @ git+file://localhost{lab.CHECKOUT}"}
    run(tool / "bin/pip", "install", "--no-compile", sources[source])

    prefix = lab.clone(cpu_base, tmp_path / "env", copy=["deepspeed"])
    node, variables = without_toolchain(prefix), as_a_user(tmp_path)
    failed = run(*node, *torchrun(prefix), variables=variables, status=1)
    (log := tmp_path / "job.out").write_text(failed.stdout + failed.stderr)

    fix = [tool / "bin/dsprebuild", "fix", "--log", log, "--python", prefix / "bin/python", "--yes"]
    run(*fix, variables=variables | {"DSPREBUILD_BUILD_DIR": lab.BUILD_DIR})
    job = run(*node, *torchrun(prefix), variables=variables)
    reference = run(cpu_base / "bin/python", Path(__file__).parents[1] / "jobs/reference.py")
    assert losses(job.stdout) == pytest.approx(losses(reference.stdout), rel=1e-5)
