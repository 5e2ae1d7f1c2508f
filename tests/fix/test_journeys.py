"""From a real failed job, in an environment that has nothing of ours, to training, an upgrade and back."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lab
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from support import processes, toy
from support.processes import DSPREBUILD, dsprebuild, dsprebuild_json, losses, run, start, torchrun, without_toolchain
from support.scripts import BUILDERS_ONLY
from support.server import serving, stop

LOAD_TOY = f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer)"
HERE = ["--cpu", level_name(cpu_level())]  # The objects for this level are shared with other tests.
UV = Path(sys.executable).with_name("uv")
PROJECT = '[project]\nname = "train"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["packaging"]\n'


@pytest.fixture
def as_a_user(tmp_path):
    own = {"DSPREBUILD_BUILD_DIR": lab.BUILD_DIR, "DSPREBUILD_STORE": tmp_path / "store", "UV_SYSTEM_CERTS": 1}
    return processes.as_a_user(tmp_path) | own | {"UV": UV}


def packages(prefix):
    return {folder.name for folder in lab.site_packages(prefix).glob("*.dist-info")}


def ours_in(prefix):
    return [*prefix.glob("*/dsprebuild*"), *prefix.glob("var/*/*"), *lab.site_packages(prefix).glob("*dsprebuild*")]


def train(prefix, variables, ranks=1, **options):
    return run(*without_toolchain(prefix), *torchrun(prefix, ranks), variables=variables, **options)


def load_toy(prefix, variables, **options):
    return run(*without_toolchain(prefix), prefix / "bin/python", "-c", LOAD_TOY, variables=variables, **options)


def installed_from_freeze(prefix, other, *index):
    """Return the dsprebuild that a new environment gets from this one's lines for it."""
    lines = run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "freeze").stdout.splitlines()
    (frozen := other.with_suffix(".txt")).write_text("\n".join(line for line in lines if "dsprebuild" in line))
    run(prefix / "bin/python", "-m", "venv", "--without-pip", other)
    pip = [sys.executable, "-m", "pip", "--python", other / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-compile", *index, "-r", frozen)
    return packages(other)


def test_a_researchers_uv_project(cpu_base, cpu_cache, as_a_user, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "pyproject.toml").write_text(PROJECT)
    prefix = toy.plant(lab.clone(cpu_base, project / ".venv", copy=["deepspeed"], without=["pip", "packaging"]))
    for record in lab.site_packages(prefix).glob("*.dist-info"):  # uv then leaves the lab's linked packages alone.
        shutil.rmtree(record)

    def sync():
        run(UV, "sync", variables=as_a_user, cwd=project)

    def fix(*flags):
        return dsprebuild_json("fix", "--yes", *flags, variables=as_a_user, cwd=project)

    sync()
    before = packages(prefix)
    failed = train(prefix, as_a_user, status=1)
    (log := tmp_path / "job.out").write_text(failed.stdout + failed.stderr)
    report = fix("--log", log, "--ops", f"cpu_adam,{toy.OP}", *HERE)
    assert report["loaded"].keys() == {"cpu_adam", "deepspeed_shm_comm", toy.OP} and before < packages(prefix)
    assert str(tmp_path) not in (project / "pyproject.toml").read_text() + (project / "uv.lock").read_text()

    sync()
    job = train(prefix, as_a_user | {"DSPREBUILD_STORE": tmp_path / "another node"}, ranks=2)
    reference = run(cpu_base / "bin/python", Path(__file__).parents[1] / "jobs/reference.py")
    assert losses(job.stdout) == pytest.approx(losses(reference.stdout), rel=1e-5)
    assert "dsprebuild" not in job.stderr
    assert fix("--log", log)["undo"] == ""

    # After an upgrade, the miss's command starts the environment's own base install, which fetches its tools.
    toy.header(prefix).write_text("#define ANSWER 43\n")
    [command] = re.findall(r"(?m)^  (.* fix .*)$", load_toy(prefix, as_a_user, status=1).stderr)
    assert command == f"{prefix}/bin/dsprebuild fix --missed {toy.OP} {' '.join(HERE)}"
    (tools := tmp_path / "build/toolchains").mkdir(parents=True)
    for compiler in lab.BUILD_DIR.glob("toolchains/g++*"):
        (tools / compiler.name).symlink_to(compiler)
    with_hook = packages(prefix)
    run("sh", "-c", command, input="y\n", variables=as_a_user | {"DSPREBUILD_BUILD_DIR": tools.parent})
    assert load_toy(prefix, as_a_user).stdout.endswith("43\n") and packages(prefix) == with_hook

    assert installed_from_freeze(prefix, tmp_path / "frozen") == {each for each in with_hook if "dsprebuild" in each}
    run(prefix / "bin/dsprebuild", "fix", "--undo", "--yes", variables=as_a_user)
    assert (packages(prefix), ours_in(prefix)) == (before, [])
    assert sorted(each.name for each in project.iterdir()) == [".venv", "pyproject.toml", "uv.lock"]
    assert (project / "pyproject.toml").read_text() == PROJECT


def test_a_sites_line_and_its_worker(cpu_base, cpu_cache, as_a_user, tmp_path):
    prefix = toy.plant(lab.clone(cpu_base, tmp_path / "env", copy=["deepspeed"]))
    private = ["--python", prefix, "--ops", toy.OP]  # An unsigned build on the node must not keep a job from waiting.
    dsprebuild("build", *private, *HERE)
    dsprebuild("fetch", *private)
    ops, key = shutil.copytree(cpu_cache, tmp_path / "ops"), tmp_path / "site"
    dsprebuild("keygen", key)
    admin = {"DSPREBUILD_SIGNING_KEY": key, "DSPREBUILD_TOKEN": "the-token-that-may-publish"}
    dsprebuild("sign", "--cache", ops, variables=admin)
    with serving(ops, "--trusted-keys", f"{key}.pub", variables={"DSPREBUILD_TOKEN": admin["DSPREBUILD_TOKEN"]}) as url:
        site = ["--cache", url, "--trusted-keys", f"{key}.pub", "--on-miss", "wait"]
        [pin], index = dsprebuild("pin", "--site", *site, variables=admin).stdout.split(), f"{url}/simple"
        lab.install(prefix, "--extra-index-url", index, pin)
        job = train(prefix, as_a_user)
        assert losses(job.stdout)[-1] < losses(job.stdout)[0]

        working = ["worker", "--cache", url, "--python", prefix, "--only-missed"]
        with start(*DSPREBUILD, *working, variables=admin, stderr=subprocess.DEVNULL) as worker:
            try:
                assert load_toy(prefix, as_a_user).stdout.endswith("42\n")
                toy.header(prefix).write_text("#define ANSWER 43\n")
                assert load_toy(prefix, as_a_user).stdout.endswith("43\n")
            finally:
                stop(worker)
        frozen = installed_from_freeze(prefix, tmp_path / "frozen", "--extra-index-url", index)
    assert frozen == {f"{pin.replace('==', '-')}.dist-info"}
    run(prefix / "bin/python", "-m", "pip", "uninstall", "--yes", "dsprebuild")
    assert ours_in(prefix) == []


def test_with_the_ops_in_a_cache_pip_gets_only_the_hook(cpu_base, cpu_cache, as_a_user, tmp_path):
    prefix, build_dir = lab.clone(cpu_base, tmp_path / "env"), tmp_path / "build"
    before, variables = packages(prefix), as_a_user | {"DSPREBUILD_BUILD_DIR": build_dir}
    flags = ["--python", prefix, "--cache", cpu_cache, "--missed", "cpu_adam", "--yes"]
    report = dsprebuild_json("fix", *flags, variables=variables)
    assert (report["to_build"], report["loaded"].keys()) == ([], {"cpu_adam", "deepspeed_shm_comm"})
    assert before < packages(prefix) and not build_dir.exists()
    assert installed_from_freeze(prefix, tmp_path / "frozen") == {n for n in packages(prefix) if "dsprebuild" in n}
    run("sh", "-c", report["undo"], variables=variables)
    assert (packages(prefix), ours_in(prefix)) == (before, [])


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
