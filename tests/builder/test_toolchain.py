import pytest

import lab
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.capacity import default_jobs, extra_jobs
from dsprebuild.builder.compile import first_error
from dsprebuild.builder.dependencies import DependencyFinder
from dsprebuild.builder.tool_folders import Unavailable
from dsprebuild.builder.toolchain import Toolchain, ToolchainChooser, managed_gcc
from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.builder.toolchain.tools import Compiler
from dsprebuild.errors import BuildError
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.recipe import Recipe, Source
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.node.finding import find_environment
from support.artifacts import STACK, settings, stand_in_environment

GIB = 2**30


def program(file, output):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\nprintf '{output}'\n")
    file.chmod(0o755)
    return file


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Gives the host compilers that only state their versions."""

    def equip(nvcc=None, gcc=None):
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
        if nvcc:
            program(tmp_path / "cuda/bin/nvcc", f"release {nvcc}, V{nvcc}.1")
            program(tmp_path / "cuda/include/cuda_runtime.h", "")
        if gcc:
            macros = {"__GNUG__": gcc, "__GNUC__": gcc, "__GNUC_MINOR__": 1, "__GNUC_PATCHLEVEL__": 0, "__x86_64__": 1}
            text = "".join(f"#define {name} {value}\\n" for name, value in macros.items())
            monkeypatch.setenv("CXX", str(program(tmp_path / "g++", text)))

    return equip


@pytest.fixture
def chooser(tmp_path):
    def make(mode, cuda="12.4", arch="8.0", **flags):
        environment = stand_in_environment(tmp_path, STACK._replace(cuda=cuda))
        request = BuildRequest(OpChoice(()), (Target(3, parse_archs(arch)),), "cuda", mode)
        return ToolchainChooser(environment, request, Conda(settings(**{"build_dir": lab.BUILD_DIR} | flags)))

    return make


@pytest.mark.parametrize("nvcc", [None, "13.0", "11.8"])
def test_auto_installs_torchs_nvcc_where_the_hosts_is_missing_or_another(host, chooser, nvcc):
    host(nvcc)
    toolkit = chooser("auto").toolkit()
    assert (toolkit.version, toolkit.is_managed) == ((12, 4), True)


def test_a_suitable_nvcc_is_found_behind_another_on_the_path(tmp_path, host, chooser, monkeypatch):
    host("11.8")
    other = program(tmp_path / "other/bin/nvcc", "release 13.0, V13.0.1")
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.setenv("PATH", f"{other.parent}:{tmp_path}/cuda/bin")
    assert chooser("auto", cuda="11.7").toolkit().version == (11, 8)


def test_auto_takes_a_host_nvcc_that_suits(host, chooser):
    host("12.6")
    assert str(chooser("auto").toolkit()) == "nvcc 12.6.1 (system)"


@pytest.mark.parametrize(
    ("nvcc", "mode", "cuda", "arch", "message"),
    [
        (None, "system", "12.4", "8.0", "CUDA_HOME has no bin/nvcc"),
        ("13.0", "system", "12.4", "8.0", "nvcc is 13.0"),
        ("12.4", "system", "12.8", "12.0", "12.4 .* arch 12.0"),
        ("12.4", "system", "11.7", "8.0", "nvcc is 12.4"),
    ],
)
def test_an_nvcc_that_cannot_be_had_is_named(host, chooser, nvcc, mode, cuda, arch, message):
    host(nvcc)
    with pytest.raises(BuildError, match=message):
        chooser(mode, cuda, arch).toolkit()


@pytest.mark.parametrize("gcc", [8, 14])
def test_a_gcc_that_nvcc_or_torch_rejects_is_refused_or_replaced(host, chooser, gcc):
    host("12.4", gcc)
    toolkit = chooser("system").toolkit()
    with pytest.raises(BuildError, match=rf"9 to 13 .* {gcc}\.1\.0.*CXX"):
        chooser("system").compiler(toolkit)
    assert chooser("auto").compiler(toolkit).is_managed


@pytest.mark.parametrize(
    ("nvcc", "gcc"),
    [((11, 1), 10), ((11, 5), 10), ((11, 6), 10), ((11, 8), 11), ((12, 1), 11), ((13, 0), 12), ((), 12)],
)
def test_the_managed_gcc_suits_the_nvcc(nvcc, gcc):
    assert managed_gcc(nvcc) == gcc


def test_an_nvcc_without_the_runtimes_headers_is_used_if_none_can_be_installed(tmp_path, host, chooser):
    host("12.4")
    (tmp_path / "cuda/include/cuda_runtime.h").unlink()
    program(tmp_path / "cuda/include/crt/host_config.h", "")
    assert chooser("system").toolkit().headers == tmp_path / "cuda/include"
    assert chooser("auto").forecast(with_toolkit=True).endswith("nvcc 12.4 (managed)")


def test_an_nvcc_without_any_headers_is_refused_for_that(tmp_path, host, chooser):
    host("12.4")
    (tmp_path / "cuda/include/cuda_runtime.h").unlink()
    with pytest.raises(BuildError, match="no headers"):
        chooser("system").toolkit()


def test_a_gcc_that_nvcc_accepts_but_may_fail_with_is_the_last_choice(host, chooser, monkeypatch):
    monkeypatch.setattr(Compiler, "gives_portable_binaries", lambda _: True)
    host("12.1", gcc=12)
    assert chooser("auto").forecast(with_toolkit=True).startswith("g++ 11 (managed)")
    assert chooser("system").forecast(with_toolkit=True).startswith("g++ 12.1.0 (system)")
    host("11.5", gcc=11)
    with pytest.raises(BuildError, match=r"to 10 for nvcc 11\.5"):
        chooser("system", cuda="11.7").forecast(with_toolkit=True)


def test_auto_falls_back_to_the_hosts_compiler_with_a_warning(tmp_path, host_compiler, chooser, capsys):
    offline = {"build_dir": tmp_path / "build", "conda_channel": (tmp_path / "mirror").as_uri()}
    assert not chooser("auto", **offline).compiler(None).is_managed
    assert "older systems" in capsys.readouterr().err
    with pytest.raises(Unavailable, match="DSPREBUILD_CONDA_CHANNEL"):
        chooser("managed", **offline).compiler(None)


def recipe(header, *link_flags):
    source = Source("op.cu", ("op.cu",), frozenset([header]), False)
    return Recipe("op", "Builder", (), (), (source,), (), ("-O3",), link_flags, None)


@pytest.fixture
def finder(tmp_path, host_compiler):
    def make(environment, conda=None):
        (tmp_path / "Python.h").touch()
        return DependencyFinder(environment, Toolchain(host_compiler, None), tmp_path, conda)

    return make


def test_cuda_libraries_come_from_torchs_own_packages(finder):
    dependencies = finder(find_environment(str(lab.environment("cu124")))).find(recipe("curand.h", "-lcurand"))
    assert dependencies.libraries["curand"].name == "libcurand.so.10"
    assert any((folder / "cusolverDn.h").is_file() for folder in dependencies.include_folders)


def test_what_is_missing_is_named_with_its_fix(tmp_path, finder):
    with pytest.raises(BuildError, match=r"cublas_v2\.h.*install.*--toolchain auto"):
        finder(stand_in_environment(tmp_path)).find(recipe("cuda.h"))
    with pytest.raises(BuildError, match=r"libcufile\.so.*install.*libcufile"):
        finder(find_environment(str(lab.environment("cu124")))).find(recipe("cuda.h", "-lcufile"))


def test_missing_python_headers_are_named_or_supplied(tmp_path, host_compiler):
    given = stand_in_environment(tmp_path), Toolchain(host_compiler, None), tmp_path / "include"
    with pytest.raises(BuildError, match=r"Python\.h is missing .* python3-dev"):
        DependencyFinder(*given, None)
    headers = DependencyFinder(*given, Conda(settings(build_dir=lab.BUILD_DIR))).python_headers
    assert '"3.11.' in (headers / "patchlevel.h").read_text()


@pytest.mark.parametrize(
    ("groups", "files", "jobs"),
    [
        ("0::/", {}, 32),
        ("0::/slurm/job", {"slurm/memory.max": 9 * GIB, "slurm/job/memory.max": "max"}, 4),
        ("0::/job", {"job/cpu.max": "250000 100000"}, 3),
        ("0::/job", {"job/cpu.max": "max 100000", "job/memory.max": GIB}, 1),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 12 * GIB}, 6),
        ("0::/job", {"job/memory.max": 16 * GIB, "job/memory.stat": f"anon {6 * GIB}\nactive_anon {GIB}"}, 5),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 16 * GIB, "memory/memory.stat": f"total_rss {8 * GIB}"}, 4),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": 200, "cpu,cpuacct/cpu.cfs_period_us": 100}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 32),
    ],
)
def test_jobs_fit_the_cores_and_the_memory(tmp_path, monkeypatch, groups, files, jobs):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(48))
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | {"proc/self/cgroup": groups, "proc/meminfo": f"MemAvailable: {64 * 2**20} kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert default_jobs(tmp_path) == jobs
    is_short_of_cores = jobs in (2, 3)
    assert (extra_jobs(jobs, tmp_path), extra_jobs(jobs - 1, tmp_path)) == (32 - jobs if is_short_of_cores else 0, 0)


@pytest.mark.parametrize(
    "line",
    [
        "a.h:1:10: fatal error: Python.h: No such file or directory",
        'a.cu(12): error: identifier "x" is undefined',
        "nvcc fatal   : Unsupported gpu architecture 'compute_70'",
        "ld: cannot find -lcurand",
    ],
)
def test_the_first_real_error_is_found_among_warnings(line):
    lines = ["In file included from error.h:3:", "a.h:2: warning: unused variable 'error'", line, "b.h:1: error: next"]
    assert first_error(lines) == line


def test_a_forecast_names_the_tools_and_installs_none(host, chooser, tmp_path):
    host("13.0", gcc=14)
    empty = {"build_dir": tmp_path / "build"}
    assert chooser("auto", **empty).forecast(with_toolkit=True) == "g++ 12 (managed), nvcc 12.4 (managed)"
    assert chooser("system", **empty).forecast(with_toolkit=False) == "g++ 14.1.0 (system)"
    with pytest.raises(BuildError, match=r"nvcc is 13\.0"):
        chooser("system", **empty).forecast(with_toolkit=True)
    assert not (tmp_path / "build").exists()
