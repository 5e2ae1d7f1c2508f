"""The advice follows from whose code failed, and not from the mere presence of DeepSpeed."""

import io
import re

import pytest

import lab
from dsprebuild.doctor.log.culprit import Culprit
from dsprebuild.doctor.log.diagnosis import diagnose
from dsprebuild.doctor.log.installs import Package
from dsprebuild.doctor.log.ops import OPS
from dsprebuild.doctor.log.report import render, to_json
from dsprebuild.misses.advice import Advice
from dsprebuild.model.request import BuildRequest

SITE = "/data/envs/sft/lib/python3.12/site-packages"
IMPORTED = "[INFO] [comm.py:683:init_distributed] Setting ds_accelerator to cuda (auto detect)"
NO_NVCC = "FileNotFoundError: [Errno 2] No such file or directory: '/opt/cuda/bin/nvcc'"
NO_HOME = "MissingCUDAException: CUDA_HOME does not exist, unable to compile CUDA op(s)"
NO_NINJA = "RuntimeError: Ninja is required to load C++ extensions"
NO_KERNEL = "torch.AcceleratorError: CUDA error: no kernel image is available for execution on the device"
PIP_FAILED = "  error: subprocess-exited-with-error"

FRAMES = {
    "python": '  File "{}", line 40, in {}',
    "faulthandler": '  File "{}", line 40 in {}',
    "ipython": "File {}:40, in {}(self, verbose)",
    "colab": "{} in {}(self, verbose)",
    "colab-pasted": "[{}](https://localhost:8080/#) in {}(self, verbose)",
    "rich": "│ {}:40 in {}     │",
    "pytest": "{}:40: in {}",
}


def of(*lines):
    return diagnose(io.BytesIO("\n".join(lines).encode()))


def frame(file, function="run", style="python"):
    return FRAMES[style].format(file if file.startswith("/") else f"{SITE}/{file}", function)


LOADER = frame("deepspeed/ops/op_builder/builder.py", "jit_load")


def command_of(diagnosis):
    return diagnosis.request and diagnosis.request.command().removeprefix("dsprebuild ")


@pytest.mark.parametrize("style", FRAMES)
@pytest.mark.parametrize(
    ("file", "function", "error", "command"),
    [
        ("torch/utils/cpp_extension.py", "load_inline", NO_NINJA, "build --record -- COMMAND"),
        ("deepspeed/ops/lion/fused_lion.py", "__init__", NO_NINJA, "build --ops fused_lion"),
        ("flashinfer/jit/cpp_ext.py", "get_cuda_path", NO_NVCC, None),
    ],
)
def test_every_style_of_frame_gets_the_same_answer(style, file, function, error, command):
    diagnosis = of("deepspeed 0.16 is here", frame(file, function, style), error)
    assert diagnosis.conclusive and command_of(diagnosis) == command


@pytest.mark.parametrize(
    ("lines", "culprit"),
    [
        ([frame("flashinfer/jit/core.py"), "a.h:3:9: fatal error: curand.h: No such file"], Culprit.FLASHINFER),
        (["c++ -c /home/ada/.cache/flashinfer/90/a.cc", "sh: c++: not found"], Culprit.FLASHINFER),
        ([frame("deepspeed/runtime/engine.py"), frame("tilelang/contrib/nvcc.py"), NO_NVCC], Culprit.OTHER),
        (["FAILED: gemm/kernel.cuda.o", "sh: nvcc: not found"], Culprit.OTHER),
        ([frame("transformers/masking_utils.py"), NO_KERNEL], Culprit.OTHER),
        (["Fatal Python error: Illegal instruction", frame("polars/__init__.py")], Culprit.OTHER),
        (["> compiling dataset index builder ...", "No such file or directory: 'make'"], Culprit.OTHER),
        (["make: g++: No such file or directory", "Making C++ dataset helpers module failed, exiting."], Culprit.OTHER),
        ([frame("/home/ada/apex/setup.py", "<module>"), NO_NVCC], Culprit.PACKAGE),
    ],
)
def test_a_job_with_deepspeed_that_fails_elsewhere_gets_the_plain_fix_alone(lines, culprit):
    diagnosis = of(IMPORTED, *lines)
    assert (diagnosis.culprit, diagnosis.request) == (culprit, None)
    assert diagnosis.causes[0].fix in render(diagnosis) and "dsprebuild " not in render(diagnosis)


