"""The hook, in real processes of the cpu environment."""

import hashlib
import json
import os
import re
import sys
import time
from pathlib import Path

import pytest

from support import toy
from support.processes import dsprebuild, run, start, without_toolchain
from support.scripts import BUILDERS_ONLY

LOAD = BUILDERS_ONLY + "from deepspeed.ops.op_builder import CPUAdamBuilder; op = CPUAdamBuilder().load()\n"

# The rest of the program runs in sixteen processes, which share the cost of importing torch.
SIXTEEN = """
import os, sys, torch
if all(os.fork() for _ in range(16)):
    sys.exit(any([os.wait()[1] for _ in range(16)]))
"""


@pytest.fixture
def python(cpu_env, cpu_cache, monkeypatch):
    monkeypatch.setenv("DSPREBUILD_CACHE", str(cpu_cache))
    return cpu_env / "bin/python"


def test_other_programs_get_two_tiny_modules_and_no_generic_names(python, tmp_path):
    (tmp_path / "op_builder").mkdir()
    (tmp_path / "op_builder/builder.py").write_text("class OpBuilder:\n    def jit_load(self): return 'theirs'")
    program = """
import importlib.util, sys
print(sorted(name for name in sys.modules if "prebuild" in name))
print(importlib.util.find_spec("prebuild"), importlib.util.find_spec("cache_server"))
from op_builder.builder import OpBuilder
print(OpBuilder().jit_load())
"""
    assert run(python, "-c", program, cwd=tmp_path).stdout == "['dsprebuild', 'dsprebuild.hook']\nNone None\ntheirs\n"


def test_sixteen_processes_unpack_once_although_one_is_killed_midway(python, tmp_path):
    """The victim holds the store's lock and a half-written draft when the others arrive."""
    record = f"""
import os, sys, time
def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith("files/cpu_adam.so"):
        os.mkdir(f"{tmp_path}/unpacking-{{os.getpid()}}")
        time.sleep(float(sys.argv[1]))
    if event == "open" and str(arguments[0]).endswith("/.lock"):
        os.makedirs(f"{tmp_path}/arrived-{{os.getpid()}}", exist_ok=True)
sys.addaudithook(watch)
"""

    def wait_for(pattern, number):
        deadline = time.monotonic() + 400
        while len(list(tmp_path.glob(pattern))) < number:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with start(python, "-c", record + LOAD, 600) as victim:
        try:
            wait_for("unpacking-*", 1)
            ranks = start(python, "-c", SIXTEEN + record + LOAD + "os.write(1, f'{op.__file__}\\n'.encode())", 0)
            wait_for("arrived-*", 17)
        finally:
            victim.kill()
    output, errors = ranks.communicate()
    file, *_ = files = output.splitlines(keepends=True)
    assert (ranks.returncode, files) == (0, [file] * 16), errors
    assert run(python, "-c", record + LOAD + "print(op.__file__)", 0).stdout == file
    assert len(list(tmp_path.glob("unpacking-*"))) == 2


def test_a_warm_load_takes_no_lock_network_subprocess_or_write(python):
    run(python, "-c", LOAD)
    program = f"""
import os, sys, torch
seen = []
def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event.startswith(("socket.", "subprocess.", "fcntl.", "os.mkdir", "os.rename", "os.fork")):
        seen.append((event, arguments))
sys.addaudithook(watch)
{LOAD}
print(seen, "cpu_adam" in sys.modules, [name for name in sys.modules if name.startswith("dsprebuild.builder")])
"""
    process = run(python, "-B", "-c", program, variables={"DSPREBUILD_CACHE": "http://127.0.0.1:9"})
    assert process.stdout == "[] False []\n"
    assert "dsprebuild" not in process.stderr


def test_a_prebuilt_op_counts_as_compatible_and_runs_with_no_compiler_or_libaio(python, cpu_env, tmp_path):
    program = """
import deepspeed, deepspeed.env_report
from deepspeed.ops.op_builder import AsyncIOBuilder
print(AsyncIOBuilder().is_compatible(), deepspeed.ops.__compatible_ops__["async_io"])
deepspeed.env_report.op_report()
AsyncIOBuilder().load().aio_handle()
print(*{line for line in open("/proc/self/maps") if "libaio" in line})
"""
    output = run(*without_toolchain(cpu_env), python, "-c", program).stdout
    assert "True True\n" in output
    assert re.search(r"async_io .*prebuilt.*OKAY", output)
    assert set(re.findall(r"(/\S+)/v1/\S+/libaio\S*", output)) == {str(tmp_path / "store")}
    assert "/usr/lib" not in output


def test_loads_and_misses_are_logged_when_asked(python, tmp_path):
    variables = {"DSPREBUILD_LOG": "info", "DSPREBUILD_AUDIT_LOG": tmp_path / "logs/audit.jsonl", "RANK": 3}
    program = LOAD + "from deepspeed.ops.op_builder import CCLCommBuilder; CCLCommBuilder().load()"
    process = run(python, "-c", program, variables=variables, status=1)
    load, miss = map(json.loads, (tmp_path / "logs/audit.jsonl").read_text().splitlines())
    assert (load["event"], load["op"], load["rank"], load["format"]) == ("load", "cpu_adam", "3", 1)
    assert (load["source"], load["sha256"]) == ("store", hashlib.sha256(Path(load["file"]).read_bytes()).hexdigest())
    assert (miss["event"], miss["op"]) == ("miss", "deepspeed_ccl_comm")
    assert re.search(f"cpu_adam {load['artifact']} .* {load['file']}", process.stderr)


@pytest.mark.parametrize("variable", ["DSPREBUILD_ON_MISS=jit", "DSPREBUILD_DISABLE=1"])
def test_stock_behaviour_is_one_setting_away(toy_env, tmp_path, variable):
    if "DISABLE" in variable:
        dsprebuild("build", "--python", toy_env, "--ops", toy.OP, "--cpu", "v3")
    program = f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer, op.__file__)"
    variables = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    output = run("env", variable, toy_env / "bin/python", "-c", program, variables=variables).stdout
    assert output.endswith(f"42 {tmp_path}/jit/{toy.OP}/{toy.OP}.so\n")


def test_a_broken_setting_fails_the_load_but_not_the_import(python):
    program = (
        BUILDERS_ONLY
        + "from deepspeed.ops.op_builder import CPUAdamBuilder as B; print(B().is_compatible()); B().load()"
    )
    process = run(python, "-c", program, variables={"DSPREBUILD_ON_MISS": "jti"}, status=1)
    assert process.stdout == "True\n"
    assert "DSPREBUILD_ON_MISS: 'on_miss' cannot be 'jti'" in process.stderr


def test_another_projects_builder_is_left_to_deepspeed(python):
    program = """
from deepspeed.ops.op_builder import CPUAdamBuilder
class Custom(CPUAdamBuilder):
    def is_compatible(self, verbose=False): return False
Custom().load()
"""
    assert "Unable to JIT load" in run(python, "-c", BUILDERS_ONLY + program, status=1).stderr
