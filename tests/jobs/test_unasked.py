"""What a job never gets unasked: a stop for another environment's sake, a long wait, or its command line in print."""

import pytest

from dsprebuild.node.finding import environment_at
from support.artifacts import open_cache, publish
from support.faults import faulty_server
from support.processes import dsprebuild, run
from support.scripts import BUILDERS_ONLY

COMPILE = f"""{BUILDERS_ONLY}
import sys, torch.utils.cpp_extension as jit
jit.load = lambda **_: sys.exit(print("compiling"))
from deepspeed.ops.op_builder import CPUAdamBuilder as Builder
Builder.is_compatible = lambda *_: True
Builder().load()
"""


@pytest.mark.parametrize("torch", ["the same", "another"])
def test_another_environments_builds_make_no_miss_fatal(cpu_env, tmp_path, torch):
    traits = {"stack": environment_at(cpu_env).stack("deepspeed")} if torch == "the same" else {}
    publish(open_cache(str(tmp_path / "data/dsprebuild/cache")), tmp_path, **traits)
    variables = {"DSPREBUILD_CACHE": None, "XDG_DATA_HOME": tmp_path / "data"}
    assert run(cpu_env / "bin/python", "-c", COMPILE, variables=variables).stdout.endswith("compiling\n")


def test_an_extensions_miss_keeps_the_command_line_to_itself(cpu_env, tmp_path):
    (tmp_path / "op.cpp").write_text("int answer;")
    (tmp_path / "job.py").write_text("from torch.utils.cpp_extension import load\nload('op', ['op.cpp'])")
    variables = {"DSPREBUILD_ON_EXTENSION_MISS": "error", "DSPREBUILD_AUDIT_LOG": tmp_path / "audit"}
    job = run(cpu_env / "bin/python", "job.py", "--hub_token", "s3cr3t", variables=variables, cwd=tmp_path, status=1)
    assert " --record -- COMMAND\n" in job.stderr
    assert not any("s3cr3t" in text for text in (job.stderr, (tmp_path / "audit").read_text()))


@pytest.mark.parametrize("words", [["--record", "--", "TOKEN=s3cr3t", "python"], ["--", "python a.py s3cr3t"]])
def test_a_command_that_cannot_be_recorded_is_not_repeated(words):
    process = dsprebuild("build", "--json", *words, status=2)
    assert "s3cr3t" not in process.stdout + process.stderr


SERVE = """
import sys
from dsprebuild.hook.activation import loader_for
from dsprebuild.model.selection import OpRequest
request = OpRequest("extension_op_0123456789abcdef0123", "cpu")
print(loader_for("extension").serve(request, lambda _: "served", lambda: sys.argv[1], {"name": "op"}))
"""


def test_a_cache_that_never_answers_is_asked_once_for_a_node(cpu_env, tmp_path):
    with faulty_server(tmp_path) as server:
        server.fail("silent", below="")
        for _ in range(2):
            job = run(cpu_env / "bin/python", "-c", SERVE, "compiled", variables={"DSPREBUILD_CACHE": server.url})
            assert (job.stdout, len(server.requests)) == ("compiled\n", 1)


def test_a_job_that_cannot_compile_asks_such_a_cache_again(cpu_env, tmp_path):
    with faulty_server(tmp_path) as server:
        server.fail("silent", below="", times=1)
        run(cpu_env / "bin/python", "-c", SERVE, variables={"DSPREBUILD_CACHE": server.url}, status=1)
        assert any(path.endswith("/extension_op_0123456789abcdef0123.json") for path, _ in server.requests)
