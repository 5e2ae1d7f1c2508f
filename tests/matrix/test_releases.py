"""Recipes and the hook, on one release of every minor version of DeepSpeed."""

import pytest

import lab
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.recipe import Recipe
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.node.finding import find_environment
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from dsprebuild.providers.deepspeed.recipes import capture
from dsprebuild.versions import parse_version
from support import driver, toy
from support.debian_cuda import with_debian_nvcc
from support.processes import DSPREBUILD, run, without_toolchain
from support.scripts import GPU_NODE

RELEASES = {
    "cu117": ["0.9.2", "0.10.3", "0.11.2", "0.12.6", "0.13.5", "0.14.2"],
    "cu124": ["0.15.4", "0.16.9", "0.17.6", "0.18.9"],
    "cu130": ["0.19.7", "0.20.4"],
    "cu132": ["0.20.3"],
}
TURING, AMPERE, HOST = Target(3, parse_archs("7.5")), Target(4, parse_archs("8.0")), Target(3)

ON_A_NODE = f"""
{GPU_NODE}
import deepspeed
from deepspeed.ops.op_builder import QuantizerBuilder, SpatialInferenceBuilder
assert SpatialInferenceBuilder().is_compatible() and deepspeed.ops.__compatible_ops__["spatial_inference"]
assert SpatialInferenceBuilder().load().answer == 42
QuantizerBuilder().load()
"""


@pytest.fixture(params=[(base, release) for base in RELEASES for release in RELEASES[base]], ids=lambda pair: pair[1])
def release(request):
    base, version = request.param
    return base, version, lab.extended(base, f"deepspeed-{version}", f"deepspeed=={version}")


def test_recipes(release):
    _, version, prefix = release
    environment = find_environment(str(prefix))
    assert environment.version_of("deepspeed") == version
    cuda = parse_version(environment.cuda)
    recipes = capture(
        DeepSpeed(environment), BuildRequest(OpChoice((), is_everything=True), (TURING, AMPERE), "cuda"), cuda
    ).recipes
    assert sorted(recipes) == DeepSpeed(environment).available_ops("cuda")
    refused = {op for op in recipes if not isinstance(recipes[op][AMPERE], Recipe)}
    assert refused <= {"cutlass_ops", "ragged_device_ops", "sparse_attn", "fp_quantizer"}
    assert {"-O3", "--use_fast_math"} <= set(recipes["fused_adam"][AMPERE].nvcc_flags)
    assert {"-O3", "-march=x86-64-v3", "-D__AVX256__"} <= set(recipes["cpu_adam"][TURING].cxx_flags)
    assert {"-O3", "-march=x86-64-v4", "-D__AVX512__"} <= set(recipes["cpu_adam"][AMPERE].cxx_flags)
    assert "aio" in recipes["async_io"][AMPERE].libraries
    assert ("-DBF16_AVAILABLE" in recipes["transformer_inference"][AMPERE].cxx_flags) == (version != "0.9.2")
    assert str(lab.ROOT) not in repr([recipes[op][AMPERE] for op in set(recipes) - refused])

    named = DeepSpeed(environment).available_ops("cpu")
    on_cpu = capture(
        DeepSpeed(environment), BuildRequest(OpChoice(tuple(named), is_everything=True), (HOST,), "cpu"), ()
    ).recipes
    assert sorted(on_cpu) == named
    assert not on_cpu["cpu_adam"][HOST].uses_cuda


def test_hook(release, own_wheel, tmp_path):
    base, _, original = release
    prefix = toy.plant_cuda(lab.install(lab.clone(original, tmp_path / "env", copy=["deepspeed"]), own_wheel))
    build = [*DSPREBUILD, "build", "--python", prefix, "--ops", toy.CUDA_OP, "--arch", "8.0", "--cpu", "v3"]
    run(*with_debian_nvcc() if base == "cu117" else (), *build)
    node = [*without_toolchain(prefix), prefix / "bin/python", "-c", ON_A_NODE]
    process = run(*node, variables=driver.gpus(tmp_path, 80), status=1)
    assert "MissError: No prebuilt quantizer" in process.stderr, process.stderr


def test_a_miss_is_shown_although_deepspeeds_checkpoint_code_hides_it(own_wheel, tmp_path):
    original = lab.extended("cu130", "deepspeed-0.20.4", "deepspeed==0.20.4")
    prefix = lab.install(lab.clone(original, tmp_path / "env"), own_wheel)
    program = "from deepspeed.io.zip_plan import _fast_crc; print(_fast_crc())"
    job = run(prefix / "bin/python", "-c", program, variables={"DS_ACCELERATOR": "cpu", "DSPREBUILD_ON_MISS": "error"})
    assert job.stdout.endswith("None\n") and "No prebuilt pin_memory" in job.stderr
