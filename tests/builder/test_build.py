"""Whole builds with real compilers, of an op that compiles in a second."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import lab
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.audit import audit
from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.builder.toolchain.managed import managed_compiler, managed_toolkit
from dsprebuild.errors import BuildError
from dsprebuild.model.cpu import level_name
from dsprebuild.model.manifest import BROKEN_CHECK
from dsprebuild.node.facts import Node, cpu_level
from support import toy
from support.artifacts import settings
from support.libraries import cuda_environment, library
from support.portability import assert_portable
from support.processes import DSPREBUILD, dsprebuild, dsprebuild_json, run, second_tries, start
from support.scripts import BUILDERS_ONLY


def arguments(prefix, *more):
    return ["build", "--python", prefix, "--ops", toy.OP, "--cpu", "v3", *more]


def answer(prefix, **options):
    return run(prefix / "bin/python", "-c", f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer)", **options)


def append(file, text):
    file.write_text(file.read_text() + text)


def test_the_life_of_an_op(toy_env, tmp_path):
    plan = dsprebuild(*arguments(toy_env, "--dry-run"))
    assert plan.stdout.split() == [toy.OP, "x86-64-v3", "compile"]
    assert "Toolchain:   g++ 12 (managed)" in plan.stderr
    assert not (tmp_path / "cache").exists()

    [first] = dsprebuild_json(*arguments(toy_env))["published"]
    assert first["checks"][:2] == ["audited", "loaded"]
    assert "Nothing to compile" in dsprebuild(*arguments(toy_env)).stdout

    append(toy.builder(toy_env), "\n# An upgrade that leaves the op's inputs and flags alone.\n")
    dsprebuild("status", "--python", toy_env, status=1)
    upgrade = dsprebuild_json(*arguments(toy_env))
    assert ([each["compiles"] for each in upgrade["planned"]], upgrade["log"]) == ([False], None)
    assert answer(toy_env).stdout == "42\n"

    toy.header(toy_env).write_text("#define ANSWER 43\n")
    assert "deepspeed/ops/csrc/includes/toy.h differs" in dsprebuild("status", "--python", toy_env, status=1).stdout
    dsprebuild(*arguments(toy_env))
    assert answer(toy_env).stdout == "43\n"


def test_a_failed_compile_shows_its_error_and_keeps_the_other_ops(toy_env):
    append(toy.source(toy_env), "#if __AVX512F__\n#error this op has no AVX-512 code\n#endif\n")
    process = dsprebuild(*arguments(toy_env, "--cpu", "v4", "--ops", "deepspeed_ccl_comm"), status=1)
    assert f"{toy.OP} (x86-64-v4) was not built: deepspeed/ops/csrc/toy.cpp:" in process.stderr
    assert "#error this op" in process.stderr
    assert re.search("Error: .*deepspeed_ccl_comm.*CCL_ROOT", process.stderr)
    assert "-isystem" not in process.stderr
    assert "Published 1 build" in process.stdout
    with open(process.stderr.split()[-1].rstrip(".")) as log:
        assert "-isystem" in log.read()


def test_what_a_shortcut_breaks_is_compiled_the_plain_way(toy_env, tmp_path):
    """With small stand-ins for torch's headers. a and b make one unit, and with c and d it is worth a precompile."""
    (tmp_path / "torch").mkdir()
    for name, text in {"extension": "#include <torch/nn.h>", "nn": "constexpr int layers = 7;", "types": ""}.items():
        (tmp_path / f"torch/{name}.h").write_text(f"#pragma once\n{text}\n")
    for name, text in {
        "b": '#include "bare.h"\nnamespace { int twin; }',
        "c": "#define APART",
        "d": "#define APART",
    }.items():
        toy.source(toy_env).with_name(f"{name}.cpp").write_text(f"#include <torch/extension.h>\n{text}\n")
    toy.source(toy_env).with_name("bare.h").write_text("struct Unguarded {};\n")
    append(toy.builder(toy_env), "\n    def sources(self): return [f'csrc/{name}.cpp' for name in ('toy', *'abcd')]\n")

    def build(code, **options):
        toy.source(toy_env).with_name("a.cpp").write_text(
            f'#include <torch/extension.h>\n#include "bare.h"\n{code} /* APART */\n'
        )
        shutil.rmtree(tmp_path / "build", ignore_errors=True)
        variables = {"CPATH": tmp_path, "DSPREBUILD_BUILD_DIR": tmp_path / "build"}
        report = dsprebuild_json(*arguments(toy_env, "--toolchain", "system"), variables=variables, **options)
        assert re.search(r"\.h\.gch(?s:.*)/unit.h", Path(report["log"]).read_text())
        return second_tries(report), report["failed"]

    assert build("int a = 42;") == (0, [])
    assert build("int a = layers;") == (1, [])
    assert build("namespace { int twin; }") == (1, [])
    assert "'typo'" in build("int a = layers + typo;", status=1)[1][0]["reason"]


