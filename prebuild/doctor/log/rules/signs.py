"""Lines that are no failure, and tell which op, GPU or code was involved, or what was being installed."""

from __future__ import annotations

from ..rule import sign


def _after_our_commands(flag: str) -> tuple[str, ...]:
    return tuple(f"dsprebuild {command} {flag}" for command in ("build", "fix"))


SIGNS = (
    sign(
        "op-building",
        ("Building extension module {op}...", "-DTORCH_EXTENSION_NAME={op}", "-DTORCH_EXTENSION_NAME={installed_op}"),
    ),
    sign("op-loading", ("Loading extension module {op}...",)),
    sign("op-loaded", ("Time to load {op} op:",)),
    sign("step-failed", ("FAILED: {op_object}",)),
    sign("adam-kernel-failed", ("FAILED: {path}multi_tensor_adam.cuda.o",), op="fused_adam"),
    sign("any-step-failed", ("FAILED: {path}.o",)),
    sign("any-frame", ('.py", line {number}, in', ".py:{number}, in", ".py:{number} in")),
    sign("cpu-adam-made", ("Adam Optimizer #{number} is created", "Optimizer = DeepSpeedCPUAdam"), op="cpu_adam"),
    sign("fused-adam-made", ("Optimizer = FusedAdam",), op="fused_adam"),
    sign("jit-load", ("as PyTorch extensions root", "file_baton.py", "in _get_build_directory")),
    sign("jit-extension", ("Building extension module {no_op}", "cpp_extension.py{line_in} load")),
    sign("extension-file", ("/fused_kernels/build/", "/torch_extensions/{path}.so: cannot open")),
    sign("inductor-code", ("_inductor/cpp_builder.py{line_in}", "_inductor/codecache.py{line_in}", "CppCompileError")),
    sign(
        "flashinfer-code",
        ("/flashinfer/jit/{path}.py{line_in}", "/.cache/flashinfer/", "Could not find nvcc and default cuda_home"),
    ),
    sign("megatron-code", ("megatron", "Megatron", "dataset helper", "dataset index builder", "compile_helper")),
    sign("triton-launcher-code", ("in make_stub", "in _init_handles", "__triton_launcher")),
    # flash-attention and bitsandbytes name their own source file in this error.
    sign("foreign-kernel", ("CUDA error ({path}): no kernel image", "for execution on the device at line {number} in")),
    sign("deepspeed-named", ("deepspeed", "DeepSpeed", "ds_accelerator")),
    sign(
        "triton-code",
        ("/triton/runtime/", "/triton/common/", "/triton/backends/", "/cuda_utils.c", "/__triton_launcher."),
    ),
    sign("jit-progress", ("extension module", "Emitting ninja build file", "Time to load")),
    sign("training", ("loss", "it/s", "s/it", "SamplesPerSec", "elapsed time per iteration")),
    sign("job-killed", ("CANCELLED", "job killed: walltime", "TERM_RUNLIMIT", "KeyboardInterrupt", "SIGTERM")),
    sign("compiled-arch", ("arch=compute_{sm},code=",)),
    sign("gpu", ("NVIDIA {gpu}", "Tesla {gpu}", "GeForce {gpu}", "NVIDIA RTX {gpu}")),
    # A miss describes its node, and its command may say more.
    sign("miss-node", ("{accelerator} accelerator, GPU {archs}, {levels}", "{accelerator} accelerator, {levels}")),
    sign("suggested-arch", _after_our_commands("{gap}--arch {archs}")),
    sign("suggested-cpu", _after_our_commands("{gap}--cpu {levels}")),
    sign("suggested-accelerator", _after_our_commands("{gap}--accelerator {accelerator}")),
    sign("suggested-mixed", _after_our_commands("{gap}--mixed")),
    sign("suggested-managed", _after_our_commands("{gap}--toolchain managed")),
    sign("suggested-no-build", ("Install that library on this node", "Use a torch that was built with")),
    sign("exception", ("Error:", "Exception:")),
    sign("out-of-memory", ("CUDA out of memory",)),
    sign("index-error", ("IndexError: list index out of range",)),
    sign("probing-at-import", ("deepspeed/git_version_info.py",)),
    sign(
        "deepspeed-loader-code",
        (
            "op_builder/builder.py{line_in}",
            "deepspeed/ops/op_builder/{path}.py{line_in}",
            "deepspeed/git_version_info.py{line_in}",
            "unable to compile CUDA op(s)",
            "unable to compile cuda/cpp extensions",
        ),
    ),
    sign("op-code", ("{builder}Builder().load()", "deepspeed/{caller}.py{line_in}{function}")),
    sign("inference-code", ("in init_inference", "ds_transformer.py{line_in} __init__"), op="transformer_inference"),
    sign("making-jit-folder", ("in _get_build_directory",)),
    sign("torch-extension-code", ("torch/utils/cpp_extension.py{line_in}",)),
)

INSTALLS = (
    sign(
        "install-failed",
        (
            "subprocess-exited-with-error",
            "metadata-generation-failed",
            "legacy-install-failure",
            "Failed building wheel for",
            "The build backend returned an error",
            "Failed to build `{package}{pin_or_address}",
            "Failed to download and build",
        ),
    ),
    sign(
        "installing-package",
        (
            "/pip-install-{word}/{package}_{hash}/setup.py",
            "Building wheel for {package} ({build_file}) ... error",
            "Building wheel for {package} ({build_file}) did not run successfully",
            "Building wheel for {package} ({build_file}): finished with status 'error'",
            "Building editable for {package} ({build_file}) did not run successfully",
            "Running setup.py install for {package} did not run successfully",
            "Failed to build `{package}{pin_or_address}",
            "Failed to download and build `{package}{pin_or_address}",
        ),
    ),
    sign(
        "package-fetched",
        (
            "Collecting {package}=={package_version}",
            "Downloading {package}-{package_version}.tar.gz",
            "Using cached {package}-{package_version}.tar.gz",
            "build `{package}=={package_version}`",
        ),
    ),
    sign(
        "installing-deepspeed",
        (
            "/deepspeed_{word}/setup.py",
            "/DeepSpeed/setup.py",
            "Failed building wheel for deepspeed",
            "-DTORCH_EXTENSION_NAME={installed_op}",
        ),
    ),
    sign(
        "deepspeed-by-address",
        (
            "build `deepspeed @",
            "Collecting deepspeed@",
            "Cloning {gap}/DeepSpeed",
            "Obtaining file://{path}/DeepSpeed",
            "Processing /{path}/DeepSpeed",
        ),
    ),
    sign("editable-install", ("Obtaining file://", "Obtaining deepspeed from", "build_editable", "setup.py develop")),
    sign("installer-is-uv", ("build `deepspeed{pin_or_address}",)),
    sign("setup-frame", ("/setup.py{line_in} <module>",)),
    sign(
        "setup-code",
        (
            "setup.py{line_in} <module>",
            "setuptools/build_meta.py",
            "cpp_extension.py{line_in} build_extensions",
            "cpp_extension.py{line_in} CUDAExtension",
        ),
    ),
    # DeepSpeed loads an op that DS_BUILD_* compiled into it, and never asks the hook.
    sign(
        "compiled-in",
        (
            "/deepspeed/ops/{path}.cpython-{abi}.so{colon_or_bracket}",
            "version mismatch! DeepSpeed ops were compiled",
            "module 'deepspeed.ops.{dotted}_op' has no attribute",
        ),
    ),
)
