"""What an extension's name and inputs cover, and what they leave out. Nothing here needs torch or a compiler."""

import json
import shlex
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsprebuild.accelerators.arch import format_archs
from dsprebuild.accelerators.cuda.archs import AskedArchs, parse_archs
from dsprebuild.cache.publisher import Publisher
from dsprebuild.misses.job import advise_job
from dsprebuild.misses.reporting import report_of
from dsprebuild.model.manifest import Artifact, Requirements
from dsprebuild.model.recipe import Observation
from dsprebuild.model.selection import Obstacle, OpRequest
from dsprebuild.providers.extension import flags
from dsprebuild.providers.extension.call import Call, Torch
from dsprebuild.providers.extension.extension import Extension
from dsprebuild.providers.extension.provider import Extensions
from dsprebuild.providers.loading import Unservable
from dsprebuild.resolver.resolver import open_resolver
from support.artifacts import STACK, make_artifact, make_wheel, settings, stand_in_environment
from support.extensions import write_project

DEFAULTS = {
    **dict.fromkeys(["extra_cflags", "extra_cuda_cflags", "extra_ldflags", "build_directory", "with_cuda"]),
    "name": "toy",
    "is_python_module": True,
}
KERNEL = ["kernel.cu"]


def extension_in(folder, sources=("module.cpp",), variables=None, yields_to_flags=True, **arguments):
    files = {"sources": [folder / "src" / name for name in sources]} if sources else {}
    given = {**DEFAULTS, "extra_include_paths": [str(folder / "include")], **files, **arguments}
    torch = Torch(f"{folder}/env/torch", f"{folder}/env/include/python3", f"{folder}/jit", [f"{folder}/cuda"])
    return Extension(Call.of(given, torch._replace(yields_to_flags=yields_to_flags), variables or {}))


def op_in(folder, *sources, **arguments):
    return extension_in(folder, *sources, **arguments).op


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def inputs_after(extension, *paths, tools=None, binary=b""):
    """The inputs of a compile that looked for these paths."""
    return extension.inputs_of(Observation({str(path): path.is_file() for path in paths}, tools or {}, binary, ()))


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path / "project").parent


def test_the_name_of_a_stored_extension_never_changes(tmp_path):
    write(tmp_path / "src/module.cpp", '#include "a.h"\n#include <vector>\n')
    assert op_in(tmp_path, name="My_Ext", extra_cflags=["-O3"]) == "extension_my_ext_60db1099865076685a59"


def test_the_place_of_an_install_does_not_count(project, tmp_path):
    def op(folder):
        cflags = [f"-isystem {shlex.quote(str(folder))}/shared", shlex.quote(f"-I{folder}/env/torch/include")]
        ldflags = [shlex.quote(f"-L{folder}//lib/"), shlex.quote(f"-Wl,-rpath,{folder}/lib"), "-lfoo"]
        options = {"build_directory": folder / "build", "verbose": folder == project}
        return op_in(folder, extra_cflags=cflags, extra_ldflags=ldflags, variables={"CPATH": str(folder)}, **options)

    assert op(project) == op(write_project(tmp_path / "far/away/it's here").parent)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"is_python_module": False},
        {"extra_cflags": ["-O3"]},
        {"extra_cflags": ["-march=native"]},
        {"extra_cflags": ["-I/usr/include/eigen3"]},
        {"extra_include_paths": None},
        {"extra_ldflags": ["-lfoo"]},
        {"extra_cuda_cflags": ["-arch=sm_90a"]},
        {"extra_cuda_cflags": ["-gencode", "arch=compute_100f,code=sm_100f"]},
        {"variables": {"TORCH_CUDA_ARCH_LIST": "8.0;9.0a"}},
        {"variables": {"NVCC_APPEND_FLAGS": "-DK=7"}},
        {"variables": {"NVCC_PREPEND_FLAGS": "-DK=7"}},
        {"variables": {"LD_RUN_PATH": "/opt/lib"}},
    ],
)
def test_whatever_changes_the_binary_gives_another_name(project, change):
    assert op_in(project, KERNEL, **change) != op_in(project, KERNEL)


