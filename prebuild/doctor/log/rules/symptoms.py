"""The errors that follow from a cause, and the lines that only look like failures."""

from __future__ import annotations

from ..rule import Role, Rule, echo, symptom

_SEE_THE_REST = "Pass the whole log, with standard output and standard error of all ranks: only one compiles."

# The fix of a symptom is shown only when the log holds no cause.
SYMPTOMS = (
    symptom(
        "op-incompatible",
        ("Unable to JIT load the {op} op due to it not being compatible",),
        summary="DeepSpeed refused to compile {op} on this node.",
        fix="Run `ds_report` on the node: its warnings say what the op lacks.",
    ),
    symptom(
        "build-failed",
        ("Error building extension '{op}'",),
        summary="The build of {op} failed.",
        fix=_SEE_THE_REST,
    ),
    symptom(
        "extension-failed",
        ("Error building extension '{no_op}",),
        summary="The build of another project's extension failed.",
        fix=_SEE_THE_REST,
    ),
    symptom(
        "flashinfer-failed",
        ("Ninja build failed",),
        summary="FlashInfer could not compile its kernels.",
        fix=_SEE_THE_REST,
        needs=("flashinfer-code",),
    ),
    echo(
        "ninja-stopped",
        ("ninja: build stopped", "Command '['ninja', '-v'"),
        summary="ninja stopped after a failed step.",
    ),
    symptom(
        "missing-op-file",
        ("{op_file}: cannot open shared object file",),
        summary="A rank looked for {op}.so, which the rank that compiles never produced.",
        fix=_SEE_THE_REST,
    ),
    symptom(
        "missing-extension-file",
        ("ImportError: /{path}.so: cannot open shared object file",),
        summary="A rank looked for an extension's binary, which the rank that compiles never produced.",
        fix=_SEE_THE_REST,
        needs=("jit-extension", "extension-file"),
        unless=("missing-op-file",),
    ),
    symptom(
        "no-optimizer",
        ("'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'",),
        summary="The optimizer's destructor ran although cpu_adam had never loaded.",
        fix=_SEE_THE_REST,
        op="cpu_adam",
    ),
    echo(
        "launcher-exit",
        ("exits with return code =", "errors.ChildFailedError"),
        summary="The launcher stopped the job because a rank had failed.",
    ),
)


def _probe(name: str, op: str, library: str, messages: tuple[str, ...]) -> Rule:
    return Rule(
        Role.NOISE,
        name,
        messages,
        summary=f"DeepSpeed probes for {library} when it is imported. Only a job that uses {op} needs it.",
        unless=tuple(f"{rule}:{op}" for rule in ("build-failed", "op-incompatible", "op-not-installed", "op-code")),
    )


NOISE = (
    _probe("libaio-probe", "async_io", "libaio", ("cannot find -laio", "async_io requires the dev libaio")),
    _probe(
        "cufile-probe",
        "gds",
        "cuFile",
        ("cannot find -lcufile", "libcufile.so: undefined reference", "needed by {path}libcufile.so, not found"),
    ),
)
