"""Real Tritons get their C modules with no compiler. The driver is a stand-in, so no GPU code runs."""

import functools
import re
import shutil

import pytest

import lab
from dsprebuild.providers.triton.serving import SEAMS
from support import driver
from support.extensions import hardware, told
from support.processes import dsprebuild, dsprebuild_json, run, without_toolchain
from support.scripts import PRETENDED_GPU

A100 = PRETENDED_GPU.replace('sys.modules["triton"] = None\n', "")
USES_THE_HELPER = f"""{A100}
import json, triton
is_second = triton.__version__ < "3"
utils = sys.modules["triton.runtime.driver"].CudaUtils() if is_second else triton.runtime.driver.active.utils
print("told:", json.dumps([utils.get_device_properties(0)["multiprocessor_count"]]))
"""
# This is what Triton does for each signature as it first launches a kernel.
MAKES_A_LAUNCHER = f"""{USES_THE_HELPER}
from collections import defaultdict
signature = {{0: "*fp32", 1: sys.argv[1]}}
if is_second:
    import importlib.util
    from triton.compiler.make_launcher import make_stub
    ids = [defaultdict(tuple)] * (triton.__version__ >= "2.2")
    spec = importlib.util.spec_from_file_location("__triton_launcher", make_stub("kernel", signature, {{}}, *ids))
    assert importlib.util.module_from_spec(spec).launch
else:
    class Metadata:
        tensordesc_meta, cluster_dims, instrumentation_mode = None, (1, 1, 1), ""
        __getattr__ = lambda self, name: 0
    source = types.SimpleNamespace(signature=signature, constants={{}})
    assert triton.runtime.driver.active.launcher_cls(source, Metadata()).launch
"""


def node_with_a_driver(prefix, folder, header=None):
    """The variables for an A100 whose driver has every function of Triton's cuda.h, and 108 as every attribute."""
    variables = driver.gpus(folder, 80)
    header = header or next((lab.site_packages(prefix) / "triton").glob("*/*/include/cuda.h"))
    names = set(re.findall(r"\bcu[A-Z]\w+", header.read_text())) - {"cuDeviceGetAttribute"}
    source = "".join(f"int {name}() {{ return 0; }}\n" for name in names)
    source += "int cuDeviceGetAttribute(int* value) { *value = 108; return 0; }\n"
    library = variables["LD_LIBRARY_PATH"] / "libcuda.so.1"
    lab.run("gcc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", library, input=source, text=True)
    return variables


def check_triton(prefix, tmp_path, *, has_launchers, header=None):
    python, node = prefix / "bin/python", node_with_a_driver(prefix, tmp_path, header)
    [helper] = dsprebuild_json("build", "--python", prefix)["published"]
    assert (helper["op"], hardware(helper), helper["checks"]) == (
        "triton_helper",
        "any hardware",
        ["audited", "loaded"],
    )
    if has_launchers:
        dsprebuild("build", "--record", "--", python, "-c", MAKES_A_LAUNCHER, "i32", variables=node)

    node |= {"HOME": "/proc/no-home", "TRITON_CACHE_DIR": None, "DSPREBUILD_STORE": tmp_path / "node"}
    job = [*without_toolchain(prefix), python, "-c", MAKES_A_LAUNCHER]
    assert told(run(*job, "i32", variables=node).stdout) == [108]
    assert len(list(tmp_path.glob("node/v2/*/*/*/*.so"))) == 1 + has_launchers
    return job, node


def test_the_helper_and_a_recorded_launcher_need_no_compiler_and_no_home(env_from, tmp_path):
    prefix = env_from(lab.environment("cu124"), "env", without=["deepspeed"])
    job, node = check_triton(prefix, tmp_path, has_launchers=True)
    error = run(*job, "i64", variables=node | {"TRITON_CACHE_DIR": tmp_path / "triton"}, status=1).stderr
    assert "No prebuilt triton_launcher_" in error and " --record -- " in error and "C compiler" in error

    (tmp_path / "cuda.h").write_text("#error the job's own header")
    own = "from triton.backends import backends; backends['nvidia'].driver.__init__.__globals__['include_dir'][:0] = "
    job = [prefix / "bin/python", "-c", f"{own}[{str(tmp_path)!r}]\n{USES_THE_HELPER}"]
    assert "own header" in run(*job, variables=node | {"TRITON_CACHE_DIR": tmp_path / "triton"}, status=1).stderr


