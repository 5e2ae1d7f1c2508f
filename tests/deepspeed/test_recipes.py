import pytest

import lab
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.cuda.nvcc import gencode
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.node.finding import find_environment
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from dsprebuild.providers.deepspeed.recipes import capture, for_compiling
from dsprebuild.providers.sources import scan

V100, A100, B200 = (Target(level, parse_archs(arch)) for level, arch in [(3, "7.0"), (4, "8.0"), (4, "10.0")])


@pytest.fixture(scope="module")
def recipes():
    """DeepSpeed 0.15.4's, on a host with no GPU, where its own JIT gets all of these wrong."""
    environment = find_environment(str(lab.environment("cu124")))
    request = OpChoice(("fused_adam", "cpu_adam", "transformer_inference", "inference_core_ops", "cutlass_ops"))
    return capture(DeepSpeed(environment), BuildRequest(request, (V100, A100, B200), "cuda"), (12, 4)).recipes


def test_a_login_node_gets_the_gpu_nodes_recipe(recipes):
    assert any(source.is_cuda for source in recipes["fused_adam"][A100].sources)
    assert "--use_fast_math" in recipes["transformer_inference"][A100].nvcc_flags
    assert "-O3" in recipes["cpu_adam"][A100].cxx_flags


def test_the_cpu_level_and_its_macro_go_together(recipes):
    assert {"-march=x86-64-v3", "-D__AVX256__"} <= set(recipes["cpu_adam"][V100].cxx_flags)
    assert {"-march=x86-64-v4", "-D__AVX512__"} <= set(recipes["cpu_adam"][A100].cxx_flags)


def test_each_gpu_keeps_the_features_of_its_own_jit_build(recipes):
    has_bf16 = {
        target: "-DBF16_AVAILABLE" in each.nvcc_flags for target, each in recipes["transformer_inference"].items()
    }
    assert has_bf16 == {V100: False, A100: True, B200: True}


def test_an_op_has_only_the_dimensions_that_it_uses(recipes):
    assert len(set(recipes["fused_adam"].values())) == 1
    assert recipes["cpu_adam"][A100] == recipes["cpu_adam"][B200]
    assert not recipes["cpu_adam"][A100].uses_cuda


def test_a_recipe_holds_no_path_of_this_machine(recipes):
    recipe = recipes["inference_core_ops"][A100]
    assert str(lab.ROOT) not in repr(recipe)
    assert "inference/v2/kernels/core_ops/core_ops.cpp" in recipe.source_files
    assert recipe.builder_files == ("ops/op_builder/builder.py", "ops/op_builder/inference_core_ops.py")


def test_deepspeeds_refusals_keep_their_reasons(recipes):
    assert "compute capabilities" in recipes["cutlass_ops"][V100]
    assert "dskernels" in recipes["cutlass_ops"][A100]


def test_a_toolkit_of_a_minor_version_that_deepspeed_has_not_heard_of_loses_no_op(recipes):
    environment = find_environment(str(lab.environment("cu124")))
    found = capture(
        DeepSpeed(environment), BuildRequest(OpChoice(("cpu_adam", "async_io")), (A100,), "cuda"), (12, 8)
    ).recipes
    assert found["cpu_adam"][A100] == recipes["cpu_adam"][A100]
    assert "aio" in found["async_io"][A100].libraries


def test_conda_forges_torch_gets_the_toolkits_headers_and_no_local_path(tmp_path):
    """Its `include_paths` names the environment's folders, and never CUDA_HOME."""
    prefix = lab.clone(lab.environment("cu124"), tmp_path / "env")
    (tmp_path / "conda/conda-meta").mkdir(parents=True)
    environment = find_environment(str(prefix))._replace(base_prefix=tmp_path / "conda")
    (lab.site_packages(prefix) / "conda.pth").write_text(
        "import torch.utils.cpp_extension as e; real = e.include_paths; "
        f"e.include_paths = lambda *_, real=real, **__: ['{tmp_path}/conda/include', *real()]"
    )
    recipe = capture(DeepSpeed(environment), BuildRequest(OpChoice(("fused_adam",)), (A100,), "cuda"), (12, 4)).recipes[
        "fused_adam"
    ][A100]
    assert {"conda/include", "cuda/include"} <= set(recipe.cxx_flags)
    assert str(tmp_path) not in repr(recipe)


def test_the_newer_cxx_standard_wins():
    host = ["-std=c++20", "-O3", "-std=c++17", "-g", "-lcudart", "-march=native"]
    assert for_compiling(host, host, 3, reads_bf16=True) == ("-O3", "-march=x86-64-v3", "-std=c++20")
    device = ["-lineinfo", "--threads=8", "-gencode=arch=compute_1.,code=sm_1.", "-std=c++20"]
    assert for_compiling(device, ["-std=c++17"], 3, reads_bf16=True) == ("-lineinfo", "-std=c++20")


def test_gencode():
    assert gencode(parse_archs("9.0a 12.0+PTX")) == (
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    )


@pytest.mark.parametrize(("macro", "may_precompile"), [("NOMINMAX", True), ("USE_C10D_NCCL", False)])
def test_includes_are_followed_through_folders_and_cycles(tmp_path, macro, may_precompile):
    files = {
        "op/a.cpp": '#include "near.h"\r\n  #  include <far.h>\n',
        "op/near.h": f'#define {macro}\n#include <torch/extension.h>\n#include "../op/near.h"',
        "includes/far.h": "#if 0\n#include <libaio.h>\n#endif",
        "includes/unused.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    source = scan(tmp_path, "op/a.cpp", ["includes"])
    assert source.files == ("includes/far.h", "op/a.cpp", "op/near.h")
    assert source.outside_headers == {"torch/extension.h", "libaio.h"}
    assert source.starts_with_torch == may_precompile
