"""A failed compile of an extension or of Triton's C modules is answered with the command that prebuilds it."""

import io

import pytest

import lab
from dsprebuild.builder.toolchain.tools import toolkit_at
from dsprebuild.doctor.log.diagnosis import diagnose
from dsprebuild.doctor.log.report import render, to_json
from support.processes import dsprebuild, run

SITE = "/opt/venv/lib/python3.12/site-packages"
NO_C = "RuntimeError: Failed to find C compiler. Please specify via CC environment variable."
NO_NINJA = "RuntimeError: Ninja is required to load C++ extensions"


def of(*lines):
    return diagnose(io.BytesIO("\n".join(lines).encode()))


def frame(file, function):
    return f'  File "{SITE}/{file}", line 7, in {function}'


LOAD = frame("torch/utils/cpp_extension.py", "load")
IN_DEEPSPEED = frame("deepspeed/ops/transformer/inference/triton/triton_matmul_kernel.py", "<module>")


@pytest.mark.parametrize(
    ("lines", "flags"),
    [
        ([LOAD, NO_NINJA], ""),
        ([frame("torch/utils/cpp_extension.py", "load_inline"), "No such file or directory: 'ninja'"], ""),
        (["NVIDIA A100", "Building extension module rope...", "sh: nvcc: not found"], "--arch '8.0' "),
        ([frame("triton/runtime/build.py", "_build"), NO_C], ""),
        ([frame("triton/runtime/build.py", "_build"), "ld: cannot find -lcuda: No such file or directory"], ""),
        ([LOAD, "nvcc -gencode=arch=compute_100f,code=sm_100f", "sh: nvcc: not found"], "--arch '10.0f' "),
        ([IN_DEEPSPEED, frame("triton/compiler/compiler.py", "_init_handles"), NO_C], ""),
        ([IN_DEEPSPEED, frame("triton/compiler/make_launcher.py", "make_stub"), NO_C], ""),
    ],
)
def test_the_cure_is_to_record_the_job(lines, flags):
    diagnosis, command = of(*lines), f"dsprebuild build {flags}--record -- COMMAND"
    assert f"\n  {command}\n" in render(diagnosis) and "dsprebuild fix" not in render(diagnosis)
    assert (to_json(diagnosis)["command"], to_json(diagnosis)["record"]) == (None, command)


def test_the_offered_stub_gives_megatron_torchs_cuda_version_and_is_no_toolkit(tmp_path):
    prefix, asks = lab.environment("cu124"), frame("megatron/fused_kernels/__init__.py", "_get_cuda_bare_metal_version")
    report = render(diagnose(io.BytesIO(f"{asks}\nTypeError: unsupported operand".encode()), python=str(prefix)))
    commands = [line for line in report.splitlines() if "nvcc-stub" in line]
    job = run("sh", "-ec", "\n".join([*commands, '"$CUDA_HOME/bin/nvcc" -V']), variables={"HOME": tmp_path})
    assert job.stdout.split() == ["release", "12.4"]
    assert toolkit_at(tmp_path / "nvcc-stub/bin/nvcc") is None


def test_an_import_of_deepspeed_that_compiles_tritons_helper_is_cured_by_fix():
    diagnosis = of(IN_DEEPSPEED, frame("triton/backends/nvidia/driver.py", "compile_module_from_src"), NO_C)
    assert diagnosis.request.command() == "dsprebuild build --ops triton_helper --accelerator cuda"
    report = render(diagnosis)
    assert report.index("dsprebuild fix --log") < report.index("Up to Triton 3.6") < report.index("--record -- COMMAND")


@pytest.mark.parametrize(
    "lines",
    [
        ["No prebuilt extension_a_0123456789abcdef0123 fits this node.", "  dsprebuild build --record -- a -k s3cr3t"],
        ["dsprebuild.errors.UntrustedError: No.", "  dsprebuild build --record -- python -c '", "  k = s3cr3t'"],
        ["dsprebuild.errors.UnreachableError: No.", "+ python train.py --wandb s3cr3t"],
        ["dsprebuild.errors.DiskError: No.", "Command '['python', 's3cr3t']' returned non-zero exit status 1."],
        ["dsprebuild.errors.UsageError: No.", "job.sh: line 5: 812 Aborted (core dumped) python train.py s3cr3t"],
        ["Time to load cpu_adam op: 1 s", "job.sh: line 5: 812 Illegal instruction python train.py -k s3cr3t"],
        [f"[ERROR] ['python', {'1, ' * 2000}'-k', 's3cr3t'] exits with return code = -4"],
        ["CalledProcessError: Command '['python', '-k', 's3cr3t']' died with <Signals.SIGILL: 4>."],
        [
            "Time to load cpu_adam op: 1 s",
            "bash: line 5: 812 Illegal instruction     (core dumped) python train.py -k s3cr3t",
        ],
    ],
)
def test_a_jobs_command_line_is_not_quoted(lines):
    diagnosis = of(*lines)
    assert diagnosis.causes[0].text and "s3cr3t" not in render(diagnosis) + str(to_json(diagnosis))


@pytest.mark.parametrize("command", ["dsprebuild build --ops cpu_adam", "pip install dsprebuild-cpu-adam@x"])
def test_the_command_in_a_log_is_never_the_advice(command):
    miss = "dsprebuild.errors.MissError: No prebuilt cpu_adam fits this node.\n  why:   none"
    diagnosis = of(miss, "Build it once:", f"  {command} $(touch marker); echo hi")
    assert diagnosis.causes[0].rest == ("why:   none",) and diagnosis.request.ops.names == ("cpu_adam",)
    assert "marker" not in render(diagnosis) and "\n  dsprebuild fix --log FILE\n" in render(diagnosis)


@pytest.mark.parametrize(
    "lines",
    [
        [frame("torch/utils/cpp_extension.py", "build_extensions"), NO_NINJA],
        [LOAD, "-D__HIP_PLATFORM_AMD__", NO_NINJA],
    ],
)
def test_what_recording_cannot_cure_gets_no_command(lines):
    assert "dsprebuild build" not in render(of(*lines))


def test_fix_names_the_command_and_changes_nothing(tmp_path):
    (log := tmp_path / "job.out").write_text(f"{LOAD}\n{NO_NINJA}\n")
    error = dsprebuild("fix", "--log", log, "--yes", status=1).stderr
    assert "dsprebuild build --record -- COMMAND" in error and list(tmp_path.iterdir()) == [log]