@pytest.mark.matrix
def test_a_triton_without_cuda_h_as_conda_forges_takes_the_toolkits(env_from, tmp_path):
    base = lab.environment("cu124")
    prefix = env_from(base, "env", without=["deepspeed", "triton"])
    original, copy = (lab.site_packages(each) / "triton" for each in (base, prefix))
    run("cp", "-rs", original, copy)
    (copy / "backends/nvidia/include/cuda.h").unlink()
    check_triton(prefix, tmp_path, has_launchers=True, header=original / "backends/nvidia/include/cuda.h")


@pytest.mark.matrix
def test_a_job_with_a_build_function_of_its_own_is_left_to_it(env_from, tmp_path):
    prefix = env_from(lab.environment("cu130"), "env", without=["deepspeed"])
    _, node = check_triton(prefix, tmp_path, has_launchers=False)
    program = f"import os, triton; triton.knobs.build.impl = lambda *_: os._exit(7)\n{USES_THE_HELPER}"
    job = run(prefix / "bin/python", "-c", program, variables=node | {"TRITON_CACHE_DIR": tmp_path}, status=None)
    assert job.returncode == 7


def test_a_release_with_other_arguments_compiles_for_itself():
    def compile_module_from_src(text, module):
        return f"{module} from {text}"

    call = functools.partial(compile_module_from_src, "int x;", "cuda_utils")
    assert SEAMS["compile_module_from_src"](call, None) == "cuda_utils from int x;"


def test_the_helper_is_in_the_default_set_of_a_cuda_torch_alone():
    def planned(*flags):
        report = dsprebuild_json("status", "--python", lab.environment("cu124"), *flags, "--ops", "all", status=1)
        return [each["op"] for each in report["ops"]]

    assert "triton_helper" in planned("--arch", "8.0") and "triton_helper" not in planned("--accelerator", "cpu")


@pytest.mark.matrix
@pytest.mark.parametrize("release", ["2.1.0", "2.3.1", "3.0.0", "3.3.1", "3.4.0", "3.6.0", "3.7.0", "3.9.0"])
def test_every_layout_of_triton(release, env_from, tmp_path):
    base = lab.environment("cu124" if release < "3.8" else "gpu-host")  # Later ones have no wheel for Python 3.10.
    prefix = env_from(base, "env", without=["deepspeed", "triton"])
    lab.install(prefix, "--no-deps", "--no-cache", f"triton=={release}")
    try:
        check_triton(prefix, tmp_path, has_launchers=release < "3.7")
    finally:
        shutil.rmtree(prefix)  # Each takes up to 700 MB.


@pytest.mark.matrix
def test_deepspeed_is_imported_with_torch_2_6_on_an_a100_once_fix_has_read_the_log(env_from, tmp_path):
    prefix = env_from(lab.environment("torch26"), "env")
    node = node_with_a_driver(prefix, tmp_path) | {"DS_ACCELERATOR": "cuda"}
    job = [*without_toolchain(prefix), prefix / "bin/python", "-c"]
    (log := tmp_path / "job.out").write_text(run(*job, f"{A100}import deepspeed", variables=node, status=1).stderr)
    assert "Failed to find C compiler" in log.read_text() and "triton_matmul_kernel" in log.read_text()

    dsprebuild("fix", "--log", log, "--python", prefix, "--ops", "triton_helper", "--arch", "A100", "--yes")
    node |= {"DSPREBUILD_CACHE": None, "HOME": tmp_path / "home", "DSPREBUILD_LOG": "info"}
    assert "loaded triton_helper" in run(*job, f"{A100}import deepspeed", variables=node).stderr
    assert not list(tmp_path.glob("triton/**/*.so"))
