"""Which of CUDA's libraries belong to a torch, and where a node finds them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsprebuild.builder.audit import read_binary
from dsprebuild.cache.index import OpIndex
from dsprebuild.misses.explain import explain
from dsprebuild.model.selection import Obstacle, OpRequest, select
from dsprebuild.node import elf
from dsprebuild.node.facts import Description, Node
from dsprebuild.node.libraries import Libraries
from dsprebuild.resolver.resolver import Miss, Resolver
from support.artifacts import make_artifact, settings, stand_in_environment
from support.libraries import cuda_environment, library

REQUEST = OpRequest("fused_adam", "cuda")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    return Node(cuda_environment(tmp_path_factory.mktemp("env")), described=Description(gpus=()))


@pytest.mark.parametrize("stray", ["libcudart.so.11.0", "libcudart.so.13", "libcublas.so.13"])
def test_a_build_for_another_cuda_is_never_chosen_and_its_cure_is_a_build(node, tmp_path, stray):
    wrong = make_artifact(libraries=(stray,), generation=5)
    right = make_artifact(libraries=("libcublas.so.12", "libcudart.so.12"))
    assert select(REQUEST, node, [wrong, right]).choice == right
    assert select(REQUEST, node, [wrong]).choice is None
    rejections = select(REQUEST, node, [wrong]).rejections
    assert [rejection.obstacle for rejection in rejections] == [Obstacle.CUDA]
    advice = explain(Resolver(settings(cache=tmp_path), node), Miss(REQUEST, OpIndex(), rejections))
    assert advice.reason.endswith(f"it was linked with {stray}, and this torch uses {stray.partition('.')[0]}.so.12")
    assert advice.is_curable


def test_a_library_that_torch_does_not_need_is_not_taken_from_another_cudas_folder(node):
    assert node.torchs_soname("libcufile.so.0") == "libcufile.so.0"
    assert "cu13" not in str(node.libraries.find("libcufile.so.0"))


@pytest.mark.parametrize("inside", ["libcudart.so.11.0", "libcudart-d0da41ae.so.11.0"])
def test_a_bundled_runtime_is_known_by_the_soname_inside_it(tmp_path, inside):
    environment = stand_in_environment(tmp_path)
    bundled = library(environment.torch / "lib/libcudart-d0da41ae.so.11.0")
    library(environment.torch / "lib/libc10_cuda.so", bundled)
    library(bundled, soname=inside)
    libraries = Libraries(environment)
    assert libraries.find(inside) == bundled
    assert libraries.torchs_soname(inside) == inside
    assert libraries.torchs_soname("libcudart.so.12") == "libcudart.so.11.0"


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
@pytest.mark.parametrize("folder", ["{}/spack/lib", "$ORIGIN/../../../spack/lib"])
def test_a_runtime_is_found_on_torchs_own_search_path(tmp_path, tags, folder):
    environment, runtime = stand_in_environment(tmp_path), library(tmp_path / "spack/lib/libcudart.so.12")
    flags = [f"-Wl,{tags},-rpath,/nowhere:{folder.format(tmp_path)}"]
    library(environment.torch / "lib/libc10_cuda.so", runtime, flags=flags)
    assert Libraries(environment).find("libcudart.so.12").samefile(runtime)


def test_linkage_agrees_with_pyelftools(node):
    file = node.environment.torch / "lib/libc10_cuda.so"
    found, binary = elf.linkage(file), read_binary(file)
    assert (found.soname, [*found.needed]) == (binary.soname, binary.needed) == (file.name, ["libcudart.so.12"])


@given(position=st.integers(-1000, 100), damage=st.binary(max_size=16), is_cut=st.booleans())
def test_a_damaged_library_is_read_without_an_error(node, position, damage, is_cut):
    data = bytearray((node.environment.torch / "lib/libc10_cuda.so").read_bytes())
    data[position : None if is_cut else position + len(damage)] = damage
    (file := node.environment.prefix / "damaged.so").write_bytes(data)
    assert isinstance(elf.linkage(file), elf.Linkage)
