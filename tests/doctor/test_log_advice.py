"""A command is printed only where it works, and every other failure gets its reason and its plain fix."""

import io
import re
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dsprebuild.builder.targets import check_request
from dsprebuild.doctor.log.culprit import Culprit
from dsprebuild.doctor.log.diagnosis import diagnose
from dsprebuild.doctor.log.report import render, to_json
from dsprebuild.model.support import OLDEST_PYTHON, OLDEST_TORCH, Versions
from dsprebuild.providers.catalog import require_support
from dsprebuild.versions import dotted
from support.artifacts import STACK, stand_in_environment, with_stack

LOGS = Path(__file__).parent / "logs"
NO_NINJA = "RuntimeError: Unable to JIT load the cpu_lion op due to ninja not being installed."
NO_TOOLKIT = "MissingCUDAException: CUDA_HOME does not exist, unable to compile CUDA op(s)"
NO_KERNEL = "no kernel image is available for execution on the device"
SITE = "/opt/venv/lib/python3.12/site-packages"
OLD_PYTHON = f"3.{OLDEST_PYTHON[1] - 1}"


def of(*lines):
    return diagnose(io.BytesIO("\n".join(lines).encode()))


def frame(file, function):
    return f'  File "{file}", line 7, in {function}'


def commands(diagnosis):
    return re.findall(r"dsprebuild (?:build|fix).*", render(diagnosis))


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (frame(r"C:\conda\lib\site-packages\deepspeed\x.py", "f"), "not Windows"),
        (frame(r"C:\Users\a\AppData\Local\Temp\pip-install-1\deepspeed_2\setup.py", "f"), "not Windows"),
        ("dlopen(/x/_C.cpython-311-darwin.so)", "not macOS"),
        ("torch version .................... 2.4.1+rocm6.1", "not ROCm"),
        ("Setting ds_accelerator to cuda\nc++ -D__HIP_PLATFORM_AMD__=1 -c a.cpp", "not ROCm"),
        ("Setting ds_accelerator to cpu\nSetting ds_accelerator to xpu (override)", "not the xpu accelerator"),
        ("-I/usr/include/powerpc64le-linux-gnu", "not powerpc64le"),
        (frame(f"/usr/lib/python{OLD_PYTHON}/dist-packages/torch/x.py", "f"), f"to Python {dotted(OLDEST_PYTHON)}"),
        ("PyTorch version: 1.8.1", f"to torch {dotted(OLDEST_TORCH)}"),
        (f"/torch_extensions/py3{OLDEST_PYTHON[1]}_cu111/", f"to torch {dotted(OLDEST_TORCH)}"),
        ("[Rank 0] DeepSpeed info: version=0.8.3, git-hash=unknown", "DeepSpeed 0.8.3 is too old. Upgrade"),
        ("Setting ds_accelerator to cuda\ntorch 1.12.1+cu102", "torch's build for CUDA 11"),
        ("torch 2.5.1+cu124 on an NVIDIA B200", "Use a torch that was built with such a CUDA"),
    ],
)
def test_an_unsupported_stack_gets_the_reason_and_the_plain_fix(line, reason):
    diagnosis = of(line, NO_NINJA)
    assert (diagnosis.request, commands(diagnosis), to_json(diagnosis)["command"]) == (None, [], None)
    assert reason in str(diagnosis.obstacle) in render(diagnosis) and diagnosis.causes[0].fix in render(diagnosis)


@pytest.mark.parametrize(
    "line",
    [
        "LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu:/usr/lib/aarch64-linux-gnu:/opt/rocm/lib",
        "PATH=/mnt/c/Users/a/AppData/Local/Temp:/mnt/c/Python/Lib/site-packages",
        "vector-quantize-pytorch 1.6.30 requires torch==1.8.0",
        frame("/usr/lib/python3.6/subprocess.py", "run"),
        "torch hip version ................ None",
    ],
)
def test_a_mere_mention_of_another_stack_withholds_nothing(line):
    assert of(line, NO_NINJA).request.command() == "dsprebuild build --ops cpu_lion"


@pytest.mark.parametrize("log", sorted(LOGS.glob("*.log")), ids=lambda log: log.stem)
def test_fixes_on_windows_name_no_tool_of_linux(log):
    diagnosis = of("LINK : fatal error LNK1104: cannot open file", log.read_text(encoding="utf-8"))
    assert not re.search(r"\b(gcc|apt|dnf)\b", diagnosis.causes[0].fix)
    assert commands(diagnosis) == []


@pytest.mark.parametrize("log", sorted(LOGS.glob("*.log")), ids=lambda log: log.stem)
def test_fixes_on_rocm_name_nothing_of_cuda(log):
    text = re.sub(r"py311_cu124|compiled with 12.4", "compiled with 6.2", log.read_text(encoding="utf-8"))
    diagnosis = of("/opt/rocm/bin/hipcc -DUSE_ROCM=1", text)
    assert diagnosis.versions.accelerator == "rocm" and commands(diagnosis) == []
    assert not re.search("(?i)cuda|nvcc", diagnosis.causes[0].fix)


