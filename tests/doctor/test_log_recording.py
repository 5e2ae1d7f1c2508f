"""A failed compile of an extension or of Triton's C modules is answered with the command that prebuilds it."""

import io

import pytest

from dsprebuild.doctor.log import diagnose, render, to_json
from support.processes import dsprebuild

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
        ([IN_DEEPSPEED, frame("triton/compiler/compiler.py", "_init_handles"), NO_C], ""),
        ([IN_DEEPSPEED, frame("triton/compiler/make_launcher.py", "make_stub"), NO_C], ""),
    ],
)
def test_the_cure_is_to_record_the_job(lines, flags):
    diagnosis, command = of(*lines), f"dsprebuild build {flags}--record -- COMMAND"
    assert f"\n  {command}\n" in render(diagnosis) and "dsprebuild fix" not in render(diagnosis)
    assert (to_json(diagnosis)["command"], to_json(diagnosis)["record"]) == (None, command)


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
    assert "dsprebuild build --record -- COMMAND" in error and "nothing was changed" in error
