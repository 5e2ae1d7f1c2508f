"""No flag that means "the build host's hardware" reaches a compiler."""

import pytest

from dsprebuild.model.recipe import Curable
from dsprebuild.model.request import Target
from dsprebuild.providers.deepspeed.recipes import _Reader


@pytest.fixture
def read(tmp_path):
    def recipe(kind, flag):
        (tmp_path / "op.cu").touch()
        found = {"cflags": ["-std=c++17"], "cuda_cflags": [], "ldflags": [], "sources": ["op.cu"], "with_cuda": False}
        found |= {"builder": "Builder", "builder_files": [], "loads_first": [], kind: [*found[kind], flag]}
        return _Reader(tmp_path, {"deepspeed": str(tmp_path)}).read("op", found, Target(3))

    return recipe


@pytest.mark.parametrize(
    ("kind", "flag", "replacement", "level"),
    [
        ("cflags", "-march=native", "-march=x86-64-v3", 3),
        ("cflags", "-mcpu=native", "-march=x86-64-v3", 3),
        ("cflags", "-mtune=native", "-mtune=generic", None),
        ("cuda_cflags", "-Xcompiler=-march=native,-O2", "-Xcompiler=-march=x86-64-v3,-O2", 3),
    ],
)
def test_a_native_flag_is_replaced(read, kind, flag, replacement, level):
    recipe = read(kind, flag)
    assert replacement in recipe.cxx_flags + recipe.nvcc_flags
    assert recipe.cpu_level == level


@pytest.mark.parametrize(
    ("kind", "flag"), [("cflags", "-mcpu=native+sve"), ("cuda_cflags", "-arch=native"), ("ldflags", "-march=native")]
)
def test_a_native_flag_with_no_replacement_refuses_the_op(read, kind, flag):
    assert isinstance(reason := read(kind, flag), Curable)
    assert flag in reason


@pytest.mark.parametrize("macro", ["__CUDA_ARCH_FEAT_SM90_ALL", "__CUDA_ARCH_FAMILY_SPECIFIC__"])
def test_an_op_that_tells_a_suffixed_arch_from_the_plain_one_is_refused(read, tmp_path, macro):
    (tmp_path / "op.cu").write_text(f"#ifdef {macro}\n#endif\n")
    assert isinstance(read("cflags", "-O3"), Curable)