@pytest.mark.parametrize("line", ["/opt/conda/bin/aarch64-conda-linux-gnu-c++ -c a.cpp", "GPU 0: NVIDIA GH200 480GB"])
def test_an_arm_log_gets_a_command_to_run_there(line):
    diagnosis = of(line, NO_NINJA)
    assert diagnosis.versions.machine == "aarch64" and len(commands(diagnosis)) == 1
    assert "aarch64" in render(diagnosis)


def test_the_stack_is_read_from_ds_report():
    diagnosis = of(
        "Setting ds_accelerator to cuda (auto detect)",
        "torch version .................... 2.3.1",
        "torch cuda version ............... 12.1",
        f"{SITE}/torch/lib/libshm.cpython-312-x86_64-linux-gnu.so",
        NO_NINJA,
    )
    assert diagnosis.versions == Versions("", "x86_64", "cuda", (3, 12), "2.3.1", (12, 1))
    assert diagnosis.request.accelerator == "cuda"


@pytest.mark.parametrize(
    ("lines", "flags"),
    [
        (["torch 2.0.1+cu117", "NVIDIA L40S", "Tesla T4"], "--arch '7.5;8.6'"),
        (["torch 2.3.0+cu118", "arch=compute_90a,code=sm_90a"], "--arch '9.0'"),
        (["Setting ds_accelerator to cpu", "NVIDIA A100"], "--accelerator cpu"),
        (["Setting ds_accelerator to cpu", "Setting ds_accelerator to cuda"], "--accelerator cuda"),
        (["Setting ds_accelerator to cuda", "torch 2.1.0+cpu", "NVIDIA A100"], "--accelerator cpu"),
    ],
)
def test_the_request_has_hardware_that_this_torch_builds_for(lines, flags):
    assert of(*lines, NO_NINJA).request.command() == f"dsprebuild build --ops cpu_lion {flags}"


@pytest.mark.parametrize(
    ("file", "function", "ops"),
    [
        ("ops/lamb/fused_lamb.py", "__init__", ("fused_lamb",)),
        ("ops/lamb/fused_lamb.py", "<module>", ()),
        ("__init__.py", "init_inference", ("transformer_inference",)),
    ],
)
def test_a_traceback_implies_the_op(file, function, ops):
    assert of(frame(f"{SITE}/deepspeed/{file}", function), NO_TOOLKIT).request.ops.names == ops


@pytest.mark.parametrize(
    "lines",
    [
        [frame(f"{SITE}/torch/_inductor/cpp_builder.py", "run"), "a.cpp:1:9: fatal error: Python.h: No such file"],
        [f"RuntimeError: CUDA error: {NO_KERNEL}"],
        ["Time to load fused_adam op: 1 seconds", f"Error {NO_KERNEL} at line 81 in file /src/csrc/ops.cu"],
        ["Illegal instruction (core dumped)"],
    ],
)
def test_another_projects_failure_gets_no_command(lines):
    diagnosis = of(*lines)
    assert (diagnosis.request, commands(diagnosis)) == (None, [])
    assert diagnosis.obstacle and diagnosis.culprit is not Culprit.DEEPSPEED
    assert "torch_extensions" not in diagnosis.causes[0].fix


def test_deepspeeds_own_call_of_torchs_loader_gets_a_command():
    frames = frame(f"{SITE}/deepspeed/ops/op_builder/builder.py", "jit_load"), frame("utils/cpp_extension.py", "load")
    assert commands(of(*frames, "No such file or directory: 'ninja'")) == ["dsprebuild fix --log FILE"]


@pytest.mark.parametrize(
    ("line", "install"),
    [
        ("Failed to build `deepspeed==0.16.2`", "DS_ACCELERATOR=cpu DS_BUILD_OPS=0 uv pip install deepspeed==0.16.2"),
        ("ERROR: Failed building wheel for deepspeed", "DS_ACCELERATOR=cpu DS_BUILD_OPS=0 pip install deepspeed"),
        (
            "Using cached deepspeed-0.13.1.tar.gz\n" + frame("/tmp/pip-install-x/deepspeed_5f/setup.py", "<module>"),
            "CUDA_VISIBLE_DEVICES= DS_BUILD_OPS=0 pip install deepspeed==0.13.1",
        ),
    ],
)
def test_a_failed_install_is_cured_before_the_build(line, install):
    report = render(of(line, NO_TOOLKIT))
    assert report.index(f"  {install}\n") < report.index("dsprebuild fix")


