"""Real ops in every environment. Each test prints its rows for docs/reference/supported-versions.md."""

import json

import pytest

import lab
from dsprebuild.model.cpu import level_name
from dsprebuild.model.manifest import BROKEN_CHECK
from dsprebuild.node.facts import cpu_level
from support.debian_cuda import with_debian_nvcc
from support.processes import run, second_tries, without_toolchain

LOAD_ALL = """
import sys, deepspeed
from deepspeed.ops import op_builder
classes = [*vars(op_builder).values(), *(getattr(deepspeed.get_accelerator(), "class_dict", None) or {}).values()]
builders = {kind.NAME: kind for kind in classes if hasattr(kind, "NAME")}
from deepspeed.ops.op_builder.all_ops import ALL_OPS
for op in sys.argv[1:]:
    (ALL_OPS.get(op) or builders[op]()).load()
"""


def build_and_load(name, arguments, own_wheel, tmp_path):
    """With the environment's own dsprebuild, so that the builder runs on the oldest and the newest Python too."""
    prefix = lab.install(lab.clone(lab.environment(name), tmp_path / "env"), f"{own_wheel}[build]")
    command = [prefix / "bin/dsprebuild", "build", "--cpu", level_name(cpu_level()), *arguments, "--json"]
    report = json.loads(run(*with_debian_nvcc() if name == "cu117" else (), *command).stdout)
    ops = {each["op"] for each in report["published"]}
    assert [each["op"] for each in report["published"] if BROKEN_CHECK in each["checks"]] == []
    variables = {"DS_ACCELERATOR": "cpu" if name == "cpu" else "cuda", "DSPREBUILD_LOG": "info"}
    if "gds" in ops:  # it calls the driver, for which the toolkit's stub stands in
        (tmp_path / "libcuda.so.1").symlink_to(next(lab.BUILD_DIR.glob("toolchains/cuda-driver-*/**/libcuda.so")))
        variables["LD_LIBRARY_PATH"] = tmp_path
    loaded = ops - {"triton_helper"}  # It needs a driver, and tests/extensions loads it with a stand-in.
    process = run(*without_toolchain(prefix), prefix / "bin/python", "-c", LOAD_ALL, *loaded, variables=variables)
    assert process.stderr.count("dsprebuild: loaded") == len(loaded)
    print(f"\n{name}: {second_tries(report)} second tries")
    for each in sorted(report["published"], key=lambda each: each["op"]):
        print(f"| {name} | `{each['op']}` | {', '.join(each['checks'][1:])} | {each['compiler']} {each['nvcc']} |")
    for each in report["refused"]:
        print(f"| {name} | `{each['op']}` | can't be built: {each['reason']} | |")
    return ops, {each["op"] for each in report["refused"]}


@pytest.mark.parametrize(("name", "arch"), [("cpu", ""), ("cu117", "7.5"), ("cu124", "7.0;7.5;8.0"), ("cu130", "8.0")])
def test_training_set(name, arch, own_wheel, tmp_path):
    ops, refused = build_and_load(name, ["--arch", arch] if arch else ["--accelerator", "cpu"], own_wheel, tmp_path)
    assert {"fused_adam", "cpu_adam", "async_io"} <= ops
    assert not refused


def test_newest_torch_and_python(own_wheel, tmp_path):
    ops, _ = build_and_load("cu132", ["--arch", "9.0", "--ops", "fused_adam,cpu_adam"], own_wheel, tmp_path)
    assert ops == {"fused_adam", "cpu_adam"}


def test_all_ops(own_wheel, tmp_path):
    ops, refused = build_and_load("cu130", ["--arch", "8.0", "--ops", "all"], own_wheel, tmp_path)
    assert {"dc", "evoformer_attn", "gds", "transformer_inference"} <= ops
    assert refused == {"cutlass_ops", "ragged_device_ops"}