def test_a_projects_own_build_py_is_not_imported(toy_env, tmp_path):
    (tmp_path / "build.py").write_text("raise SystemExit('the wrong build')")
    built = dsprebuild(*arguments(toy_env), cwd=tmp_path, variables={"PYTHONPATH": "."})
    assert "Published 1 build" in built.stdout


def test_it_says_when_jobs_would_not_get_what_was_built(cpu_base, cpu_cache):
    base, built = cpu_base, ["--ops", "cpu_adam", "--cpu", level_name(cpu_level())]
    said = dsprebuild("build", "--python", base, *built, "--cache", cpu_cache).stderr
    assert (
        "dsprebuild is not installed" in said
        and f"dsprebuild init --python {base}/bin/python --cache {cpu_cache}" in said
    )
    assert "dsprebuild is not installed" in dsprebuild("status", "--python", base, "--cache", cpu_cache).stderr


@pytest.mark.matrix
def test_a_rebuild_never_takes_a_revoked_id_and_an_untrusted_signer_is_warned(toy_env, tmp_path, monkeypatch):
    for name in ("old", "new"):
        dsprebuild("keygen", tmp_path / name)
    monkeypatch.setenv("DSPREBUILD_SIGNING_KEY", str(tmp_path / "new"))
    ids = []
    for _ in range(2):
        ids += [each["id"] for each in dsprebuild_json(*arguments(toy_env))["published"]]
        dsprebuild("revoke", ids[-1])
    for file in tmp_path.glob(f"cache/manifests/*/*/{ids[0]}*"):  # as in a mirror that never had the first
        file.unlink()
    dsprebuild("verify", "--repair")
    again = dsprebuild(*arguments(toy_env), variables={"DSPREBUILD_TRUSTED_KEYS": tmp_path / "old.pub"})
    assert "is not among trusted_keys" in again.stderr
    dsprebuild("status", "--python", toy_env)


def test_an_op_that_does_not_import_is_not_published(toy_env):
    append(toy.source(toy_env), "void absent(); void caller() { absent(); }\n")
    assert "undefined symbol: _Z6absentv" in dsprebuild(*arguments(toy_env), status=1).stderr
    dsprebuild("status", "--python", toy_env, status=1)


def test_an_optimizer_that_computes_wrongly_is_not_published(toy_env):
    functions = "lambda *arguments: None"
    patch = f'PyRun_String("{functions}", Py_eval_input, PyEval_GetGlobals(), nullptr)'
    added = "".join(
        f'PyModule_AddObject(module, "{name}", {patch});'
        for name in ("reflow_create_lion", "reflow_lion_update_state_halfgrad")
    )
    toy.source(toy_env).write_text(toy.source(toy_env).read_text().replace("return module;", added + "return module;"))
    assert "differs from the reference" in dsprebuild(*arguments(toy_env), status=1).stderr


def test_a_reference_check_that_breaks_is_told_from_one_that_does_not_apply(toy_env):
    """The toy has the name of an optimizer, and none of its functions."""
    built = dsprebuild(*arguments(toy_env))
    assert "AttributeError" in built.stderr and "reflow_create_lion" in built.stderr
    assert [each["proof"] for each in dsprebuild_json("list")["artifacts"]] == [f"loaded, not run; {BROKEN_CHECK}"]


def test_a_build_that_loses_a_training_op_for_a_curable_reason_fails(toy_env, tmp_path):
    """DeepSpeed calls all the other ops incompatible, which is no error. No op is asked for by name."""
    append(
        toy.builder(toy_env).parent.parent / "builder.py",
        f"\ndef only_toy(kind):\n    if getattr(kind, 'NAME', '') not in ('', '{toy.OP}'):\n"
        "        kind.is_compatible = lambda *_, **__: False\n"
        "OpBuilder.__init_subclass__ = classmethod(only_toy)\n",
    )
    command = ["build", "--python", toy_env, "--cpu", "v3", "--toolchain", "system"]
    variables = {"DSPREBUILD_BUILD_DIR": tmp_path / "build"}
    append(toy.builder(toy_env), "\n    def extra_ldflags(self):\n        return ['-labsent']\n")
    [error] = [
        line for line in dsprebuild(*command, variables=variables, status=1).stderr.splitlines() if "Error" in line
    ]
    assert toy.OP in error and "libabsent.so" in error
    toy.source(toy_env).unlink()
    refused = dsprebuild_json(*command, variables=variables, status=1)["refused"]
    assert [each["op"] for each in refused if each["is_error"]] == [toy.OP]


