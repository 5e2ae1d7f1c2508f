"""Lines that are no failure, and tell which op, which GPU or which code was involved."""

from __future__ import annotations

from ..rule import sign


def _after_our_commands(flag: str) -> tuple[str, ...]:
    return tuple(f"dsprebuild {command} {flag}" for command in ("build", "fix"))


SIGNS = (
    sign("op-building", ("Building extension module {op}...", "-DTORCH_EXTENSION_NAME={op}")),
    sign("op-loading", ("Loading extension module {op}...",)),
    sign("op-loaded", ("Time to load {op} op:",)),
    sign("step-failed", ("FAILED: {op_object}",)),
    sign("adam-kernel-failed", ("FAILED: {path}multi_tensor_adam.cuda.o",), op="fused_adam"),
    sign("any-build-failed", ("Error building extension '",)),
    sign(
        "any-build-began",
        (
            "Building extension module",
            'cpp_extension.py", line {number}, in load',
            'cpp_extension.py", line {number}, in build_extensions',
            'cpp_extension.py", line {number}, in CUDAExtension',
            "torch/_inductor/cpp_builder.py",
            "torch/_inductor/codecache.py",
        ),
    ),
    sign(
        "jit-extension",
        ("Building extension module", "Error building extension '", 'cpp_extension.py", line {number}, in load'),
    ),
    sign("triton-launcher-code", ("in make_stub", "in _init_handles", "__triton_launcher")),
    # flash-attention and bitsandbytes name their own source file in this error.
    sign("foreign-kernel", ("CUDA error ({path}): no kernel image", "for execution on the device at line {number} in")),
    sign("deepspeed-named", ("deepspeed", "DeepSpeed", "ds_accelerator")),
    sign(
        "installing-deepspeed",
        (
            "/deepspeed_{word}/setup.py",
            "/DeepSpeed/setup.py",
            "Failed building wheel for deepspeed",
            "Failed to build `deepspeed==",
            "Failed to download and build `deepspeed==",
        ),
    ),
    sign("installer-is-uv", ("build `deepspeed==",)),
    sign("triton-code", ("/triton/runtime/", "/triton/common/", "/triton/backends/", "/cuda_utils.c")),
    sign("jit-progress", ("extension module", "Emitting ninja build file", "Time to load")),
    sign("compiled-arch", ("arch=compute_{sm},code=",)),
    sign("gpu", ("NVIDIA {gpu}", "Tesla {gpu}", "GeForce {gpu}", "NVIDIA RTX {gpu}")),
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
    sign("deepspeed-loader-code", ("op_builder/builder.py",)),
    sign(
        "op-code",
        (
            'deepspeed/ops/{word}/{op}.py", line {number}, in __init__',
            "deepspeed/ops/{word}/{op}.py:{number} in __init__",
        ),
    ),
    sign(
        "inference-code",
        ("transformer/inference/op_binding/", "in init_inference", 'ds_transformer.py", line {number}, in __init__'),
        op="transformer_inference",
    ),
    sign("making-jit-folder", ("in _get_build_directory",)),
    sign("torch-extension-code", ('torch/utils/cpp_extension.py", line',)),
)