def test_a_bare_error_gets_a_command_only_in_a_log_of_deepspeeds():
    assert (of(NO_NVCC).culprit, of(NO_NVCC).request) == (Culprit.UNKNOWN, None)
    assert command_of(of(IMPORTED, NO_NVCC)) == "build --accelerator cuda"


@pytest.mark.parametrize(
    "line",
    ["Adam Optimizer #0 is created with AVX512 arithmetic capability.", "DeepSpeed Basic Optimizer = DeepSpeedCPUAdam"],
)
def test_a_crash_is_an_ops_if_the_job_had_made_one(line):
    assert command_of(of(line, "exits with return code = -4")) == "build --ops cpu_adam"


NO_CXX = "torch._inductor.exc.InductorError: InvalidCxxCompiler: No working C++ compiler found in torch._inductor"


@pytest.mark.parametrize(
    ("lines", "needs_compiler", "command"),
    [
        ([frame("deepspeed/runtime/engine.py"), NO_CXX], True, None),
        (["InductorError: PermissionError: [Errno 13] Permission denied: '/usr/bin/g++'"], True, None),
        ([NO_CXX, "sh: c++: not found", "Error building extension 'cpu_lion'"], True, "build --ops cpu_lion"),
        (["torch 2.8.0+rocm6.4", NO_CXX], False, None),
        (["CppCompileError: C++ compile error", "g++: fatal error: cannot execute 'cc1plus'"], False, None),
    ],
)
def test_torch_compile_is_offered_a_compiler_only_if_it_found_none(lines, needs_compiler, command):
    diagnosis = of(*lines)
    assert (diagnosis.needs_compiler, command_of(diagnosis)) == (needs_compiler, command)
    assert to_json(diagnosis)["command"] == ("dsprebuild fix --log FILE" if needs_compiler else None)
    assert ("dsprebuild fix" in render(diagnosis)) is needs_compiler


def test_what_no_build_cures_is_named_beside_the_command():
    diagnosis = of(LOADER, NO_NINJA, "KeyError: 'getpwuid(): uid not found: 77'")
    report = render(diagnosis)
    assert report.index("dsprebuild fix") < report.index(diagnosis.causes[1].fix) < report.index("without prebuilding")


@pytest.mark.parametrize(
    ("lines", "package"),
    [
        (
            [
                "Collecting einops==0.8.0",
                "  Downloading mamba_ssm-2.2.4.tar.gz (91 kB)",
                frame("/scratch/pip-install-k2_x/mamba-ssm_9f0c1d7e5b2a/setup.py", "<module>"),
            ],
            Package("mamba-ssm", "2.2.4", is_published=True),
        ),
        (
            ["Collecting deepspeed==0.16.2", "  x Failed to build `causal-conv1d==1.5.0.post8`"],
            Package("causal-conv1d", "1.5.0.post8", is_published=True),
        ),
        (["Processing /src/apex", "Building wheel for apex (pyproject.toml) ... error"], Package("apex")),
        (["Failed to build `grouped-gemm @ git+https://code.example/gg`"], Package("grouped-gemm")),
        (["Processing /src/kernels"], None),
    ],
)
def test_a_failed_install_of_another_package_names_it(lines, package):
    diagnosis = of(*lines, PIP_FAILED, NO_NVCC)
    assert (diagnosis.culprit, diagnosis.package, diagnosis.install) == (Culprit.PACKAGE, package, "")
    assert to_json(diagnosis)["package"] == (package and package.name)


@pytest.mark.parametrize(
    ("binary", "symbol", "package"),
    [
        ("selective_scan_cuda.cpython-312-x86_64-linux-gnu.so", "_ZN2at4_ops5zeros4callE", ("mamba-ssm", "", True)),
        ("vllm/_C.abi3.so", "_ZNK3c1011StorageImpl27throw_data_ptrEv", ("vllm", "", False)),
        ("torch/lib/libtorch_cuda.so", "ncclCommRegister", None),
        ("cv2/cv2.abi3.so", "ffi_type_pointer", None),
    ],
)
def test_a_binary_for_another_torch_names_its_package(binary, symbol, package):
    assert of(IMPORTED, f"ImportError: {SITE}/{binary}: undefined symbol: {symbol}").package == package


@pytest.mark.parametrize("op", OPS)
def test_the_builders_class_shows_the_op(op):
    assert of(f"    module = op_builder.{OPS[op].builder}Builder().load()", LOADER, NO_HOME).request.ops.names == (op,)


