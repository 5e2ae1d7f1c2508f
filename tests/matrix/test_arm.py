"""Ops for aarch64, built on x86-64 or under emulation, and loaded by Arm's own Python and torch under QEMU."""

import json
import shutil
from pathlib import Path

import pytest

import lab
from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.builder.toolchain.managed import find_emulator
from dsprebuild.cli.scope import python_of
from dsprebuild.node.finding import environment_at
from support import toy
from support.artifacts import settings
from support.processes import dsprebuild_json, run
from support.scripts import BUILDERS_ONLY

TARGET = ["--python-version", "3.11", "--machine", "aarch64"]
STEPS = f"""{BUILDERS_ONLY}
import runpy
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder
subject = dict(op="cpu_adam", needs_gpu=False, types=["fp32", "bf16"])
print(*runpy.run_path(sys.argv[1])["run"](CPUAdamBuilder().load(), subject))
print(FusedAdamBuilder().load().multi_tensor_adam.__name__)
"""
REFERENCES = lab.CHECKOUT / "prebuild/providers/deepspeed/scripts/references.py"
# The kernel starts Arm's programs through QEMU, for the processes in this namespace alone.
_ELF_HEADER = r"\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00"
_MASK = r"\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff"
_REGISTER = 'mount -t binfmt_misc none "$1" && printf %s "$2" > "$1/register" && shift 2 && exec "$@"'


@pytest.fixture(scope="module")
def described(shared):
    (shared / "arm.txt").write_text("torch==2.11.0\ndeepspeed==0.20.3\n")
    return ["--requirements", shared / "arm.txt", *TARGET]


@pytest.fixture(scope="module")
def cross_build(shared, described):
    arguments = ["--ops", "cpu_adam,fused_adam", "--arch", "9.0", "--cache", shared / "arm-cache"]
    return dsprebuild_json("build", *described, *arguments)


@pytest.fixture(scope="module")
def arm_env(shared, described, own_wheel):
    """What an Arm node has: the same packages at another path, and dsprebuild."""
    base = Path(python_of(None, shared / "arm.txt", "3.11", "aarch64")).resolve()
    find_emulator(environment_at(base), Conda(settings(build_dir=lab.BUILD_DIR)))  # This installs Arm's C library.
    prefix = shared / "arm-env"
    run("cp", "-al", base, prefix)
    platform = ["--python-version", "3.11", "--python-platform", "aarch64-manylinux_2_28"]
    lab.uv(
        "pip",
        "install",
        "--target",
        lab.site_packages(prefix),
        *platform,
        "--python",
        lab.interpreter("3.11"),
        f"{own_wheel}[build]",
    )
    return prefix


def on_arm(folder, cpu, *command, **variables):
    """QEMU's options are in a script, because dsprebuild starts some processes with few variables."""
    sysroot = next(lab.BUILD_DIR.glob("toolchains/emulated-*-for-aarch64/*/sysroot"))
    (qemu := folder / "qemu").write_text(
        f'#!/bin/sh\nG_SLICE=always-malloc exec {shutil.which("qemu-aarch64")} -L {sysroot} -cpu {cpu} "$@"'
    )
    qemu.chmod(0o755)
    (folder / "binfmt").mkdir(exist_ok=True)
    register = ["sh", "-c", _REGISTER, "-", folder / "binfmt", f":arm:M::{_ELF_HEADER}:{_MASK}:{qemu}:"]
    return run("unshare", "--map-root-user", "--mount", *register, *command, variables=variables)


def test_the_cross_build_says_what_was_proven(cross_build, shared):
    listed = dsprebuild_json("list", "--cache", shared / "arm-cache")["artifacts"]
    assert {(each["op"], each["hardware"]): each["proof"] for each in listed} == {
        ("cpu_adam", "neon"): "ran fp32, bf16 under emulation",
        ("cpu_adam", "sve"): "ran fp32, bf16 under emulation",
        ("fused_adam", "GPU 9.0"): "loaded under emulation, not run",
    }