@pytest.mark.parametrize(
    "variables",
    [
        {"NVCC_PREPEND_FLAGS": " -ccbin=/conda/bin/x86_64-conda-linux-gnu-c++", "NVCC_APPEND_FLAGS": "--threads 4"},
        {"CXX": "ccache /opt/gcc/bin/g++-13", "CC": "gcc", "PYTORCH_NVCC": "sccache /opt/cuda/bin/nvcc"},
        {"TORCH_CUDA_ARCH_LIST": "7.0;8.0+PTX", "CXXFLAGS": "-O0"},
    ],
)
def test_variables_that_only_describe_the_host_do_not_count(project, variables):
    assert op_in(project, KERNEL, variables=variables) == op_in(project, KERNEL)


def test_sources_count_with_their_text_and_inline_ones_with_their_functions(project):
    def op(text="int w;", **more):
        return op_in(project, (), **{"cpp_sources": text, "cuda_sources": None, "functions": None, **more})

    names = [op(), op("int x;"), op(functions=["f"]), op(cuda_sources="int y;"), op_in(project)]
    assert op(["int w;"], build_directory=project) == names[0]
    write(project / "src/module.cpp")
    assert len({*names, op_in(project)}) == 6


def test_a_cuh_among_the_sources_is_for_nvcc(project):
    write(project / "src/kernel.cuh")
    call = extension_in(project, ["kernel.cuh"], extra_cuda_cflags=["-x cu"]).call
    assert (call.with_cuda, call.has_kernels, call.nvcc_flags) == (True, True, ["-x", "cu"])


@pytest.mark.parametrize(
    ("option", "listed", "archs"),
    [
        ("-gencode arch=compute_80,code=sm_80 --threads 8", "7.0", "8.0"),
        ("-gencode=arch=compute_90a,code=sm_90a -ccbin /usr/bin/g++-12", "", "9.0a"),
        ("--generate-code=arch=compute_75,code=[compute_75,sm_75] -arch=sm_120f -t4", "", "7.5+PTX;12.0f+PTX"),
        ("-arch compute_80 -code sm_80", "", "8.0"),
        ("-arch=native", "7.0", ""),
        ("", "8.0 9.0a", "8.0;9.0a"),
        ("", "native", ""),
    ],
)
def test_flags_or_else_the_jobs_list_name_the_targets(project, tmp_path, option, listed, archs):
    options = {"extra_cuda_cflags": ["-O3", option], "variables": {"TORCH_CUDA_ARCH_LIST": listed}}
    extension = extension_in(project, KERNEL, **options)
    _, recorded = Extensions(stand_in_environment(tmp_path / "stand-in")).record(
        json.loads(json.dumps(extension.call._asdict())), tmp_path
    )
    assert (recorded.op, recorded.has_gpu_code, format_archs(recorded.archs.named)) == (extension.op, True, archs)
    assert extension.call.nvcc_flags == ["-O3"]


@pytest.mark.parametrize(
    ("asked", "gpu", "built"),
    [
        ("9.0a", "9.0", "9.0a"),
        ("9.0a", "8.0", "8.0"),
        ("8.0", "9.0a", "9.0"),
        ("7.0;8.0;9.0", "8.6", "8.0"),
        ("10.0f", "10.3", "10.0f"),
        ("8.0+PTX", "9.0", "8.0+PTX"),
        ("3.7+PTX", "9.0+PTX", "9.0+PTX"),
    ],
)
def test_a_gpu_gets_the_code_that_torchs_build_would_run_there(asked, gpu, built):
    assert str(AskedArchs(parse_archs(asked), has_visible=False).code_for(parse_archs(gpu)[0], (12, 9))) == built


@pytest.mark.parametrize(
    ("listed", "source", "built", "gpu", "fits"),
    [
        ("", "", "8.0", "8.6", True),
        ("", "#if __CUDA_ARCH__ >= 860", "8.0", "8.6", False),
        ("", "#if __CUDA_ARCH__ >= 860", "8.0;8.6", "8.6", True),
        ("8.0", "#if __CUDA_ARCH__ >= 860", "8.0", "8.6", True),
        ("8.0", "#if __CUDA_ARCH__ >= 860", "8.6", "8.6", False),
        ("9.0a", "", "9.0", "9.0", False),
        ("9.0", "", "9.0a", "9.0", False),
        ("10.0f;10.3", "", "10.0f", "10.3", False),
        ("10.0f", "", "10.0f", "10.3", True),
    ],
)
def test_other_gpu_code_than_torchs_fits_only_where_it_cannot_differ(project, listed, source, built, gpu, fits):
    write(kernel := project / "src/kernel.cu", source)
    extension = extension_in(project, KERNEL, variables={"TORCH_CUDA_ARCH_LIST": listed})
    identity = SimpleNamespace(stack=STACK, inputs=inputs_after(extension, kernel))
    manifest = SimpleNamespace(identity=identity, requirements=Requirements(None, parse_archs(built), (), (), (), {}))
    node = SimpleNamespace(gpus=parse_archs(gpu), stack=lambda _: STACK._replace(cuda="12.9"))
    assert [obstacle for obstacle, _ in extension.misfits(manifest, node)] == ([] if fits else [Obstacle.GPU])


