"""The likely causes, for a log in which no message names the cause."""

from ..rule import FAILED_BUILD, STALLED_LOAD, suspect

_DELETE_LOCKS = "When no job is compiling, delete the files named lock under ~/.cache/torch_extensions."

SUSPECTS = (
    suspect(
        "triton-build-failed",
        ("Command '[{gap}.c', '-O3', ",),
        summary="Triton could not compile its C module, and the compiler's own message is not in the log.",
        fix="The usual causes are that the node has no Python headers (python3-dev), or no libcuda.so on LIBRARY_PATH.",
        needs=("triton-code",),
        is_fix_for_linux=True,
    ),
    suspect(
        "missing-header",
        ("fatal error: {header}: No such file", "fatal error: '{header}' file not found"),
        summary="The header {header} is missing.",
        fix="Install the package that has it, or add its folder to CPATH.",
        needs=FAILED_BUILD,
        hides=("compiler-error",),
    ),
    suspect(
        "compiler-error",
        (
            "{source_line} error",
            "{source_line} fatal error",
            "nvcc fatal :",
            "ninja: error:",
            "cc1plus: error:",
            ".s:{number}: Error:",
            "cannot find {other_link}",
        ),
        summary="The build failed. This is its first error; later ones often follow from it.",
        fix="Check that this DeepSpeed release supports this torch, toolkit and compiler.",
        foreign_fix="Check that this release of the project supports this torch, toolkit and compiler.",
        needs=FAILED_BUILD,
    ),
    suspect(
        "link-failed",
        ("FAILED: {op}.so", "FAILED: [code={number}] {op}.so"),
        summary="{op} compiled, but could not be linked. The linker's message follows this line.",
        fix="If it names a library, install that or add its folder to LIBRARY_PATH.",
        unless=("compiler-error",),
    ),
    suspect(
        "op-not-installed",
        ("Skip pre-compile of incompatible {op};", "Unable to pre-compile {op}"),
        summary="pip was asked to build {op} and could not. It may still have reported success.",
        fix="Install what the warnings before this line ask for, and reinstall DeepSpeed with --no-cache-dir.",
    ),
    suspect(
        "stale-lock",
        (
            "file_baton.py{line_in} wait",
            "wait ({path}file_baton.py:",
        ),
        summary="A rank waited for torch's lock file. If no rank was compiling, a killed job left it.",
        fix=_DELETE_LOCKS,
        hides=("silent-after-jit-start",),
    ),
    suspect(
        "silent-after-jit-start",
        ("as PyTorch extensions root...",),
        summary="A JIT load began and neither compiled nor finished. If the job hung, a killed job left "
        "torch's lock file.",
        fix=_DELETE_LOCKS,
        is_last_quoted=True,
        needs=(STALLED_LOAD,),
        unless=("exception", "missing-op-file", "build-failed"),
    ),
    suspect(
        "triton-cache",
        ("matmul_ext_update_autotune_table",),
        summary="DeepSpeed hung or failed at exit while saving Triton's cache, as it does on a network filesystem. "
        "An error before the exit has another cause.",
        fix="Set TRITON_CACHE_DIR to a node-local folder that exists.",
        unless=("out-of-memory",),
        prebuilding_helps=False,
    ),
)
