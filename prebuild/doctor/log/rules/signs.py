"""Lines that are no failure, and tell which op, which GPU or which code was involved."""

from ..rule import Role, Rule

SIGNS = (
    Rule("op-building", Role.SIGN, ("Building extension module {op}...", "-DTORCH_EXTENSION_NAME={op}")),
    Rule("op-loading", Role.SIGN, ("Loading extension module {op}...",)),
    Rule("op-loaded", Role.SIGN, ("Time to load {op} op:",)),
    Rule("step-failed", Role.SIGN, ("FAILED: {op_object}",)),
    Rule("adam-kernel-failed", Role.SIGN, ("FAILED: {path}multi_tensor_adam.cuda.o",), op="fused_adam"),
    Rule("any-build-failed", Role.SIGN, ("Error building extension '",)),
    Rule("jit-progress", Role.SIGN, ("extension module", "Emitting ninja build file", "Time to load")),
    Rule("compiled-arch", Role.SIGN, ("arch=compute_{sm},code=",)),
    Rule("gpu", Role.SIGN, ("NVIDIA {gpu}", "Tesla {gpu}", "GeForce {gpu}", "NVIDIA RTX {gpu}")),
    Rule("suggested-arch", Role.SIGN, ("dsprebuild build {gap}--arch {archs}",)),
    Rule("suggested-cpu", Role.SIGN, ("dsprebuild build {gap}--cpu {levels}",)),
    Rule("suggested-accelerator", Role.SIGN, ("dsprebuild build {gap}--accelerator {accelerator}",)),
    Rule("suggested-mixed", Role.SIGN, ("dsprebuild build {gap}--mixed",)),
    Rule("suggested-managed", Role.SIGN, ("dsprebuild build {gap}--toolchain managed",)),
    Rule("suggested-no-build", Role.SIGN, ("Install that library on this node", "Use a torch that was built with")),
    Rule("exception", Role.SIGN, ("Error:", "Exception:")),
    Rule("out-of-memory", Role.SIGN, ("CUDA out of memory",)),
    Rule("index-error", Role.SIGN, ("IndexError: list index out of range",)),
    Rule("probing-at-import", Role.SIGN, ("deepspeed/git_version_info.py",)),
    Rule("deepspeed-loader-code", Role.SIGN, ("op_builder/builder.py",)),
    Rule("inference-code", Role.SIGN, ("transformer/inference/op_binding/",), op="transformer_inference"),
    Rule("making-jit-folder", Role.SIGN, ("in _get_build_directory",)),
    Rule("torch-extension-code", Role.SIGN, ('torch/utils/cpp_extension.py", line',)),
)
