"""Failures of the other projects that compile in a training job."""

from ..rule import cause

OTHER_BUILDS = (
    cause(
        "megatron-make",
        (
            "Making C++ dataset helpers module failed",
            "Failed to compile the C++ dataset helper functions",
            "*** [{place_in_makefile}helpers",
            "No such file or directory: 'make'",
            "No such file or directory: 'python3-config'",
            "cannot import name 'helpers' from 'megatron",
            "No module named 'megatron.core.datasets.helpers",
        ),
        summary="Megatron could not build its dataset helpers, for which it runs `make` as the job starts.",
        fix="Run `make` once in Megatron's folder that holds helpers.cpp, with the job's environment active, on a "
        "machine with a C++ compiler, pybind11 and this Python's python3-config. The nodes still need make and "
        "python3-config.",
        needs=("megatron-code",),
        prebuilding_helps=False,
    ),
    cause(
        "torch-compile-no-compiler",
        (
            "No working C++ compiler found in",
            "InvalidCxxCompiler: Compiler:",
            "InductorError: PermissionError: [Errno 13] Permission denied: '{path}++'",
            "backend='inductor' raised: PermissionError: [Errno 13] Permission denied: '{path}++'",
        ),
        summary="torch.compile found no C++ compiler.",
        fix="Install g++ on the nodes, or turn compiling off with TORCHDYNAMO_DISABLE=1.",
        hides=("no-compiler",),
        is_fix_for_linux=True,
    ),
    cause(
        "isolated-build",
        ("No module named 'torch'",),
        summary="The package's setup.py imports torch, which the installer hides from it.",
        fix="Install torch first, and then the package with --no-build-isolation.",
        needs=("install-failed",),
        unless=("installing-deepspeed",),
    ),
)

OTHER_BINARIES = (
    cause(
        "package-for-other-torch",
        ("Error: {path}/{site}-packages/{module}{path}.so: undefined symbol: {torch_symbol}",),
        summary="The package that holds {module} was built for another torch or C++ ABI than the one in use.",
        fix="Install its build for this torch, or compile it again with pip's --force-reinstall --no-deps "
        "--no-cache-dir --no-build-isolation.",
    ),
)
