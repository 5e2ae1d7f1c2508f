"""The changes that we make to the commands of a setup.py, and no others."""

import pytest

from dsprebuild.accelerators.arch import format_archs
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.compile import time_left
from dsprebuild.builder.package.scripts.recorder import MAGIC, takes_real_code, without_condas_linker
from dsprebuild.providers.package.known import known
from dsprebuild.providers.package.steps import Changes, Step, cpu_level_of


def step(tool, words):
    return Step.parse({"tool": tool, "words": words.split(), "inputs": {}, "folder": "/", "variables": {}})


def changes(gpus="8.0", name="", torch=(2, 5)):
    return Changes(parse_archs(gpus), (), known(name).avoided, 3, torch)


@pytest.mark.parametrize(
    ("listed", "gpus", "name", "expected"),
    [
        ("", "8.6;9.0a", "", "8.6;9.0a"),
        ("75 80 87 90", "8.0;8.6;8.9", "", "8.0"),
        ("80 86 90", "8.9;9.0+PTX", "", "8.6;9.0+PTX"),
        ("90a", "9.0", "", "9.0a"),
        ("90a 100a", "8.0", "", "9.0a"),
        ("100 103", "10.3", "", "10.3"),
        ("100 103", "10.3", "causal-conv1d", "10.0"),
    ],
)
def test_a_listed_arch_that_runs_on_the_gpu_is_built(listed, gpus, name, expected):
    flags = " ".join(f"-gencode arch=compute_{each},code=sm_{each}" for each in listed.split())
    changed = changes(gpus, name).applied(step("nvcc", f"-O3 {flags} --threads 4 -ccbin gcc -c a.cu"))
    assert (format_archs(changed.archs), changed.flags) == (expected, ["-O3", "-c", "a.cu"])


@pytest.mark.parametrize(
    ("listed", "gpu", "expected"), [("80", "9.0", "9.0"), ("80", "7.0", "8.0"), ("90a", "10.0", "9.0a")]
)
def test_an_unlisted_gpu_gets_only_code_that_was_written_to_run_there(listed, gpu, expected):
    compiling = step("nvcc", f"-gencode arch=compute_{listed},code=sm_{listed} -c a.cu")
    assert format_archs(changes(gpu)._replace(unlisted=parse_archs(gpu)).applied(compiling).archs) == expected


@pytest.mark.parametrize(
    ("given", "torch", "expected"),
    [
        ("-std=c++17", (2, 13), "-std=c++17"),
        ("-std=c++17", (2, 14), "-std=c++20"),
        ("-std=gnu++14", (2, 1), "-std=gnu++17"),
        ("--std=c++23", (2, 14), "--std=c++23"),
        ("-std=c11", (2, 14), "-std=c11"),
    ],
)
def test_the_standard_is_raised_only_to_what_torch_needs(given, torch, expected):
    assert changes(torch=torch).applied(step("nvcc", f"{given} -I/env/torch/include -c a.cu")).flags[0] == expected
    assert changes(torch=torch).applied(step("nvcc", f"{given} -c a.cu")).flags[0] == given


def test_a_file_that_serves_a_newer_gpu_by_its_ptx_keeps_that():
    compiling = step("nvcc", "-gencode arch=compute_80,code=[sm_80,compute_80] -c a.cu")
    assert format_archs(changes("9.0").applied(compiling).archs) == "8.0+PTX"


def test_a_steps_source_is_found_wherever_it_stands():
    commands = ["-DFILE=b.c -c a.cu -O2", "a.cu -O2 -c", "-shared a.o"]
    assert [step("nvcc", words).source for words in commands] == ["a.cu", "a.cu", ""]


def test_only_a_binary_that_links_torch_takes_openmp_from_there():
    assert changes().applied(step("g++", "-ltorch_cpu -fopenmp -lgomp")).flags == ["-ltorch_cpu"]
    assert changes().applied(step("g++", "-shared -fopenmp")).flags == ["-shared", "-fopenmp"]


@pytest.mark.parametrize("folder", ["/conda/compiler_compat", "/conda/share/python_compiler_compat"])
def test_condas_linker_is_left_out(folder):
    words = ["-B", folder, "-Wl,--sysroot=/", "-B", "tools", "-shared"]
    assert without_condas_linker(words) == ["-B", "tools", "-shared"]


def test_nothing_of_the_build_host_goes_into_a_binary():
    compiling = step("g++", "-g -fopenmp -march=native -I/usr/include -I/opt/include -c a.cpp")
    assert changes().applied(compiling).flags == ["-g", "-fopenmp", "-march=x86-64-v3", "-I/opt/include", "-c", "a.cpp"]
    assert (cpu_level_of([compiling], 3), cpu_level_of([step("g++", "-O3 -c a.cpp")], 3)) == (3, None)
    linking = "-shared -Wl,-rpath,/conda/lib -Wl,-rpath,$ORIGIN/lib -L/usr/lib -lm"
    linking += " -Wl,--enable-new-dtags,-R/opt/lib"
    assert changes().applied(step("g++", linking)).flags == ["-shared", "-Wl,-rpath,$ORIGIN/lib", "-lm"]


@pytest.mark.parametrize(
    ("made", "linking", "expected"),
    [
        ("probe.o", "-lm", False),
        ("fast.o", "fast.o", True),
        ("fast.o", "-Wl,fast.o", True),
        ("libfast.a", "-L . -lfast", True),
        ("libfast.a", "-L. -l:libfast.a", True),
        ("libfast.a", "-Wl,--whole-archive,libfast.a,--no-whole-archive", True),
    ],
)
def test_a_link_may_take_the_packages_own_code_in_any_spelling(tmp_path, monkeypatch, made, linking, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / made).touch()
    (tmp_path / "module.o").write_bytes(MAGIC + b'{"tool": "g++"}')
    assert takes_real_code(["-shared", "module.o", *linking.split()], tmp_path) == expected


def test_the_time_left_follows_the_files_that_are_done():
    assert time_left(1200, 8, 72, 4).split()[2:-1] == ["2", "h", "40", "min"]
    assert time_left(1200, 3, 72, 4) == time_left(1200, 72, 72, 4) == ""