@pytest.mark.parametrize(
    ("listed", "gpu", "built"), [("9.0a", "9.0", "9.0a"), ("", "8.6", "8.6"), ("7.0", "8.6", "8.0+PTX")]
)
def test_an_older_torch_adds_its_own_archs_to_those_of_the_flags(project, listed, gpu, built):
    options = {"extra_cuda_cflags": ["-arch=sm_80"], "variables": {"TORCH_CUDA_ARCH_LIST": listed}}
    archs = extension_in(project, KERNEL, yields_to_flags=False, **options).archs
    assert str(archs.code_for(parse_archs(gpu)[0], (12, 4))) == built


def test_a_project_may_hold_its_environment_or_not(tmp_path):
    def described(project, site):
        write(project / "module.cpp")
        write(header := site / "numpy/include/numpy.h")
        given = {**DEFAULTS, "sources": [project / "module.cpp"], "extra_include_paths": [header.parent]}
        extension = Extension(Call.of(given, Torch(f"{site}/torch", "/python", "/jit"), {}))
        return extension.op, inputs_after(extension, header)

    assert described(tmp_path / "a", tmp_path / "a/.venv/site") == described(tmp_path / "b", tmp_path / "env/site")


def test_inputs_name_no_path_and_nothing_of_torch_python_or_cuda(project):
    given = ["env/torch/include/ATen/ATen.h", "env/include/python3/Python.h", "cuda/include/cuda_runtime.h"]
    for name in given:
        write(project / name)
    sought = ["include/answer.h", "src/answer.h", "src/ATen/ATen.h", "src/ATen/Config.h", *given]
    extension = extension_in(project, KERNEL)
    inputs = inputs_after(extension, *(project / name for name in sought))
    digest = extension.places.digest(str(project / "include/answer.h"))
    assert inputs == {"$0/": "ATen/answer.h", "$1/answer.h": digest, "$asks": ""}


def test_a_file_that_nothing_looked_for_does_not_count(project):
    inputs = inputs_after(extension_in(project), project / "include/answer.h", project / "include/vector")
    write(project / "include/other.h")
    assert list(extension_in(project).differences(inputs)) == []
    write(project / "include/vector")
    assert len(list(extension_in(project).differences(inputs))) == 1


def test_a_toolkit_on_the_nodes_cpath_hides_only_what_is_not_cudas(project, tmp_path):
    end = tmp_path / "end"
    sought = [end, end / "cuda_runtime.h", end / "thrust/complex.h", end / "sys/types.h", end / "zlib.h"]
    inputs = inputs_after(extension_in(project), *sought, tools={str(end): "$CPATH"})
    for name in ("cuda_runtime.h", "cuda_occupancy.h", "thrust/complex.h", "sys/capability.h"):
        write(tmp_path / "module" / name)
    variables = {"CPATH": f"{tmp_path}/module:/usr/include"}
    assert list(extension_in(project, variables=variables).differences(inputs)) == []
    write(tmp_path / "module/zlib.h")
    assert len(list(extension_in(project, variables=variables).differences(inputs))) == 1


@pytest.mark.parametrize(
    ("source", "has_compiler", "differences"),
    [("#include <x.h>", True, 0), ("#if __has_include(<x.h>)", False, 0), ("#if __has_include(<x.h>)", True, 1)],
)
def test_a_node_may_lack_a_systems_header_unless_torch_would_do_without(
    project, monkeypatch, source, has_compiler, differences
):
    monkeypatch.setenv("CXX", "/bin/g++" if has_compiler else "/no/such/g++")
    monkeypatch.setattr("shutil.which", {"/bin/g++": "/bin/g++"}.get)
    write(module := project / "src/module.cpp", source)
    write(header := project / "env/include/python3/numpy/x.h")
    inputs = inputs_after(extension_in(project), module, header)
    header.unlink()
    assert len(list(extension_in(project).differences(inputs))) == differences


