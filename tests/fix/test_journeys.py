"""From a real failed job, in an environment that has nothing of ours, to training."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import lab
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from support import processes, toy
from support.processes import dsprebuild, dsprebuild_json, losses, run, torchrun, without_toolchain
from support.scripts import BUILDERS_ONLY

LOAD_TOY = f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer)"


@pytest.fixture
def as_a_user(tmp_path):
    return processes.as_a_user(tmp_path)


def fix(*arguments, variables):
    quickly = ["--cpu", level_name(cpu_level())]  # The objects for this level are shared with other tests.
    return dsprebuild_json(
        "fix", "--yes", *quickly, *arguments, variables=variables | {"DSPREBUILD_BUILD_DIR": lab.BUILD_DIR}
    )


def packages(prefix):
    return {folder.name for folder in lab.site_packages(prefix).glob("*.dist-info")}


def test_a_failed_job_trains_after_one_command_which_can_be_undone(cpu_base, cpu_cache, as_a_user, tmp_path):
    prefix = lab.clone(cpu_base, tmp_path / "env", copy=["deepspeed"])
    before, node = packages(prefix), without_toolchain(prefix)
    failed = run(*node, *torchrun(prefix), variables=as_a_user, status=1)
    (log := tmp_path / "job.out").write_text(failed.stdout + failed.stderr)

    report = fix("--log", log, "--python", prefix / "bin/python", "--ops", "cpu_adam", variables=as_a_user)
    assert report["python"] == str(prefix / "bin/python")
    assert report["loaded"].keys() == {"cpu_adam", "deepspeed_shm_comm"} and before < packages(prefix)

    job = run(*node, *torchrun(prefix), variables=as_a_user | {"XDG_DATA_HOME": tmp_path / "another node"})
    reference = run(cpu_base / "bin/python", Path(__file__).parents[1] / "jobs/reference.py")
    assert losses(job.stdout) == pytest.approx(losses(reference.stdout), rel=1e-5)
    assert "dsprebuild" not in job.stderr

    again = dsprebuild("fix", "--log", log, variables=as_a_user, stdin=subprocess.DEVNULL)
    assert "Nothing to do" in again.stdout
    run("sh", "-c", report["undo"])
    assert not [name for name in packages(prefix) if "dsprebuild" in name] and not list(prefix.glob("etc/*/*"))


def test_after_an_upgrade_the_misses_own_command_replaces_the_pins(cpu_base, cpu_cache, as_a_user, tmp_path):
    """This environment has no pip, as uv makes it, and is the active one."""
    prefix = toy.plant(lab.clone(cpu_base, tmp_path / "env", copy=["deepspeed"], without=["pip"]))
    as_a_user |= {"XDG_CACHE_HOME": None}
    first = fix("--ops", toy.OP, variables=as_a_user | {"VIRTUAL_ENV": prefix})
    assert "uv pip uninstall" in first["undo"]
    [old] = [name for name in packages(prefix) if toy.OP in name]

    toy.header(prefix).write_text("#define ANSWER 43\n")
    miss = run(prefix / "bin/python", "-c", LOAD_TOY, variables=as_a_user, status=1).stderr
    [command] = [line for line in miss.splitlines() if " fix " in line]
    run("sh", "-c", command, input="y\n", variables=as_a_user | {"DSPREBUILD_BUILD_DIR": lab.BUILD_DIR})
    assert run(prefix / "bin/python", "-c", LOAD_TOY, variables=as_a_user).stdout.endswith("43\n")
    [new] = [name for name in packages(prefix) if toy.OP in name]
    assert new != old


def test_installing_us_breaks_no_job_and_a_running_kernel_follows_new_settings(toy_env, as_a_user, tmp_path):
    program = f"""{BUILDERS_ONLY}
import os
from deepspeed.ops.op_builder import CPUAdamBuilder
{toy.LOAD}; print("compiled:", op.answer)
os.environ["DSPREBUILD_CACHE"] = "{tmp_path}/cache"
try:
    CPUAdamBuilder().load()
except RuntimeError as error:
    print("then:", type(error).__name__)
import torch.utils.cpp_extension
torch.utils.cpp_extension.load = lambda **_: sys.exit(print("and then: compiling"))
os.environ["DSPREBUILD_ON_MISS"] = "jit"
CPUAdamBuilder().load()
"""
    variables = as_a_user | {name: os.environ[name] for name in ("DSPREBUILD_STORE", "DSPREBUILD_SITE_STORE")}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    job = run(toy_env / "bin/python", "-c", program, variables=variables)
    assert [line for line in job.stdout.splitlines() if line.startswith(("compiled:", "then:", "and then:"))] == [
        "compiled: 42",
        "then: MissError",
        "and then: compiling",
    ]
    [line] = [line for line in job.stderr.splitlines() if line.startswith("dsprebuild:")]
    assert "`dsprebuild fix`" in line
