"""Real extensions, from `build --record` to a job that has no compiler."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

import lab
from support import toy
from support.extensions import hardware, told, write_project
from support.processes import DSPREBUILD, dsprebuild, dsprebuild_json, run, torchrun, without_toolchain
from support.scripts import BUILDERS_ONLY

STRICT = {"DSPREBUILD_ON_EXTENSION_MISS": "error"}
EVERY_KIND = """
import subprocess
if sys.argv[1:]:
    sys.exit(inline(no_implicit_headers=True).answer)
first = module()
is_kept, second = module() is first, module(1, ["-march=native"])
in_child = subprocess.run([sys.executable, __file__, "child"]).returncode
tell(first.answer, second.answer, second.__spec__.name, is_kept, library().twice(4), in_child)
"""


def record(script, python, *flags, **options):
    process = dsprebuild("build", *flags, "--json", "--record", "--", python, script, **options)
    return json.loads(process.stdout), process.stderr


def test_what_was_recorded_is_served_elsewhere_until_a_header_is_edited(torch_env, tmp_path):
    expected = [42, 43, "Toy_v1", True, 8, 142]
    script, python = write_project(tmp_path / "project", EVERY_KIND), torch_env() / "bin/python"
    report, output = record(script, python, "--cpu", "v2,v3", "--toolchain", "managed")
    assert told(output) == expected and report["status"] == 0
    built = [(each["op"].split("_")[1], hardware(each)) for each in report["published"]]
    anywhere = [(name, "any hardware") for name in ("inline", "toy", "toy")]
    assert sorted(built) == sorted([*anywhere, ("toy", "x86-64-v2"), ("toy", "x86-64-v3")])

    other = torch_env("another env")
    script = write_project(tmp_path / "it's elsewhere", EVERY_KIND)
    node = {**STRICT, "DSPREBUILD_STORE": tmp_path / "another store"}
    job = [*without_toolchain(other), other / "bin/python", script]
    process = run(*job, variables=node)
    assert (told(process.stdout), process.stderr) == (expected, "")
    assert not list(tmp_path.glob("jit/**/*.so"))

    (script.parent / "shared/base.h").write_text("#define BASE 50\n")
    error = run(*job, variables=node, status=1).stderr
    assert "/shared/base.h differs" in error
    assert "--record -- COMMAND\n" in error

    lookups = dsprebuild_json("fetch", "--python", other, "--store", tmp_path / "prolog")["ops"]
    assert len(lookups) == 4 and len(list(tmp_path.glob("prolog/v2/*/*/*/*.so"))) == 4


def test_a_command_that_fails_later_keeps_what_was_built(cpu_env, tmp_path):
    script = write_project(tmp_path / "project", "module(); sys.exit(3)")
    process = dsprebuild("build", "--record", "--", cpu_env / "bin/python", script, status=1)
    assert "--ops" not in process.stderr  # `--record` does not take that flag.
    assert "status 3" in process.stderr and "kept: 1" in process.stderr
    assert len(dsprebuild_json("list")["artifacts"]) == 1


@pytest.mark.matrix
def test_an_unsigned_extension_is_refused_and_its_command_cures_it(cpu_env, tmp_path):
    job = [cpu_env / "bin/python", write_project(tmp_path / "project", "tell(module().answer)")]
    dsprebuild("build", "--record", "--", *job)
    dsprebuild("keygen", key := tmp_path / "key")
    node = {**STRICT, "DSPREBUILD_TRUSTED_KEYS": f"{key}.pub", "DSPREBUILD_BUILDER_PYTHON": sys.executable}
    error = run(*job, variables=node, status=1).stderr
    assert "UntrustedError" in error and "it is not signed" in error
    command = next(line for line in error.splitlines() if " --record -- " in line)
    command = command.replace("COMMAND", shlex.join(map(str, job)))
    assert told(run("sh", "-c", command, variables={**node, "DSPREBUILD_SIGNING_KEY": key}).stdout) == [42]


def test_what_only_the_systems_compiler_would_see_is_left_to_torch_by_the_managed_one(cpu_env, tmp_path):
    script = write_project(tmp_path / "project", "tell(module().answer)")
    (script.parent / "shared/base.h").write_text(
        "#if __has_include(<zlib.h>)\n#define BASE 1\n#else\n#define BASE 0\n#endif"
    )
    path = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
    report, output = record(script, cpu_env / "bin/python", "--toolchain", "managed", variables=path, status=1)
    assert told(output) == [3] and not report["published"]
    assert "/usr/include/zlib.h" in report["failed"][0]["reason"]


OVERLOADS = """
#include <ATen/ATen.h>
#include <torch/library.h>
template <typename T> T relu(const T& x) { return x; }
double distance() { return abs(0.25f - 1.0f); }
at::Tensor clamped(const at::Tensor& x) { return relu(x); }
TORCH_LIBRARY(overloads, m) { m.def("distance", &distance); m.def("clamped", &clamped); }
"""


@pytest.mark.matrix
def test_an_extension_sees_all_of_torchs_overloads(cpu_env, tmp_path):
    job = """
    cpp_extension.load("overloads", [f"{here}/overloads.cpp"], is_python_module=False)
    tell(torch.ops.overloads.distance(), torch.ops.overloads.clamped(torch.tensor(-1.0)).item())
    """
    script, python = write_project(tmp_path / "project", job), cpu_env / "bin/python"
    (script.parent / "overloads.cpp").write_text(OVERLOADS)
    served = told(record(script, python, variables=STRICT)[1])
    stock = run(python, script, variables={"DSPREBUILD_DISABLE": 1, "PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}).stdout
    assert served == told(stock) == [0.75, 0.0]


@pytest.mark.matrix
def test_what_torch_has_compiled_is_not_loaded_again_once_it_is_recorded(cpu_env, tmp_path):
    job = f"""
    import subprocess, time
    first = module()
    if not sys.argv[1:]:
        subprocess.run([*{DSPREBUILD!r}, "build", "--record", "--", sys.executable, __file__, "again"], check=True)
        time.monotonic = lambda clock=time.monotonic: clock() + 100  # The cache's list is read again.
        tell(first.__file__ == module().__file__)
    """
    script, path = write_project(tmp_path / "project", job), {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
    assert told(run(cpu_env / "bin/python", script, variables=path).stdout) == [True]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--record"], "needs a command"),
        (["9.0"], "unexpected extra argument"),
        (["--ops", "cpu_adam", "--record", "--", "true"], "--ops does not go with"),
        (["--dry-run", "--record", "--", "true"], "--dry-run does not go with"),
        (["--record", "--", "/no/such/program"], "names no program"),
        (["--arch", "8.0", "--record", "--", "true"], "CPU-only"),
    ],
)
def test_a_wrong_use_is_refused_before_anything_runs(arguments, words, cpu_env):
    if "--arch" in arguments and "+cpu" not in str(list(lab.site_packages(cpu_env).glob("torch-*"))):
        arguments, words = ["--arch", "banana", "--record", "--", "true"], "banana"
    assert words in dsprebuild("build", "--python", cpu_env, *arguments, status=2).stderr


def test_recording_needs_the_hook_and_a_command_that_loads_something(cpu_base, cpu_env):
    refusal = dsprebuild("build", "--record", "--", cpu_base / "bin/python", "-V", status=2).stderr
    assert "not installed" in refusal
    assert "loaded no extension" in dsprebuild("build", "--record", "--", cpu_env / "bin/python", "-V", status=1).stderr


def test_a_process_that_loads_no_extension_imports_only_the_patch(cpu_env):
    program = "import sys, torch.utils.cpp_extension; print(*sorted(m for m in sys.modules if 'dsprebuild' in m))"
    imported = run(cpu_env / "bin/python", "-c", program).stdout.replace("dsprebuild.", "").split()
    assert imported == [
        "dsprebuild",
        "hook",
        "hook.patching",
        "providers",
        "providers.extension",
        "providers.extension.patch",
    ]


@pytest.mark.matrix
def test_a_miss_is_compiled_under_another_name_and_its_command_cures_it(torch_env, tmp_path):
    prefix = torch_env()
    path = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}  # It has ninja.
    record(write_project(tmp_path / "project", "module()"), prefix / "bin/python")
    script = write_project(
        tmp_path / "project", "one, two = module(), module(1); tell(one.answer, two.answer, two.__file__)"
    )
    process = run(prefix / "bin/python", script, variables=path)
    assert told(process.stdout) == [42, 43, str(tmp_path / "jit/Toy/Toy_v1.so")] and process.stderr == ""

    job = [*without_toolchain(prefix), *torchrun(prefix, script=script)]
    error = run(*job, status=1).stderr
    command = next(line for line in error.splitlines() if " --record -- " in line)
    run("sh", "-c", command.replace("COMMAND", shlex.join(map(str, torchrun(prefix, script=script)))), variables=path)
    assert run(*job).stdout.count("told: [42, 43") == 2


@pytest.mark.matrix
def test_one_rank_builds_a_miss_for_all(torch_env, tmp_path):
    prefix, script = torch_env(), write_project(tmp_path / "project", "tell(module().answer)")
    variables = {"DSPREBUILD_ON_EXTENSION_MISS": "build", "DSPREBUILD_BUILDER_PYTHON": sys.executable}
    process = run(*torchrun(prefix, script=script), variables=variables)
    assert process.stdout.count("told: [42]") == 2 and process.stderr.count("Building it once") == 1


@pytest.mark.matrix
def test_a_standalone_program_is_left_to_torch_and_a_broken_source_is_reported(torch_env, tmp_path):
    job = """
    open(f"{here}/main.cpp", "w").write("int main() { return 7; }")
    program = cpp_extension.load("program", [f"{here}/main.cpp"], is_python_module=False, is_standalone=True)
    tell(os.system(program) >> 8)
    try:
        module("oops")
    except RuntimeError:
        pass
    """
    script, path = write_project(tmp_path / "project", job), {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
    report, output = record(script, torch_env() / "bin/python", status=1, variables=path)
    assert told(output) == [7] and "program cannot" in output and "a standalone" in output
    assert "oops" in report["failed"][0]["reason"] and not report["published"]


@pytest.mark.matrix
def test_operators_named_after_their_extension_get_the_names_that_torch_gives(torch_env, tmp_path):
    job = """
    text = open(f"{here}/src/library.cpp").read()
    text = text.replace("TORCH_LIBRARY(toy_library", "EXPANDED_LIBRARY(TORCH_EXTENSION_NAME")
    for factor in "2332":
        source = "#define EXPANDED_LIBRARY(name, m) TORCH_LIBRARY(name, m)" + text.replace("2 *", f"{factor} *")
        cpp_extension.load_inline("named", source, is_python_module=False, no_implicit_headers=True)
    tell(torch.ops.named.twice(1), torch.ops.named_v1.twice(1), torch.ops.named_v2.twice(1))
    """
    script, prefix = write_project(tmp_path / "project", job), torch_env()
    assert len(record(script, prefix / "bin/python")[0]["published"]) == 3
    assert told(run(*without_toolchain(prefix), prefix / "bin/python", script, variables=STRICT).stdout) == [2, 3, 2]


@pytest.mark.matrix
def test_installed_wheels_serve_with_no_cache(torch_env, tmp_path):
    script, prefix = write_project(tmp_path / "project", "tell(module().answer)"), torch_env()
    install = shlex.split(record(script, prefix / "bin/python")[0]["install"])
    lab.install(prefix, "--index-url", install[3], "--no-deps", install[-1])
    node = {"DSPREBUILD_CACHE": None, "HOME": tmp_path / "home", "DSPREBUILD_STORE": tmp_path / "empty"}
    assert told(run(*without_toolchain(prefix), prefix / "bin/python", script, variables=node).stdout) == [42]


@pytest.mark.parametrize(
    "variables",
    [
        {"DSPREBUILD_CACHE": "http://127.0.0.1:9", "DSPREBUILD_TIMEOUT": 1},
        pytest.param({"DSPREBUILD_CACHE": "gopher://127.0.0.1/ops"}, marks=pytest.mark.matrix),
        pytest.param({"DSPREBUILD_ON_MISS": "banana"}, marks=pytest.mark.matrix),
    ],
)
def test_a_fault_of_ours_is_told_once_and_torch_compiles(variables, cpu_env, tmp_path):
    job = 'cpp_extension._jit_compile = lambda *_, **__: "compiled"; tell(module(), module(1))'
    process = run(cpu_env / "bin/python", write_project(tmp_path / "project", job), variables=variables)
    faults = [line for line in process.stderr.splitlines() if line.startswith("dsprebuild: ") and "Waiting" not in line]
    assert told(process.stdout) == ["compiled"] * 2 and len(faults) == 1
    assert not list(tmp_path.glob("store/v*/*/*"))


@pytest.mark.matrix
def test_deepspeeds_ops_are_recorded_as_its_own_and_never_taken_for_extensions(toy_env, tmp_path):
    job = [toy_env / "bin/python", "-c", f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer, op.__file__)"]
    compiling = {**STRICT, "DSPREBUILD_ON_MISS": "jit", "PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}
    assert f"42 {tmp_path}/jit/" in run(*job, variables=compiling).stdout
    assert f"42 {tmp_path}/store/v1/" in dsprebuild("build", "--record", "--", *job).stdout
    assert not (tmp_path / "cache/v2").exists()


def test_doctor_checks_an_environment_without_deepspeed(torch_env):
    findings = dsprebuild_json("doctor", "--python", torch_env())["findings"]
    assert "active, with on_extension_miss = jit" in str(findings)


def test_an_extension_is_compiled_file_by_file_with_torchs_own_headers(cpu_env, tmp_path):
    script = write_project(tmp_path / "project", "tell(module(sources=['one.cpp', 'two.cpp']).answer)")
    # The builder would join two such files of DeepSpeed's, and give them a torch/nn.h of its own. `#if 0` saves time.
    text = "#if 0\n#include <torch/extension.h>\n#endif\n#if __INCLUDE_LEVEL__\n#error joined\n#endif\n"
    for name in ("one.cpp", "two.cpp"):
        (script.parent / "src" / name).write_text(text)
    report, output = record(script, cpu_env / "bin/python", variables=STRICT)
    assert told(output) == [42] and len(report["published"]) == 1
    log = Path(re.search(r"Log: (.*)", output)[1]).read_text()
    compiles = [words for words in map(shlex.split, log.splitlines()) if "-c" in words]
    assert sorted(Path(words[words.index("-c") + 1]).name for words in compiles) == ["module.cpp", "one.cpp", "two.cpp"]
    folders = {word[2:] for words in compiles for word in words if word.startswith("-I")}
    assert folders == {str(script.parent / "include")}
    assert not any("-include" in words for words in compiles)