def test_an_op_is_checked_with_the_packages_of_a_moved_user_base(toy_env, tmp_path):
    site, user = lab.site_packages(toy_env), tmp_path / "user"
    (user / site.relative_to(toy_env)).mkdir(parents=True)
    for name in ("torch", "torchgen"):
        (site / name).rename(user / site.relative_to(toy_env) / name)
    config = toy_env / "pyvenv.cfg"  # A virtual environment has a user base only with this.
    config.write_text(config.read_text().replace("site-packages = false", "site-packages = true"))
    variables = {"PYTHONUSERBASE": user, "DSPREBUILD_BUILD_DIR": tmp_path / "build"}
    assert "Published 1 build" in dsprebuild(*arguments(toy_env, "--toolchain", "system"), variables=variables).stdout


def test_an_unknown_builder_is_refused(toy_env):
    base = toy.builder(toy_env).parent.parent / "builder.py"
    base.write_text(base.read_text().replace("def jit_load(self, verbose=True)", "def jit_load(self, options)"))
    assert "will not guess" in dsprebuild(*arguments(toy_env), status=2).stderr


@pytest.mark.matrix
def test_two_runs_at_once_both_succeed(toy_env, tmp_path):
    elsewhere = {"DSPREBUILD_BUILD_DIR": tmp_path / "another host"}
    command = [*DSPREBUILD, *arguments(toy_env, "--toolchain", "system")]
    runs = [start(*command, variables=elsewhere), start(*command, variables=elsewhere), start(*command)]
    outputs = [process.communicate() for process in runs]
    assert [process.returncode for process in runs] == [0, 0, 0], outputs
    assert len(list((tmp_path / "cache/manifests").rglob("*.json"))) == 1


@pytest.mark.parametrize(
    "flock", ["raise OSError(errno.ENOLCK, 'No locks available')", pytest.param("pass", marks=pytest.mark.matrix)]
)
def test_builds_that_no_lock_keeps_apart_both_succeed(toy_env, tmp_path, monkeypatch, flock):
    """One waits in its compiler while the other runs from start to end."""
    compiler, arrived, gate = tmp_path / "g++", tmp_path / "arrived", tmp_path / "gate"
    wait = f"touch {arrived}; while [ ! -e {gate} ]; do sleep .1; done"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *x86-64-v4*) {wait};; esac\nexec g++ "$@"')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("DSPREBUILD_BUILD_DIR", str(tmp_path / "build"))
    program = f"import errno, fcntl\ndef flock(*_): {flock}\nfcntl.flock = flock\n"
    program += "import runpy; runpy.run_module('dsprebuild', run_name='__main__')"
    command = [sys.executable, "-c", program, "build", "--python", toy_env, "--ops", toy.OP, "--toolchain", "system"]
    with start(*command, "--cpu", "v3,v4") as first:
        try:
            while not arrived.exists() and first.poll() is None:
                time.sleep(0.05)
            run(*command, "--cpu", "v3")
        finally:
            gate.touch()
        output = first.communicate()
    assert first.returncode == 0, output
    assert len(list((tmp_path / "cache/manifests").rglob("*.json"))) == 2
    assert not list(tmp_path.glob("build/*/runs/*"))


def test_a_source_that_changes_after_planning_is_not_published_under_its_old_digest(toy_env, tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(f"#!/bin/sh\necho '#define ANSWER 44' > {toy.header(toy_env)}\nexec g++ \"$@\"")
    compiler.chmod(0o755)
    process = dsprebuild(*arguments(toy_env, "--toolchain", "system"), variables={"CXX": compiler}, status=1)
    assert "toy.h changed" in process.stderr and not list(tmp_path.glob("cache/manifests/**/*.json"))


def as_on_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell makes its background jobs ignore it


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.matrix
def test_an_interrupted_build_keeps_what_was_finished(toy_env, tmp_path, monkeypatch, blow):
    compiler, gate = tmp_path / "g++", tmp_path / "gate"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *-shared*) while [ ! -e {gate} ]; do sleep .1; done;; esac\nexec g++ "$@"'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("DSPREBUILD_BUILD_DIR", str(tmp_path / "build"))
    command = arguments(toy_env, "--toolchain", "system")
    with start(*DSPREBUILD, *command, stdout=subprocess.DEVNULL, preexec_fn=as_on_a_terminal) as process:
        assert any("compile toy.cpp" in line for line in process.stderr)
        os.kill(process.pid, blow)
        assert "Traceback" not in process.stderr.read()
    gate.touch()
    again = dsprebuild(*command)
    assert "compile toy.cpp" not in again.stderr
    assert "Published 1 build" in again.stdout


