"""The hook in odd processes, and what it leaves behind in a job."""

import json

import pytest

import lab
from support import driver
from support.faults import faulty_server
from support.processes import dsprebuild, run
from support.scripts import BUILDERS_ONLY
from support.server import serving

IMPORT = BUILDERS_ONLY + "from deepspeed.ops.op_builder import CPUAdamBuilder as Builder\n"
LOAD = IMPORT + "print(Builder().load().__name__)\n"
LOADED = "dsprebuild_ops.cpu_adam\n"
NO_JIT = "import torch.utils.cpp_extension as jit; jit.load = lambda **_: sys.exit(print('compiling'))\n"
NO_JIT = f"import sys; {NO_JIT}{IMPORT}Builder.is_compatible = lambda *_: True\n"


@pytest.fixture
def python(cpu_env, cpu_cache, monkeypatch):
    monkeypatch.setenv("DSPREBUILD_CACHE", str(cpu_cache))
    return cpu_env / "bin/python"


def test_a_load_leaves_no_connection_thread_or_lock(python, cpu_cache):
    program = f"""{IMPORT}
import os, threading
def held():
    return len(os.listdir("/proc/self/fd")), threading.active_count()
before = held()
assert Builder().is_compatible() and Builder().load()
print(held() == before)
"""
    with serving(cpu_cache) as url:
        assert run(python, "-c", program, variables={"DSPREBUILD_CACHE": url}).stdout.endswith("True\n")


def test_a_warm_load_imports_only_the_warm_path(python):
    program = f"""{LOAD}
import json
ours = {{name: module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "dsprebuild"}}
print(json.dumps({{name: len(open(file).readlines()) for name, file in ours.items()}}))
"""
    dsprebuild("fetch", "--python", python)
    lines = json.loads(run(python, "-c", program).stdout.splitlines()[-1])
    folders = {name.split(".")[1] for name in lines if "." in name}
    assert "load" in folders and folders.isdisjoint({"cache", "resolver", "misses", "builder"})
    assert len(lines) <= 48 and sum(lines.values()) <= 4800


def test_a_child_that_is_forked_during_a_download_loads_too(python, cpu_cache):
    program = f"""{IMPORT}
import os, signal, threading
parent, downloading, forked = os.getpid(), threading.Event(), threading.Event()
def hold_up(event, arguments):
    if event == "open" and str(arguments[0]).endswith("files/cpu_adam.so") and os.getpid() == parent:
        downloading.set()
        forked.wait()
sys.addaudithook(hold_up)
(thread := threading.Thread(target=Builder().load)).start()
downloading.wait()
if not os.fork():
    signal.alarm(120)
    print(Builder().load().__name__, flush=True)
    os._exit(0)
forked.set()
thread.join()
os.wait()
"""
    with faulty_server(cpu_cache) as server:
        assert run(python, "-c", program, variables={"DSPREBUILD_CACHE": server.url}).stdout.endswith(LOADED)


def test_a_foreign_exception_becomes_one_of_ours_or_the_jit(python):
    program = f"import sys; sys.modules['urllib3'] = None\n{NO_JIT}Builder().load()"
    variables = {"DSPREBUILD_CACHE": "http://127.0.0.1:9"}
    last = run(python, "-c", program, variables=variables, status=1).stderr.splitlines()[-1]
    assert last.startswith("dsprebuild.errors.DsprebuildError") and "DSPREBUILD_DISABLE=1" in last
    process = run(python, "-c", program, variables=variables | {"DSPREBUILD_ON_MISS": "jit"})
    assert process.stdout.endswith("compiling\n") and "ModuleNotFoundError" in process.stderr


def test_a_job_with_no_standard_error_and_a_build_backend_loads(python):
    program = f"import setuptools.build_meta, sys\n{IMPORT}sys.stderr.close()\nprint(Builder().load().__name__)"
    assert run(python, "-c", program, variables={"DSPREBUILD_LOG": "info"}).stdout.endswith(LOADED)


def test_deepspeeds_own_setup_keeps_the_real_builder(python, tmp_path):
    (tmp_path / "op_builder").mkdir()
    (tmp_path / "setup.py").write_text(f"{IMPORT}print(hasattr(Builder.jit_load, '__wrapped__'))")
    program = "from setuptools import build_meta; build_meta.get_requires_for_build_wheel()"
    assert run(python, "-c", program, cwd=tmp_path).stdout.endswith("False\n")


def test_a_torch_that_was_replaced_after_its_import_is_refused(python):
    program = f"import torch; torch.version.__version__ = '2.12.0'\n{LOAD}"
    assert "runs torch 2.12.0" in run(python, "-c", program, status=1).stderr


def test_the_hook_steps_aside_where_build_would_refuse(python):
    program = f"""
from dsprebuild.providers.deepspeed.provider import DeepSpeed
DeepSpeed.version = "0.8.0"
{NO_JIT}Builder().load()
"""
    assert run(python, "-c", program).stdout.endswith("compiling\n")


def test_gpus_that_a_script_chooses_after_its_imports_count(python, tmp_path):
    program = """
import os
from dsprebuild.node.facts import Node
from dsprebuild.node.finding import find_environment
node = Node(find_environment())
print(*node.gpus)
os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES="1")
print(*node.gpus)
"""
    assert run(python, "-c", program, variables=driver.gpus(tmp_path, 75, 80)).stdout == "7.5 8.0\n8.0\n"


def test_a_hook_that_python_never_starts_is_not_called_active(cpu_env, cpu_cache, tmp_path):
    run(cpu_env / "bin/python", "-m", "venv", "--without-pip", tmp_path / "bare")
    options = {"variables": {"PYTHONPATH": lab.site_packages(cpu_env), "DSPREBUILD_CACHE": cpu_cache}}
    findings = dsprebuild("doctor", "--python", tmp_path / "bare", status=1, **options).stdout
    assert "not start" in findings and "hook: active" not in findings
    cure = findings.split("start your script with `")[1].partition("`")[0]
    assert run(tmp_path / "bare/bin/python", "-c", f"{cure}\n{LOAD}", **options).stdout.endswith(LOADED)
