"""Lines that tell what the job ran on. A wrong guess would withhold a cure, so each message is a narrow one."""

from ..rule import sign

VERSIONS = (
    sign(
        "versions",
        (
            # The JIT and its errors print these.
            "extensions/py{python_tag}_{cuda_tag}",
            "the version torch was compiled with {cuda}",
            "the version that was used to compile PyTorch ({cuda})",
            # Scripts, `ds_report`, torch's `collect_env` and our own misses print these.
            "torch {torch}+{cuda_tag}",
            "torch version {dots} {torch}",
            "torch cuda version {dots} {cuda}",
            "PyTorch version: {torch}",
            "CUDA used to build PyTorch: {cuda}",
            "DeepSpeed info: version={release}",
            "deepspeed info {dots} {release}",
            "DeepSpeed {release}, torch",
            ", DeepSpeed {release}",
            # pip and uv print these.
            "Collecting deepspeed=={release}",
            "deepspeed-{release}.tar.gz",
            "build `deepspeed=={release}`",
        ),
    ),
    # What the installer left counts for more than what it fetched or replaced.
    sign(
        "installed-release",
        (
            "Successfully installed {other_packages}deepspeed-{release}",
            "Requirement already satisfied: deepspeed{in_place}({release})",
            "+ deepspeed=={release}",
        ),
    ),
    sign("package-path", ("/python{python}/{site}-packages/deepspeed/", "/python{python}/{site}-packages/torch/")),
    sign("deepspeed-frame", ("/{site}-packages/deepspeed/{path}.py{line_in}",)),
    sign("torch-frame", ("/site-packages/torch/{path}.py{line_in}",)),
    sign("accelerator", ("Setting ds_accelerator to {any_accelerator}",)),
    sign("no-accelerator", ("Setting accelerator to CPU. If you have GPU",)),
    sign("machine", ("{machine}-linux-gnu", "{machine}-conda-linux", "lib.linux-{machine}", "temp.linux-{machine}")),
    sign("nvidia-arm", ("/targets/sbsa-linux/", "NVIDIA GH200", "NVIDIA GB200", "NVIDIA GB300", "NVIDIA GB10")),
    sign(
        "windows",
        (
            r"\Lib\site-packages",
            r"\lib\site-packages",
            r"\AppData\Local\Temp",
            "fatal error LNK{number}",
            "[WinError {number}]",
            "'where', 'cl'",
        ),
    ),
    sign("macos", ("-darwin.so", "temp.macosx-", "/Library/Frameworks/Python.framework/", "/opt/homebrew/lib/python")),
    sign(
        "rocm",
        (
            "/bin/hipcc",
            "ROCM_HOME environment variable is not set",
            "-DUSE_ROCM",
            "-D__HIP_PLATFORM",
            "--offload-arch=gfx",
            "{torch}+rocm",
            "RuntimeError: HIP error",
            "AMD Instinct MI",
            "Total number of replaced kernel launches",
        ),
    ),
)
