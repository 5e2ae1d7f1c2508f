"""The builder's shortcuts change no code. Each op is read beside DeepSpeed's own compile of it, and neither is run."""

import pytest

import lab
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.model.cpu import level_name
from dsprebuild.model.defects import DEFECTS, mended
from dsprebuild.model.document import fingerprint
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.recipe import Recipe
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.node.facts import cpu_level
from dsprebuild.node.finding import find_environment
from dsprebuild.providers.deepspeed.provider import TRAINING, DeepSpeed
from dsprebuild.text import split_list
from support import stock
from support.processes import dsprebuild

STACK = "cu130"
OPS_WITH_KERNELS = split_list(
    "fused_adam fused_lamb fused_lion custom_collective fp_quantizer fused_glu inference_core_ops quantizer ragged_ops "
    "random_ltd spatial_inference transformer_inference transformer stochastic_transformer evoformer_attn"
)


def ours(prefix, op, tmp_path, *flags, **variables):
    """The binary, from objects that earlier tests and runs have left in the build folder."""
    wanted = ["--python", prefix, "--ops", op, "--accelerator", "cuda"]
    dsprebuild("build", *wanted, "--arch", "8.0", "--cpu", level_name(cpu_level()), *flags, variables=variables)
    dsprebuild("fetch", *wanted)
    (binary,) = tmp_path.glob(f"store/**/{op}.so")
    return binary


def with_files(files):
    """The stack, with these files in its DeepSpeed."""

    def make(prefix):
        lab.clone(lab.environment(STACK), prefix, copy=["deepspeed"])
        for name, data in files.items():
            (package_of(prefix) / name).write_bytes(data)

    return lab.once(lab.ROOT / "stock" / f"env-{fingerprint(repr([lab.ENVIRONMENTS[STACK], files]))}", make)


def package_of(prefix):
    return lab.site_packages(prefix) / "deepspeed"


def our_calls(prefix, op, tmp_path):
    compiler = stock.noting_compiler()
    variables = {"CXX": compiler, "DSPREBUILD_BUILD_DIR": compiler.parent / "build"}
    return stock.calls(ours(prefix, op, tmp_path, "--toolchain", "system", **variables))


def stock_calls(prefix, op):
    commands = stock.commands(prefix, op, CXX=stock.noting_compiler(), CC=stock.noting_compiler())
    return stock.calls(*(stock.compiled(prefix, command, "-c") for command in commands.values()))


def test_no_op_with_kernels_is_left_out():
    environment, target = find_environment(str(lab.environment(STACK))), Target(3, parse_archs("8.0"))
    request = BuildRequest(OpChoice((), is_everything=True), (target,), "cuda")
    recipes = [each[target] for each in DeepSpeed(environment).capture(request, (13, 0)).recipes.values()]
    assert {each.op for each in recipes if isinstance(each, Recipe) and each.nvcc_flags} == set(OPS_WITH_KERNELS)


@pytest.mark.parametrize("op", OPS_WITH_KERNELS)
def test_kernels_have_the_instructions_of_stock_jit(op, tmp_path):
    prefix = lab.environment(STACK)
    found = stock.kernels(ours(prefix, op, tmp_path))
    commands = [command for file, command in stock.commands(prefix, op).items() if file.endswith(".cu")]
    theirs = stock.kernels(*(stock.compiled(prefix, command, "-fatbin") for command in commands))
    assert sorted(name for name, _ in found ^ theirs) == []
    assert all(code for _, code in found)
    assert bool(found) == (op != "ragged_ops")  # That op's one .cu file has only host code.
    print(f"\n{op}: {len(found)} kernels and {sum(len(code) for _, code in found) // 32} instructions are equal")


@pytest.mark.parametrize("op", TRAINING)
def test_host_code_calls_the_functions_that_stock_jit_calls(op, tmp_path):
    """The stock side has the mends too, since they add calls."""
    prefix = lab.environment(STACK)
    files = [package_of(prefix) / edit.path for defect in DEFECTS for edit in defect.edits]
    sources = {str(file.relative_to(package_of(prefix))): file.read_bytes() for file in files}
    found = our_calls(prefix, op, tmp_path)
    assert sorted(found ^ stock_calls(with_files(mended(sources, "x86_64")), op)) == []
    assert len(found) > 20
    print(f"\n{op}: {len(found)} calls are equal")


# Line 4 of the second file is changed by merging, and line 5 by leaving out headers. Every compile succeeds.
PLANTED = {
    "ops/csrc/first.cpp": b"#include <torch/extension.h>\nint halved(int x) { return x / 2; }\n",
    "ops/csrc/second.cpp": b"""#include <torch/extension.h>
double halved(double x) { return x / 2; }
template <class T> T relu(T x) { return x; }
double sees_the_other_file() { return halved(3); }
at::Tensor misses_atens_function(const at::Tensor& x) { return relu(x); }
double is_unchanged() { return halved(3.0); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("a", sees_the_other_file).def("b", misses_atens_function); }
""",
}


def test_the_comparison_catches_a_planted_overload(tmp_path):
    builder = "ops/op_builder/quantizer.py"
    sources = b"\n    def sources(self):\n        return ['csrc/first.cpp', 'csrc/second.cpp']\n"
    prefix = with_files(PLANTED | {builder: (package_of(lab.environment(STACK)) / builder).read_bytes() + sources})
    found, theirs = our_calls(prefix, "quantizer", tmp_path), stock_calls(prefix, "quantizer")
    assert theirs - found == {
        ("ops/csrc/second.cpp:4", "_Z6halvedd"),
        ("ops/csrc/second.cpp:5", "_ZN2at4reluERKNS_6TensorE"),
    }
    assert ("ops/csrc/second.cpp:4", "_Z6halvedi") in found - theirs
    assert ("ops/csrc/second.cpp:6", "_Z6halvedd") in found & theirs
