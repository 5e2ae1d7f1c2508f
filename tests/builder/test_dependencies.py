"""Which outside headers and libraries a recipe gets, and when objects are reused. Nothing is compiled."""

import os

import pytest

from dsprebuild.builder.build_folder import BuildFolder
from dsprebuild.builder.compile import variables_for
from dsprebuild.builder.dependencies import DependencyFinder
from dsprebuild.builder.graph import Graph
from dsprebuild.builder.plan import Build
from dsprebuild.builder.toolchain import Toolchain
from dsprebuild.builder.toolchain.tools import Toolkit
from dsprebuild.builder.tree import Tree
from dsprebuild.errors import BuildError
from dsprebuild.model.recipe import Recipe, Source
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from support.artifacts import SOURCE, STACK, make_artifact
from support.libraries import cuda_environment, library


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file.parent


def cublas(folder, major):
    write(folder / "cublas_api.h", f"#define CUBLAS_VER_MAJOR {major}\n")
    return write(folder / "cublas_v2.h")


def recipe(header, *link_flags, cxx_flags=("-Icuda/include",)):
    source = Source(SOURCE, (SOURCE,), frozenset([header]), False)
    return Recipe("fused_adam", "Builder", (), (), (source,), cxx_flags, (), link_flags, None)


@pytest.fixture(scope="module")
def compiler(host_compiler):
    return host_compiler


@pytest.fixture
def environment(tmp_path):
    return cuda_environment(tmp_path / "env")


@pytest.fixture
def nvidia(environment):
    return environment.torch.parent / "nvidia"


@pytest.fixture
def find(tmp_path, environment, compiler):
    def make(recipe, toolkit=None, compiler=compiler):
        return DependencyFinder(environment, Toolchain(compiler, toolkit), write(tmp_path / "Python.h"), None).find(
            recipe
        )

    return make


@pytest.fixture
def reuses(tmp_path, environment, compiler, find):
    """Plans a run and keeps its object. Says whether an earlier run's was taken."""

    def run(recipe):
        build_folder, toolchain = BuildFolder(tmp_path / "build", STACK), Toolchain(compiler, None)
        with build_folder.occupied():
            graph = Graph(build_folder, Tree(build_folder, DeepSpeed(environment), toolchain, tmp_path, {}), toolchain)
            build = Build(recipe, make_artifact().manifest.identity, (), False, 0)
            *objects, _ = graph.needed_by(graph.add(build, find(recipe)))
            for name in objects:
                write(build_folder.objects / os.path.basename(name))
        return not objects

    return run


def test_an_op_links_the_versions_that_torch_needs(find, nvidia):
    libraries = find(recipe("cuda.h", "-lcudart", "-lcublas")).libraries
    assert [file.name for file in libraries.values()] == ["libcudart.so.12", "libcublas.so.12"]
    libraries["cudart"].unlink()
    with pytest.raises(BuildError, match=r"libcudart\.so\.12 is missing"):
        find(recipe("cuda.h", "-lcudart"))
    with pytest.raises(BuildError, match=r"libcufile\.so is missing"):
        find(recipe("cuda.h", "-lcufile"))


def test_an_op_links_the_runtime_that_torch_bundles(find, environment, nvidia):
    bundled = library(environment.torch / "lib/libcudart-d0da41ae.so.12")
    library(environment.torch / "lib/libc10_cuda.so", bundled)
    (nvidia / "cuda_runtime/lib/libcudart.so.12").unlink()
    assert find(recipe("cuda.h", "-lcudart")).libraries == {"cudart": bundled}


def test_only_the_headers_of_torchs_cuda_are_included(find, nvidia):
    write(nvidia / "cu13/include/curand.h")
    write(nvidia / "cuda_runtime/include/cuda_runtime_api.h", "#define CUDART_VERSION  11080\n")
    own = cublas(nvidia / "cublas/include", 12)
    assert find(recipe("cublas_v2.h")).include_folders == (own,)
    cublas(own, 11)
    with pytest.raises(BuildError, match=r"cublas_v2\.h is missing"):
        find(recipe("cublas_v2.h"))


def test_a_compiler_does_not_see_another_cuda_on_cpath(tmp_path, environment, compiler, monkeypatch):
    own, other = cublas(tmp_path / "12", 12), cublas(tmp_path / "13", 13)
    monkeypatch.setenv("CPATH", f"{other}:{own}")
    assert variables_for(compiler, environment)["CPATH"] == str(own)


def test_the_managed_compiler_is_told_of_headers_on_cpath(tmp_path, find, compiler, monkeypatch):
    monkeypatch.setenv("CPATH", str(folder := write(tmp_path / "cutlass/include/cutlass/cutlass.h").parent))
    managed = compiler._replace(runtime=tmp_path)
    assert find(recipe("cutlass/cutlass.h"), compiler=managed).include_folders == (folder,)


def test_an_nvcc_without_the_runtime_gets_its_headers_from_torchs_packages(tmp_path, find, nvidia):
    toolkit = Toolkit(tmp_path / "nvcc", (12, 4), write(tmp_path / "cuda/crt/host_config.h").parent, ())
    runtime = write(nvidia / "cuda_runtime/include/cuda_runtime.h")
    with pytest.raises(BuildError, match="cuda-cccl"):
        find(recipe("cuda.h"), toolkit)
    cccl = write(nvidia / "cuda_cccl/include/thrust/complex.h").parent
    assert find(recipe("cuda.h"), toolkit).include_folders == (runtime, cccl)


def test_objects_are_compiled_again_for_another_cutlass(tmp_path, reuses, monkeypatch):
    op = recipe("cutlass/cutlass.h", cxx_flags=())
    for name in "ab":
        write(tmp_path / name / "include/cutlass/cutlass.h")
        monkeypatch.setenv("CUTLASS_PATH", str(tmp_path / name))
        assert [reuses(op), reuses(op)] == [False, True]
    write(tmp_path / "b/include/cute/layout.hpp", "// after a pull")
    assert not reuses(op)


def test_only_cuda_objects_are_compiled_again_for_other_cuda_headers(reuses, nvidia):
    ops = recipe("cuda.h"), recipe("cuda.h", cxx_flags=())
    assert [reuses(op) for op in ops] == [False, False]
    cublas(nvidia / "cublas/include", 12)
    assert [reuses(op) for op in ops] == [False, True]


def test_runs_with_the_same_inputs_compile_in_the_same_folder_and_heal_it(tmp_path, environment, compiler):
    def folder():
        build_folder = BuildFolder(tmp_path / "build", STACK)
        with build_folder.occupied():
            return Tree(build_folder, DeepSpeed(environment), Toolchain(compiler, None), tmp_path, {}).root

    first = folder()
    (first / "deepspeed" / SOURCE).unlink()
    assert folder() == first
    write(environment.roots["deepspeed"] / SOURCE, "// an upgrade")
    os.utime(stale := write(first.parent.parent / "runs/0123456789abcdef/object.o"), (0, 0))
    assert folder() != first
    assert (first / "deepspeed" / SOURCE).read_text() == "// the op\n"
    assert not stale.exists()