def test_paths_with_spaces_quotes_and_other_alphabets(tmp_path, own_wheel, monkeypatch):
    home = tmp_path / "Zoë's ops $HOME 数据"
    prefix = toy.plant_cuda(lab.clone(lab.environment("cu124"), home / "env", copy=["deepspeed"]))
    lab.install(prefix, own_wheel)
    for name in ("BUILD_DIR", "CACHE", "STORE"):
        monkeypatch.setenv(f"DSPREBUILD_{name}", str(tmp_path / "Zoë 数据" / name))
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    (tmp_path / "Zoë 数据/BUILD_DIR/toolchains").mkdir(parents=True)
    conda = Conda(settings(build_dir=lab.BUILD_DIR))
    for tool in (managed_compiler(conda, 12, "2.17").path, managed_toolkit(conda, (12, 4)).nvcc):
        shutil.copytree(
            tool.parents[1], tmp_path / "Zoë 数据/BUILD_DIR/toolchains" / tool.parents[1].name, symlinks=True
        )
    report = dsprebuild_json("build", "--python", prefix, "--ops", toy.CUDA_OP, "--arch", "8.0 9.0a+PTX")
    [needs] = [each["requirements"] for each in report["published"]]
    assert (needs["cubins"], needs["ptx"], needs["ptx_cuda"]) == (["8.0", "9.0a"], ["9.0a"], "12.4")
    load = "from deepspeed.ops.op_builder import SpatialInferenceBuilder as B; print(B().load().answer)"
    assert run(prefix / "bin/python", "-c", BUILDERS_ONLY + load).stdout == "42\n"


def test_the_audit_refuses_what_was_not_planned(tmp_path):
    def binary(*flags, source="int f() { return 0; }"):
        lab.run("g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "op.so", *flags, input=source, text=True)
        return tmp_path / "op.so"

    host = Node(cuda_environment(tmp_path))
    with pytest.raises(BuildError, match="search path /opt/conda/lib"):
        audit(binary("-Wl,-rpath,/opt/conda/lib"), [], [], None, (), host, must_be_portable=False)
    with pytest.raises(BuildError, match=r"'8\.0' as planned"):
        audit(binary(), [], parse_archs("8.0"), None, (), host, must_be_portable=False)
    with pytest.raises(BuildError, match=r"libcudart\.so\.13.*libcudart\.so\.12"):
        stray = host.environment.torch.parent / "nvidia/cu13/lib/libcudart.so.13"
        audit(library(tmp_path / "op.so", stray), [], [], None, (), host, must_be_portable=False)
    modern = binary(source="#include <vector>\nstd::vector<long> f(long n) { return std::vector<long>(n); }")
    with pytest.raises(BuildError, match=r"GLIBCXX_3\.4\.29"):
        audit(modern, [], [], None, (), host, must_be_portable=True)


def test_real_ops_are_portable_and_proven(cpu_base, cpu_cache, tmp_path):
    report = dsprebuild_json("status", "--python", cpu_base, "--cache", cpu_cache)
    ops = {each["op"]: each["artifact"] for each in report["ops"]}
    for op in ("cpu_adagrad", "cpu_adam"):
        assert ops[op]["checks"] == ["audited", "loaded", "ran fp32", "ran bf16"]
    assert ops["async_io"]["checks"][-1] == "ran write and read"
    assert "libaio.so.1" not in ops["async_io"]["requirements"]["libraries"]
    assert_portable(cpu_cache, ops, tmp_path / "unpacked")
    assert "LESSER GENERAL PUBLIC LICENSE" in next(tmp_path.glob("unpacked/**/libaio.LICENSE")).read_text("utf-8")


@pytest.mark.matrix
def test_the_same_inputs_give_the_same_wheel_from_other_folders(cpu_cache, tmp_path):
    """The first was compiled with a precompiled header, beside other ops. This one is not."""
    [first] = cpu_cache.glob("wheels/*/dsprebuild_cpu_adagrad_*.whl")
    prefix = lab.clone(lab.environment("cpu"), tmp_path / "env", copy=["deepspeed"])
    (tmp_path / "build").mkdir()
    (tmp_path / "build/toolchains").symlink_to(lab.BUILD_DIR / "toolchains")
    level = first.name.split("_")[3]
    variables = {"DSPREBUILD_BUILD_DIR": tmp_path / "build", "TZ": "Asia/Tokyo"}
    dsprebuild("build", "--python", prefix, "--ops", "cpu_adagrad", "--cpu", level, variables=variables, umask=0o077)
    [second] = tmp_path.glob("cache/wheels/*/dsprebuild_cpu_adagrad_*.whl")
    assert (second.name, second.read_bytes()) == (first.name, first.read_bytes())