@pytest.mark.parametrize(
    ("file", "op"),
    [
        ("ops/fp_quantizer/quantize.py", "fp_quantizer"),
        ("inference/v2/kernels/core_ops/cuda_rms_norm/rms_norm_base.py", "inference_core_ops"),
        ("runtime/swap_tensor/partitioned_param_swapper.py", "async_io"),
    ],
)
def test_the_calling_file_shows_the_op_unless_it_is_only_imported(file, op):
    assert of(frame(f"deepspeed/{file}", "__init__"), LOADER, NO_HOME).request.ops.names == (op,)
    assert of(frame(f"deepspeed/{file}", "<module>"), LOADER, NO_HOME).request.ops.names == ()


def test_the_table_of_ops_agrees_with_deepspeeds_builders(cpu_base):
    pattern = r"""(?ms)^class (\w+)Builder\((?:(?!^class ).)*?^\s+NAME = ['"](\w+)['"]"""
    files = (lab.site_packages(cpu_base) / "deepspeed/ops/op_builder").glob("*.py")
    texts = [file.read_text() for file in files]
    builders = {op: (builder, text) for text in texts for builder, op in re.findall(pattern, text)}
    assert len(builders) > 15
    for op, (builder, text) in builders.items():
        oldest = re.findall(r"MIN_COMPUTE_CAPABILITY = ([1-9])", text)
        assert (OPS[op].builder, OPS[op].oldest_gpu) == (builder, f"{oldest[0]}.0" if oldest else "")


def test_a_gpu_that_is_too_old_is_told_the_oldest_arch():
    diagnosis = of("Unable to load evoformer_attn op due to no compute capabilities remaining after filtering")
    assert "7.0" in diagnosis.causes[0].fix


def test_an_op_that_loaded_is_not_taken_for_the_one_that_failed():
    assert of("Time to load cpu_adam op: 2 seconds", LOADER, NO_HOME).request.ops.names == ()


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["Obtaining file:///src/my%20fork", frame("/src/my fork/op_builder/builder.py")], "-e '/src/my fork'"),
        (["Processing /src/ds", frame("/src/ds/op_builder/builder.py")], "/src/ds"),
        (["Failed to build `deepspeed @ file:///src/ds`", frame("/src/ds/op_builder/builder.py")], "/src/ds"),
        (["Collecting git+https://code.example/ds", frame("/tmp/pip-req-build-a1/op_builder/builder.py")], "SOURCE"),
        (["Processing /src/DeepSpeed"], "SOURCE"),
        (["Obtaining file:///src/app", frame("/tmp/pip-install-a/deepspeed_77ab/op_builder/builder.py")], "deepspeed"),
        (["Failed to build `deepspeed==0.16.2`", frame("/c/sdists-v9/x/op_builder/builder.py")], "deepspeed==0.16.2"),
    ],
)
def test_deepspeed_is_installed_again_from_where_it_came(lines, words):
    diagnosis = of(*lines, PIP_FAILED, '  File "setup.py", line 3, in <module>', NO_HOME)
    assert diagnosis.install.endswith(f"pip install {words}") and command_of(diagnosis) == "build"


@pytest.mark.parametrize(
    "line",
    [
        f"ImportError: {SITE}/deepspeed/ops/aio/async_io_op.cpython-312-x86_64-linux-gnu.so: undefined symbol: _Z1f",
        f"version `GLIBC_2.38' not found (required by {SITE}/deepspeed/ops/adam/cpu_adam_op.cpython-312-x.so)",
        "RuntimeError: CUDA version mismatch! DeepSpeed ops were compiled and installed with a different version",
    ],
)
def test_an_op_that_is_compiled_in_has_to_go_first(line):
    diagnosis = of("DeepSpeed info: version=0.16.2,", line)
    assert diagnosis.install.endswith("--force-reinstall --no-deps --no-cache-dir deepspeed==0.16.2")
    assert render(diagnosis).index(diagnosis.install) < render(diagnosis).index("dsprebuild fix")


def test_a_failed_compile_in_deepspeeds_setup_is_a_failed_install():
    diagnosis = of("c++ -DTORCH_EXTENSION_NAME=cpu_lion_op -c a.cpp", "sh: c++: not found")
    assert diagnosis.install.endswith("pip install deepspeed") and command_of(diagnosis) == "build --ops cpu_lion"


def test_an_op_from_the_jit_needs_no_install():
    assert of("ImportError: /jit/cpu_adam/cpu_adam.so: undefined symbol: _Z1f").install == ""


