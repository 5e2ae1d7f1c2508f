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
    Rule("traceback", Role.SIGN, ("Traceback (most recent call last)",)),
    Rule("index-error", Role.SIGN, ("IndexError: list index out of range",)),
    Rule("probing-at-import", Role.SIGN, ("deepspeed/git_version_info.py",)),
    Rule("deepspeed-loader-code", Role.SIGN, ("op_builder/builder.py",)),
    Rule("torch-extension-code", Role.SIGN, ('torch/utils/cpp_extension.py", line',)),
)