def test_the_cross_build_for_a_newer_torch_runs_under_emulation(tmp_path):
    (tmp_path / "arm.txt").write_text("torch==2.14.1\ndeepspeed==0.20.4\n")
    arguments = ["--ops", "cpu_adam", "--cpu", "neon", "--accelerator", "cpu"]
    dsprebuild_json("build", "--requirements", tmp_path / "arm.txt", *TARGET, *arguments)
    assert [each["proof"] for each in dsprebuild_json("list")["artifacts"]] == ["ran fp32, bf16 under emulation"]


def test_without_an_emulator_the_ops_are_audited_and_not_loaded(cross_build, described, tmp_path):
    for tool in ("sh", "cp", "mv"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    report = dsprebuild_json("build", *described, "--ops", "cpu_adam", "--arch", "GH200", variables={"PATH": tmp_path})
    assert [each["checks"] for each in report["published"]] == [["audited"]] * 2


@pytest.mark.parametrize(("cpu", "level"), [("neoverse-n1", "neon"), ("max,pauth=off,sve128=on", "sve")])
def test_an_arm_node_loads_its_level_through_the_hook(cross_build, arm_env, shared, tmp_path, cpu, level):
    variables = {"DSPREBUILD_CACHE": shared / "arm-cache", "DSPREBUILD_LOG": "info", "DS_ACCELERATOR": "cuda"}
    job = on_arm(tmp_path, cpu, arm_env / "bin/python", "-c", STEPS, REFERENCES, **variables)
    assert f"({level}) from the store" in job.stderr and "(GPU 9.0) from the store" in job.stderr
    assert job.stdout.endswith("ran fp32 ran bf16\nmulti_tensor_adam\n")


@pytest.mark.parametrize(("cpu", "level"), [("cortex-a72", "neon"), ("max,sve256=on", "sve256"), ("a64fx", "sve512")])
def test_the_kernel_tells_the_level_and_the_node_finds_the_cross_builds(
    cross_build, arm_env, shared, tmp_path, cpu, level
):
    status = [arm_env / "bin/python", "-m", "dsprebuild", "status", "--cache", shared / "arm-cache", "--json"]
    found = json.loads(on_arm(tmp_path, cpu, *status).stdout)["ops"]
    assert {(each["op"], each["node"]) for each in found} == {("cpu_adam", level), ("fused_adam", level)}


def test_fix_builds_on_an_arm_node(arm_env, tmp_path):
    """The builder, the compiler, the installer and the job all run under emulation."""
    prefix = tmp_path / "env"
    run("cp", "-al", arm_env, prefix)
    package = lab.site_packages(prefix) / "deepspeed"
    shutil.copytree(package.rename(tmp_path / "linked"), package)
    builder = toy.builder(toy.plant(prefix))
    builder.write_text(builder.read_text() + "\n    def is_compatible(self, verbose=False):\n        return True\n")
    shm = package / "ops/op_builder/cpu/comm.py"  # Every job loads this op, which would take an hour to compile here.
    shm.write_text(shm.read_text().replace('"deepspeed_shm_comm"', '"left_out"'))

    python, cpu = prefix / "bin/python", "neoverse-n1"
    fix = [
        python,
        "-m",
        "dsprebuild",
        "fix",
        "--ops",
        toy.OP,
        "--accelerator",
        "cpu",
        "--cpu",
        "neon",
        "--yes",
        "--json",
    ]
    [built] = json.loads(on_arm(tmp_path, cpu, *fix).stdout)["published"]
    assert built["requirements"]["cpu_level"] == "neon" and "(managed)" in built["compiler"]
    job = on_arm(tmp_path, cpu, python, "-c", f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer)", DS_ACCELERATOR="cpu")
    assert job.stdout.endswith("42\n")