@pytest.mark.parametrize(
    ("line", "is_supported"),
    [
        ("Successfully installed Jinja2-3.1.4 accelerate-0.20.3 deepspeed-0.7.7 ninja-1.11.1", False),
        (f"Requirement already satisfied: deepspeed in {SITE} (0.6.5)", False),
        (f"Requirement already satisfied: deepspeed>=0.6 in {SITE} (from trlx==0.7.0) (0.8.1)", False),
        (" + deepspeed==0.9.1", False),
        (f"Requirement already satisfied: hjson in {SITE} (from deepspeed) (0.3.1)", True),
        (f"Requirement already satisfied: deepspeed-kernels in {SITE} (0.0.1)", True),
        ("Successfully installed mup-deepspeed-0.1.0", True),
        ("DeepSpeed info: version=0.8.0,\nSuccessfully installed deepspeed-0.14.4", True),
    ],
)
def test_the_installers_lines_show_a_release_that_is_too_old(line, is_supported):
    assert bool(of(line, LOADER, NO_NINJA).request) is is_supported


BEGAN = "Using /jit/py312_cu126 as PyTorch extensions root..."
LOADED = f"{BEGAN}\nLoading extension module fused_adam...\nTime to load fused_adam op: 0.2 seconds"
KILLED = "slurmstepd: error: *** STEP 7.0 ON gpu03 CANCELLED AT 2026-02-01T03:00:00 ***"


@pytest.mark.parametrize(
    ("lines", "stalled_at"),
    [
        ([LOADED, BEGAN, KILLED], [4]),
        ([LOADED, "step 1 loss 3.2", BEGAN, BEGAN, "=>> PBS: job killed: walltime 3610 exceeded"], [6]),
        ([LOADED, "x" * 600_000, BEGAN, "^CKeyboardInterrupt"], [5]),
        ([LOADED, LOADED, KILLED], []),
        ([LOADED, BEGAN, "{'loss': 1.9, 'epoch': 0.1}", KILLED], []),
        ([BEGAN, "x" * 600_000, " 4%| 12/300 [01:00<20:00, 4.9s/it]", KILLED], []),
        ([LOADED, BEGAN], []),
    ],
)
def test_only_a_last_load_that_never_went_on_is_a_stale_lock(lines, stalled_at):
    diagnosis = of(*lines)
    assert [cause.line for cause in diagnosis.causes] == stalled_at
    assert command_of(diagnosis) == ("build" if stalled_at else None)


PROBES = "ld: cannot find -laio\nld: warning: libm.so.6, needed by /opt/cuda/lib64/libcufile.so, not found"


@pytest.mark.parametrize(
    ("failure", "harmless"),
    [
        ("", ["libaio-probe", "cufile-probe"]),
        ("torch.OutOfMemoryError: CUDA out of memory.", ["libaio-probe", "cufile-probe"]),
        (f"{LOADER}\n{NO_NINJA}", ["libaio-probe", "cufile-probe"]),
        ("Error building extension 'async_io'", ["cufile-probe"]),
        ("Error building extension 'gds'", ["libaio-probe"]),
    ],
)
def test_the_probes_are_called_harmless_unless_their_op_failed(failure, harmless):
    diagnosis = of(PROBES, failure)
    assert [each["rule"] for each in to_json(diagnosis)["harmless"]] == harmless
    assert all(each.summary in render(diagnosis) for each in diagnosis.harmless)


def miss(cache, **fields):
    node = "DeepSpeed 0.20.3, torch 2.9.0+cu128 on cp312, cuda accelerator, GPU 8.0;9.0, x86-64-v3"
    advice = Advice("cpu_lion", node, cache, "this cache has one", "Run", BuildRequest(), **fields)
    return of(f"dsprebuild.errors.MissError: {advice.error()}")


def test_our_own_miss_is_read_for_its_node_and_is_not_contradicted():
    diagnosis = miss("https://ops.example/site", upstream="s3://far/ops")
    assert command_of(diagnosis) == "build --ops cpu_lion --arch '8.0;9.0' --cpu x86-64-v3 --accelerator cuda"
    assert diagnosis.cache == "https://ops.example/site"
    assert "cache" not in diagnosis.causes[0].summary and "this cache has one" in render(diagnosis)


@pytest.mark.parametrize(
    ("cache", "read"),
    [("/srv/our ops", "/srv/our ops"), ("https://ada:pw@ops.example", ""), ("/a; rm -r $HOME", ""), ("--help", "")],
)
def test_only_a_plain_address_is_taken_for_the_logs_cache(cache, read):
    assert miss(cache).cache == read
