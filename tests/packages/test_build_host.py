"""Nothing of the build host's CPU or GPU gets into a package's binary unseen."""

import ctypes
import json
import os
import sys

import pytest

from dsprebuild.builder.build_folder import BuildFolder
from dsprebuild.builder.package.compile import Objects, StepRunner
from dsprebuild.builder.package.scripts import recorder, run_setup
from dsprebuild.builder.toolchain import Toolchain
from dsprebuild.errors import BuildError
from dsprebuild.providers.package.steps import Step, cpu_level_of
from support import driver
from support.artifacts import STACK, stand_in_environment
from support.processes import run

# These are a setup.py's ways to ask for a GPU. The driver's own nvidia-smi and pynvml load its library as `ask` does.
ASKING = """
import ctypes, json, pathlib, runpy, subprocess, sys
runpy.run_path(sys.argv[1])["pretend_to_other_tools"]([8, 6], pathlib.Path(sys.argv[2]))
ask = "import ctypes; ctypes.CDLL('libnvidia-ml.so.1')"
commands = ["--query-gpu=compute_cap --format=csv", "--format=csv,noheader --query-gpu=compute_cap", "-L"]
answers = [subprocess.getstatusoutput(f"nvidia-smi {each}") for each in commands]
answers.append(subprocess.call([sys.executable, "-Sc", ask]))
try:
    exec(ask)
except OSError:
    print(json.dumps(answers))
"""


@pytest.fixture
def record(host_compiler, tmp_path):
    """A function that runs a setup.py's commands, and returns the step that makes `out`. $CC is the recorder."""
    (root := tmp_path / "root").mkdir()
    (root / "fast.c").write_text("int fast(void) { return 7; }\n")
    (root / "other.c").write_text("int other;\n")
    (root / "module.c").write_text("int fast(void); int answer(void) { return fast(); }\n")
    (root / recorder.SOURCES).write_text(f"{root}/module.c\n")
    (root / recorder.CPU_FLAGS).touch()
    real = host_compiler.c_compiler
    variables = {"REAL": real, "CC": f"{sys.executable} -IS {recorder.__file__} gcc {real} {root} -march=nehalem"}

    def record(commands):
        run("/bin/sh", "-ec", commands, cwd=root, variables=variables)
        return Step.parse(json.loads((root / "out").read_bytes()[len(recorder.MAGIC) :]))

    return record


@pytest.fixture
def build(record, host_compiler, tmp_path):
    """A function that builds a module which calls the code that some commands have made."""

    def build(commands, libraries):
        link = record(f"{commands}; $CC -fPIC -c module.c -o module.o; $CC -shared module.o {libraries} -o out")
        toolchain = Toolchain(host_compiler, None)
        runner = StepRunner(stand_in_environment(tmp_path / "env"), toolchain, folder, tmp_path / "root", None)
        runner.compile([step for step in link.walk() if step.source], jobs=1)
        return ctypes.CDLL(runner.link(link, Objects(runner))).answer(), cpu_level_of([link], 1)

    with (folder := BuildFolder(tmp_path / "build", STACK)).occupied():
        yield build


def test_a_library_that_came_through_the_recorder_is_linked_and_is_for_the_sites_cpu(build):
    assert build("$CC -march=native -c fast.c other.c; ar rc libfast.a fast.o other.o", "-L. -lfast") == (7, 2)


@pytest.mark.parametrize("linking", ["cp -r", "cp -rs", "ln -s"])
def test_a_library_of_an_installed_package_is_linked_also_through_links(linking, build, tmp_path):
    site = tmp_path / "env/site-packages"
    making = "mkdir -p ../store/lib; $REAL -c fast.c; ar rc ../store/lib/libfast.a fast.o; rm fast.o"
    installing = f"mkdir -p {site}; {linking} {tmp_path}/store {site}/fast"
    assert build(f"{making}; {installing}", f"-L{site}/fast/lib -lfast") == (7, None)


@pytest.mark.parametrize(
    ("archiving", "libraries", "refused"),
    [
        ("true", "fast.o", "fast.o"),
        ("$CC -c other.c; ar rc libfast.a other.o fast.o", "-L. -lfast", "libfast.a"),
        ("ar rcT libfast.a fast.o", "-Wl,libfast.a", "fast.o"),
        ("ar rc ../libfast.a fast.o; rm fast.o; export LIBRARY_PATH=..", "-lfast", "libfast.a"),
    ],
)
def test_code_that_another_compiler_made_is_not_linked(archiving, libraries, refused, build):
    with pytest.raises(BuildError) as caught:
        build(f"$REAL -march=native -c fast.c; {archiving}", libraries)
    assert refused in caught.value.cause and caught.value.fix


@pytest.mark.parametrize("naming", ["@outer", "--options-file outer", "-optf=outer"])
def test_a_cpu_that_a_file_of_flags_names_is_seen(naming, record):
    step = record(f"echo '-O2 @inner' > outer; echo -march=native > inner; $CC {naming} -c module.c -o out")
    assert step.flags == ["-O2", "-march=native", "-c", "module.c"]


def test_a_setup_py_is_told_the_sites_gpu_and_cannot_see_the_hosts(tmp_path):
    (programs := tmp_path / "bin").mkdir()
    variables = {**driver.gpus(tmp_path, 90), "PATH": f"{programs}:{os.defpath}"}
    printed = run(sys.executable, "-Sc", ASKING, run_setup.__file__, programs, variables=variables).stdout
    assert json.loads(printed) == [[0, "compute_cap\n8.6"], [0, "8.6"], [9, ""], 1]