@pytest.mark.parametrize(
    ("source", "is_bound"),
    [("TORCH_CHECK(x);", False), ("fail(__FILE__, __LINE__);", False), ("fopen(__FILE__);", True)],
)
def test_a_path_in_the_binary_binds_it_only_if_its_own_code_asks_for_that(project, source, is_bound):
    write(module := project / "src/module.cpp", source)
    assert ("$0" in inputs_after(extension_in(project), module, binary=bytes(module))) == is_bound


def test_a_compile_that_did_not_see_what_the_host_has_is_refused(project, tmp_path):
    write(project / "cuda/include/zlib.h")
    with pytest.raises(Unservable, match=r"zlib\.h"):
        inputs_after(extension_in(project, KERNEL), tmp_path / "ours/zlib.h", tools={f"{tmp_path}/ours": "$cuda"})


@pytest.mark.parametrize(
    ("words", "level"),
    [
        ("-O3 -mtune=native -mno-avx", 0),
        ("-march=armv8-a -mbranch-protection=standard", 0),
        ("-march=nocona", 2),
        ("-msse4.2", 2),
        ("-mavx2 -mfma", 3),
        ("-Xcompiler=-O3,-mavx512f", 4),
    ],
)
def test_flags_that_switch_on_instructions_become_a_cpu_level(words, level):
    assert flags.cpu_level_needed(words.split()) == level


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"is_standalone": True}, "standalone"),
        ({"with_sycl": True}, "with_sycl"),
        ({"extra_cflags": ["-mamx-tile"]}, "-mamx-tile"),
        ({"extra_cflags": ["-mcpu=native+sve"]}, "sve"),
        ({"extra_cflags": ["$(pkg-config --cflags x)"]}, "shell"),
        ({"extra_cflags": ["-I ~/include"]}, "shell"),
        ({"extra_ldflags": ["/opt/lib/*.a"]}, "shell"),
        ({"extra_cflags": ["'"]}, "quote"),
        ({"extra_cflags": ["@more-flags"]}, "@more-flags"),
        ({"extra_cuda_cflags": ["-Xcompiler=-fplugin=x.so"]}, "-fplugin"),
        ({"extra_cuda_cflags": ["-arch=all-major"]}, "all-major"),
        ({"extra_cuda_cflags": ["-gencode arch=compute_80,code=sm_86"]}, "sm_86"),
        ({"extra_cuda_cflags": ["-Xcompiler -march=haswell"]}, "arch"),
        ({"variables": {"NVCC_APPEND_FLAGS": "-arch=sm_90a"}}, "NVCC_APPEND_FLAGS"),
        ({"variables": {"CXX": "mpicxx"}}, "CXX"),
        ({"variables": {"CXX": "g++ -DX"}}, "CXX"),
        ({"variables": {"PYTORCH_NVCC": "nvcc -G"}}, "PYTORCH_NVCC"),
        ({"sources": ["no-such.cpp"]}, "cannot be read"),
    ],
)
def test_what_cannot_be_told_from_files_is_left_to_torch(project, change, words):
    with pytest.raises(Unservable, match=words):
        extension_in(project, **{"sources": KERNEL, **change})


@given(st.lists(st.text("-Iarch=_ ,'\"\\/.tLm8$", max_size=12), max_size=5))
def test_any_flags_are_read_as_a_shell_would_or_refused(fragments):
    def read():
        try:
            return flags.words_of(fragments)
        except Unservable:
            return None

    words = read()
    assert words is None or words == shlex.split(" ".join(map(str.strip, fragments)))
    assert all("".join(flags.split_path(word)) == word for word in words or ())


def test_the_job_is_told_which_file_differs_and_the_caches_readers_are_not(project, tmp_path):
    write(header := project / "include/private.h", "// as it was built")
    extension = extension_in(project)
    manifest = make_artifact(extension.op, stack=STACK._replace(provider="extension"), version="").manifest
    identity = manifest.identity._replace(inputs=inputs_after(extension, header))
    given = settings(cache=tmp_path / "cache", store=tmp_path / "store")
    resolver = open_resolver(stand_in_environment(tmp_path / "env"), given)
    Publisher(resolver.cache).prepare()
    Publisher(resolver.cache).publish(*make_wheel(tmp_path, Artifact.of(manifest._replace(identity=identity))))
    write(header, "// edited")
    miss = resolver.obtain(OpRequest(extension.op, "cuda", caller=extension_in(project)))
    report = report_of(resolver, miss, advice := advise_job(resolver, miss))
    assert str(header) in advice.reason and b"/" not in report.dump()
