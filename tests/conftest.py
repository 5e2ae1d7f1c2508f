"""Real environments and real builds. The costly ones are made once for all of a run's workers."""

import gc
import os
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

import lab
from dsprebuild.builder.toolchain import managed_gcc, managed_glibc
from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.builder.toolchain.managed import managed_compiler
from dsprebuild.builder.toolchain.tools import host_compilers
from dsprebuild.messages import send_to
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from dsprebuild.node.finding import environment_at
from dsprebuild.versions import parse_version
from released import stand_in
from support import artifacts, toy
from support.processes import dsprebuild
from support.pure import needs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

pytest_plugins = ["support.pure"]

# The rest of the training set takes minutes to compile, so tests/matrix builds it.
_CPU_OPS = "async_io,cpu_adagrad,cpu_adam,deepspeed_shm_comm,pin_memory"
_RUN_FOLDER = "TESTS_RUN_FOLDER"  # Workers inherit this variable.


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        os.environ[_RUN_FOLDER] = folder = tempfile.mkdtemp(prefix="dsprebuild-tests-", dir="/var/tmp")
        os.chmod(folder, 0o755)
        config.add_cleanup(partial(shutil.rmtree, folder))


def pytest_itemcollected(item):
    if item.path.parent.name == "matrix":
        item.add_marker("matrix")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection of garbage goes through all the modules and tests again.


def _isolate(patch, folder):
    """Nothing of this machine's configuration reaches a test, and nothing of a test's stays behind."""
    for name in list(os.environ):
        if re.match(r"DSPREBUILD_(?!LAB)|AWS_|DS_|TORCH_|CUDA_(HOME|PATH)|CXX$|SLURM_|PYTHONDONTWRITEBYTECODE", name):
            patch.delenv(name)
    variables = {
        "DSPREBUILD_CACHE": folder / "cache",
        "DSPREBUILD_STORE": folder / "store",
        "DSPREBUILD_SITE_STORE": folder / "site-store",
        "DSPREBUILD_BUILD_DIR": lab.BUILD_DIR,
        "DSPREBUILD_CUDA_MIRROR": folder / "cuda-mirror",
        "XDG_CONFIG_HOME": folder / "config",
        "TORCH_EXTENSIONS_DIR": folder / "jit",
        "TRITON_CACHE_DIR": folder / "triton",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    }
    for name, value in variables.items():
        patch.setenv(name, str(value))


@pytest.fixture(scope="session", autouse=True)
def shared(worker_id):
    """A folder for what one worker's tests share. Every user can read it, unlike pytest's own."""
    folder = Path(os.environ[_RUN_FOLDER], worker_id)
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        _isolate(patch, folder)
        yield folder


@pytest.fixture(scope="session")
def once_a_run(shared):
    """`once_a_run(name, make)` is a folder that the first worker to ask has made with `make(folder)`."""
    return lambda name, make: lab.once(shared.parent / name, make)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path, request):
    """The cache is `tmp_path/cache`, the store `tmp_path/store`, and torch's JIT folder `tmp_path/jit`."""
    _isolate(monkeypatch, tmp_path)
    if "cpu_base" in request.fixturenames:
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # No test cuts the power, and each would take 5 ms.
    send_to(None)


@pytest.fixture
def as_root():
    needs("root")
    assert os.geteuid() == 0, "This test needs root."


@pytest.fixture(scope="session")
def host_compiler():
    needs("a compiler")
    return host_compilers()[0]


@pytest.fixture(scope="session")
def own_wheel(once_a_run):
    return next(once_a_run("dist", lab.build_wheel).glob("*.whl"))


@pytest.fixture(scope="session")
def own_packages(once_a_run, own_wheel):
    """The site-packages of dsprebuild's base install, which stand-in environments link to."""

    def make(prefix):
        lab.uv("venv", "--python", lab.interpreter(stand_in.PYTHON), prefix)
        lab.install(prefix, own_wheel)

    return lab.site_packages(once_a_run("base-install", make))


@pytest.fixture(scope="session")
def cpu_base():
    """The prefix of the lab's cpu environment. Its torch may be a CUDA build, so its tests get DS_ACCELERATOR=cpu."""
    return lab.environment("cpu")


@pytest.fixture(scope="session")
def cpu_env(once_a_run, cpu_base, own_wheel):
    """The prefix of the cpu environment, with dsprebuild's base install. Don't change it."""
    return once_a_run("cpu", lambda prefix: lab.install(lab.clone(cpu_base, prefix), own_wheel))


@pytest.fixture(scope="session")
def cpu_cache(once_a_run, cpu_base):
    """A directory cache with the real ops that jobs here load, for this host's CPU. Don't change it."""

    def make(folder):
        target = ["--python", cpu_base, "--accelerator", "cpu", "--cpu", level_name(cpu_level())]
        dsprebuild("build", *target, "--ops", _CPU_OPS, "--cache", folder / "cache")

    return once_a_run("cpu-ops", make) / "cache"


@pytest.fixture(scope="session")
def toolchains(cpu_base):
    """The lab's, with the compiler installed, for build folders to link to."""
    torch = parse_version(environment_at(cpu_base).torch_version)
    conda = Conda(artifacts.settings(build_dir=lab.BUILD_DIR))
    managed_compiler(conda, managed_gcc(()), managed_glibc(torch))
    return lab.BUILD_DIR / "toolchains"


@pytest.fixture
def toy_env(tmp_path, cpu_env, toolchains, monkeypatch):
    """A cpu environment of the test's own, with dsprebuild and the op of `support.toy`.

    It has its own build folder too, because builds that share one take turns.
    """
    (tmp_path / "toy-build").mkdir()
    (tmp_path / "toy-build/toolchains").symlink_to(toolchains)
    monkeypatch.setenv("DSPREBUILD_BUILD_DIR", str(tmp_path / "toy-build"))
    return toy.plant(lab.clone(cpu_env, tmp_path / "env", copy=["deepspeed"]))
