"""Why an op that was compiled could not be loaded or run."""

from ..rule import UNFINISHED_LOAD, cause

LOADING = (
    cause(
        "old-libstdcxx",
        ("version `GLIBCXX_{version}' not found (required by {path}{op_file}",),
        summary="The libstdc++ in use lacks GLIBCXX_{version}: it is older than the compiler that built {op}.",
        fix="Update the environment's copy: `conda install -c conda-forge libstdcxx-ng`.",
    ),
    cause(
        "old-cxxabi",
        ("version `CXXABI_{version}' not found (required by {path}{op_file}",),
        summary="The libstdc++ in use lacks CXXABI_{version}: it is older than the compiler that built {op}.",
        fix="Update the environment's copy: `conda install -c conda-forge libstdcxx-ng`.",
        unless=("old-libstdcxx",),
    ),
    cause(
        "old-glibc",
        ("version `GLIBC_{version}' not found (required by {path}{op_file}",),
        summary="{op} needs glibc {version}: it was built on a newer system than the node's.",
        fix="Build it on the oldest system that runs it; first delete the op's folder under ~/.cache/torch_extensions.",
    ),
    cause(
        "missing-library",
        ("ImportError: {library}: cannot open shared object file",),
        summary="The op needs {library}, which the node lacks.",
        fix="Install it, or add its folder to LD_LIBRARY_PATH. If it is of another CUDA than torch's, rebuild the op.",
        needs=("deepspeed-loader-code", UNFINISHED_LOAD),
    ),
    cause(
        "noexec-folder",
        ("{op_file}: failed to map segment from shared object",),
        summary="{op} lies on a filesystem that forbids running code (noexec).",
        fix="Set TORCH_EXTENSIONS_DIR to a folder that is mounted without noexec.",
    ),
    cause(
        "unlinked-libaio",
        ("{op_file}: undefined symbol: io_",),
        summary="{op} was linked without libaio, as the JIT of DeepSpeed 0.15.0 to 0.19.9 does.",
        fix="Upgrade DeepSpeed to 0.20 or later, or put libaio.so in LD_PRELOAD.",
        hides=("undefined-symbol",),
    ),
    cause(
        "undefined-symbol",
        ("{op_file}: undefined symbol",),
        summary="{op} was built against another torch, C++ ABI or library than the one in use.",
        fix="Rebuild it: delete the op's folder under ~/.cache/torch_extensions, or reinstall "
        "DeepSpeed with --no-cache-dir if it came from DS_BUILD_*.",
    ),
    cause(
        "installed-for-other-torch",
        ("version mismatch! DeepSpeed ops were compiled and installed",),
        summary="DeepSpeed's ops were installed for another version of torch or CUDA.",
        fix="Reinstall DeepSpeed with --no-cache-dir, or go back to the torch that the message names.",
    ),
)

RUNNING = (
    # torch also warns about GPUs that the job never uses.
    cause(
        "torch-lacks-arch",
        ("with CUDA capability sm_{sm} is not compatible with the current PyTorch",),
        summary="torch itself has no code for this GPU, arch {arch}.",
        fix="Install a torch built for a CUDA that supports the GPU.",
        needs=("no-kernel-image",),
        hides=("no-kernel-image",),
        prebuilding_helps=False,
    ),
    cause(
        "no-kernel-image",
        ("no kernel image is available for execution on the device",),
        summary="torch, an op or another GPU library was built without this GPU's arch.",
        fix="Rebuild with every GPU's arch in TORCH_CUDA_ARCH_LIST; first delete the op's folder "
        "under ~/.cache/torch_extensions.",
        foreign_fix="Install a build of torch that has code for this GPU; `torch.cuda.get_arch_list()` shows what "
        "yours has. If it has the GPU's arch, the library that the traceback ends in needs such a build.",
        is_crash=True,
    ),
    cause(
        "illegal-instruction",
        (
            "Illegal instruction",
            "Signal 4 (SIGILL)",
            "Signals.SIGILL",
            "exits with return code = -4",
            "(exitcode: -4)",
        ),
        summary="Code built for a newer CPU ran on an older one.",
        fix="DeepSpeed builds its CPU ops with -march=native, so give each kind of node its own TORCH_EXTENSIONS_DIR, "
        "or build on the oldest CPU.",
        foreign_fix="Find the library with `python -X faulthandler`, and install a build of it for this CPU.",
        is_crash=True,
    ),
    cause(
        "no-bf16",
        ("{op_module}' has no attribute '{word}_bf16'",),
        summary="{op} was built without bf16. One arch below 8.0 in the list turns it off for all.",
        fix="Rebuild with only archs of 8.0 and above in TORCH_CUDA_ARCH_LIST. Older GPUs need fp16.",
    ),
)