@pytest.mark.parametrize(
    ("line", "environment"),
    [
        (frame(f"{SITE}/deepspeed/a.py", "f"), "/opt/venv"),
        ("[rank3]: " + frame("/srv/моя среда/lib64/python3.11/site-packages/torch/a.py", "f"), "/srv/моя среда"),
        ("c++ -I/opt/e/bin/../lib/python3.11/site-packages/torch/include -c a.cpp", "/opt/e"),
        (frame("/home/ada/.local/lib/python3.11/site-packages/deepspeed/a.py", "f"), None),
        (frame("/usr/local/lib/python3.11/dist-packages/deepspeed/a.py", "f"), None),
        (frame("/tmp/pip-build-env-1/overlay/lib/python3.11/site-packages/torch/a.py", "f"), None),
        (frame("/opt/$(reboot)/lib/python3.11/site-packages/torch/a.py", "f"), None),
        (frame("venv/lib/python3.11/site-packages/torch/a.py", "f"), None),
        (frame("/opt/tool/lib/python3.11/site-packages/click/a.py", "f"), None),
    ],
)
def test_the_environment_is_the_one_that_the_paths_name(line, environment):
    assert of(line, NO_NINJA).environment == (environment and Path(environment))


def test_the_one_command_names_every_log(tmp_path):
    Path(tmp_path, "my job.out").write_text("NVIDIA A100")
    Path(tmp_path, "job.err").write_text(NO_NINJA)
    with open(tmp_path / "my job.out", "rb") as out, open(tmp_path / "job.err", "rb") as err:
        diagnosis = diagnose(out, err)
    assert commands(diagnosis) == [f"dsprebuild fix --log '{tmp_path}/my job.out' --log {tmp_path}/job.err"]
    assert "--arch" not in render(diagnosis)


def test_it_asks_for_the_arch_only_where_there_may_be_a_gpu():
    assert "--arch" in render(of("torch 2.5.1+cu124", NO_NINJA))
    assert "--arch" not in render(of("torch 2.5.1+cpu", NO_NINJA))
    undetected = "[WARNING] Setting accelerator to CPU. If you have GPU or other accelerator, we were unable to"
    assert "--arch" not in render(of(undetected, NO_NINJA))
    assert "--arch" not in render(of(undetected, "Error building extension 'rope'"))
    assert "--arch" in render(of(undetected, "Setting ds_accelerator to cuda", NO_NINJA))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return stand_in_environment(tmp_path_factory.mktemp("env"))


def request_for(python, torch, build, release, machine, accelerator, archs):
    return of(
        f"DeepSpeed {release}, torch {torch}+{build}",
        f"Setting ds_accelerator to {accelerator}" if accelerator else "",
        f"/opt/e/lib/python3.{python}/site-packages/torch/_C.cpython-3{python}-{machine}-linux-gnu.so",
        *(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs),
        NO_NINJA,
    ).request


@pytest.mark.parametrize(
    ("versions", "archs"),
    [
        ((11, "2.5.1", "cu124", "0.15.4", "x86_64", "cuda", ["70", "80"]), ["7.0", "8.0"]),
        ((8, "1.12.1", "cu113", "0.9.2", "x86_64", "", ["80"]), ["8.0"]),
        ((13, "2.10.0", "cu130", "0.20.3", "aarch64", "cuda", ["90"]), ["9.0"]),
        ((12, "2.10.0", "cpu", "0.20.3", "x86_64", "cpu", []), []),
    ],
)
def test_a_supported_stack_gets_a_command(versions, archs):
    request = request_for(*versions)
    assert "cpu_lion" in request.ops.names and list(map(str, request.archs)) == archs


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    python=st.sampled_from([11, 12, 7, 8, 9, 10, 13]),
    torch=st.sampled_from(["2.5.1", "2.0.1", "2.10.0", "1.11.0", "1.12.1", "1.13.1"]),
    build=st.sampled_from(["cu124", "cu117", "cu118", "cu128", "cu130", "cu113", "cu102", "cpu", "rocm6.2"]),
    release=st.sampled_from(["0.15.4", "0.20.3", "0.9.2", "0.9.1"]),
    machine=st.sampled_from(["x86_64"] * 5 + ["aarch64"]),
    accelerator=st.sampled_from(["", "", "cuda", "cuda", "cpu", "npu"]),
    archs=st.lists(st.sampled_from(["80", "89", "70", "37", "87", "90", "90a", "100", "120", "121"]), max_size=2),
)
def test_build_accepts_every_command_that_is_printed(
    environment, python, torch, build, release, machine, accelerator, archs
):
    request = request_for(python, torch, build, release, machine, accelerator, archs)
    assume(request)
    cuda = f"{build[2:4]}.{build[4:]}" if build.startswith("cu") else ""
    stack = STACK._replace(python=f"cp3{python}", machine=machine, torch=f"{torch}+{build}", cuda=cuda)
    (environment.roots["deepspeed"] / "git_version_info_installed.py").write_text(f"version='{release}'")
    there = with_stack(environment, stack)._replace(foreign_accelerator="rocm" if "rocm" in build else "")
    # `build` chooses the accelerator so when the command names none.
    chosen = request.accelerator or accelerator or ("cuda" if request.archs else there.default_accelerator)
    require_support(there, chosen)
    check_request(there, request._replace(accelerator=chosen))
