"""Running compilers, and what a build does when they or it are killed, or when torch changes under it."""

import os
import signal
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from dsprebuild.builder import compile
from dsprebuild.builder.build_folder import BuildFolder
from dsprebuild.builder.cuda.nvcc import thread_flags
from dsprebuild.builder.package.compile import StepRunner
from dsprebuild.builder.toolchain import Toolchain
from dsprebuild.builder.workshop import Workshop
from dsprebuild.errors import BuildError
from dsprebuild.model.request import BuildRequest
from dsprebuild.node.finding import environment_at
from dsprebuild.providers.package.steps import Step
from released import stand_in
from support.artifacts import STACK, listed_in, make_artifact, make_wheel, open_cache, settings, stand_in_environment
from support.processes import start

# Its compiler has a child of its own, as gcc has, which holds a pipe open for as long as it lives.
ENDLESS_BUILD = """
import functools, pathlib, signal
from dsprebuild.builder.compile import compile_each, run_compiler
signal.signal(signal.SIGTERM, signal.default_int_handler)
command = ["/bin/sh", "-c", "/bin/sleep 3600 > pipe & wait"]
compile_each([("a.c", functools.partial(run_compiler, command, ".", {}, pathlib.Path("log")))] * 2, 1)
"""


def test_a_compiler_that_hangs_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(compile, "_LOOK_SECONDS", 0.2)
    monkeypatch.setattr(compile, "_SILENT_LOOKS", 1)
    (tmp_path / "build.ninja").write_text("rule make\n  command = /bin/sleep 600\nbuild op.o: make\n")
    graph = SimpleNamespace(write=lambda jobs: "build.ninja", folder=tmp_path, scratch=".", edges={})
    with pytest.raises(BuildError, match="no compiler had finished"):
        compile.compile_all(graph, tmp_path / "log", 1, {})


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_compiler_outlives_a_build(ending, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with start(sys.executable, "-c", ENDLESS_BUILD, cwd=tmp_path) as build, (tmp_path / "pipe").open() as pipe:
        build.send_signal(ending)
        assert pipe.read() == ""


@pytest.mark.parametrize(("kills", "lost"), [(2, 0), (9, 1)])
def test_a_file_whose_compiler_is_killed_is_tried_again_with_fewer_jobs(kills, lost, host_compiler, tmp_path):
    killer = f'echo >> tries; [ "$(wc -l < tries)" -gt {kills} ] || kill -9 $$; exec "$@"'
    (tmp_path / "killer").write_text(killer)
    steps = []
    for name, flags in [("small.c", []), ("large.c", ["-wrapper", "/bin/sh,killer"])]:
        (tmp_path / name).write_text("int number;\n")
        words = [*flags, "-c", name]
        steps.append(
            Step.parse({"tool": "gcc", "words": words, "inputs": {}, "folder": str(tmp_path), "variables": {}})
        )
    folder = BuildFolder(tmp_path / "build", STACK)
    runner = StepRunner(stand_in_environment(tmp_path / "env"), Toolchain(host_compiler, None), folder, tmp_path, None)
    with folder.occupied(), pytest.raises(BuildError) if lost else nullcontext():
        runner.compile(steps, jobs=4)
    assert runner.missing(steps) == steps[2 - lost :]


def test_a_killed_part_of_nvcc_counts_as_a_killed_compiler(tmp_path):
    nvcc = ["/bin/sh", "-c", """echo "nvcc error   : 'cicc' died due to signal 9 (Kill signal)"; exit 9"""]
    with pytest.raises(BuildError, match=compile.KILLED):
        compile.run_compiler(nvcc, "/", {}, tmp_path / "log")


def test_nothing_is_published_or_kept_if_torch_changes_during_a_build(tmp_path):
    (tmp_path / "none").mkdir()
    environment = environment_at(stand_in.make_environment(tmp_path / "env", tmp_path / "none"))
    own = settings(cache=tmp_path / "cache", build_dir=tmp_path / "build")
    workshop = Workshop(environment, BuildRequest(), own, "package")
    (before, wheel), (after, next_wheel) = (make_wheel(tmp_path, make_artifact(op=op)) for op in ("one", "two"))
    with pytest.raises(BuildError), workshop.occupied():
        workshop.publish(before.artifact, wheel)
        (workshop.folder.objects / "kernel.o").touch()
        (environment.torch / "lib/libc10.so").write_bytes(stand_in.library(b"upgraded".ljust(20)))
        workshop.publish(after.artifact, next_wheel)
    assert (listed_in(open_cache(tmp_path / "cache")), list(workshop.folder.objects.iterdir())) == ([before], [])
    with pytest.raises(BuildError), workshop.occupied():
        raise AssertionError("It has begun to compile.")


@pytest.mark.parametrize(
    ("nvcc", "spare_jobs", "cuda_units", "expected"),
    [
        ((12, 4), 1, 1, ("--threads=2",)),
        ((12, 4), 9, 4, ("--threads=3",)),
        ((12, 4), 3, 4, ()),
        ((12, 4), 0, 1, ()),
        ((12, 4), -5, 2, ()),
        ((11, 2), 3, 1, ("--threads=4",)),
        ((11, 1), 3, 1, ()),
    ],
)
def test_an_nvcc_that_has_threads_gets_an_equal_share_of_the_spare_jobs(nvcc, spare_jobs, cuda_units, expected):
    assert thread_flags(nvcc, spare_jobs, cuda_units) == expected
