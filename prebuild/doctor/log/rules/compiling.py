"""Why an op could not be compiled."""

from ..rule import FAILED_BUILD, cause

TOOLCHAIN = (
    cause(
        "import-needs-toolkit",
        (
            "CUDA_HOME does not exist, unable to compile CUDA op(s)",
            "No such file or directory: '{path}/bin/nvcc'",
        ),
        summary="`import deepspeed` looks for nvcc on a node that has a GPU, and this one has no CUDA toolkit.",
        fix="Install a CUDA toolkit and set CUDA_HOME (in a container, use a -devel image), or "
        "upgrade DeepSpeed to 0.19.5 or later.",
        needs=("probing-at-import",),
        hides=("no-cuda-home", "no-nvcc"),
    ),
    cause(
        "asks-for-nvcc",
        (
            "__init__.py{line_in} _get_cuda_bare_metal_version",
            "load.py{line_in} _get_cuda_bare_metal_version",
        ),
        summary="The project runs `nvcc -V` before it loads its kernels, as Megatron-LM does, and there is no nvcc.",
        fix="Install the toolkit of torch's CUDA version (`torch.version.cuda`) and set CUDA_HOME to its root.",
        hides=("import-needs-toolkit", "no-cuda-home", "no-nvcc"),
    ),
    cause(
        "no-cuda-home",
        (
            "CUDA_HOME does not exist, unable to compile CUDA op(s)",
            "CUDA_HOME environment variable is not set. Please set it",
            "ROCM_HOME environment variable is not set. Please set it",
        ),
        summary="No GPU toolkit was found.",
        fix="Install the toolkit of torch's CUDA version (`torch.version.cuda`) and set CUDA_HOME to its root.",
    ),
    cause(
        "no-nvcc",
        (
            "No such file or directory: '{path}/bin/nvcc'",
            "Permission denied: '{path}/bin/nvcc'",
            "nvcc: not found",
            "nvcc: No such file or directory",
            "nvcc: command not found",
            "nvcc: Permission denied",
            "Could not find nvcc and default cuda_home",
            "cicc: not found",
            "cicc: command not found",
            "nvcc not found at '{path}'. Ensure",
            "/bin/nvcc, unable to compile CUDA op(s)",
        ),
        summary="There is no working nvcc where CUDA_HOME points.",
        fix="Set CUDA_HOME to the one folder that holds bin/nvcc, or install the CUDA toolkit.",
    ),
    cause(
        "cuda-mismatch",
        (
            "the version torch was compiled with {version}, unable to compile",
            "mismatches the version that was used to compile PyTorch ({version})",
        ),
        summary="The CUDA toolkit is not the version that torch was built with, {version}.",
        fix="Point CUDA_HOME at a CUDA {version} toolkit, or install a torch built for the toolkit that you have.",
    ),
    cause(
        "no-ninja",
        (
            "Unable to JIT load the {op} op due to ninja not being installed",
            "Ninja is required to load C++ extensions",
            "No such file or directory: 'ninja'",
            "Permission denied: 'ninja'",
        ),
        summary="ninja is not on the PATH.",
        fix="Run `pip install ninja`, and activate the environment so that its bin folder is on the PATH.",
    ),
    cause(
        "no-compiler",
        (
            "Command '['which', '{path}']' returned non-zero",
            "Command '['where', 'cl']' returned non-zero",
            "No such file or directory: '{compiler}'",
            "++: not found",
            "++: command not found",
            "++: Command not found",
            "make: {compiler}: No such file or directory",
            "++: Permission denied",
            "Permission denied: '{compiler}'",
            "Permission denied: '{path}/bin/{compiler}'",
            "cannot execute 'cc1plus'",
            "error trying to exec 'cc1plus'",
            "Failed to preprocess host compiler properties",
        ),
        summary="There is no working C++ compiler.",
        fix="Install g++ of the same version as gcc (`apt install build-essential`, `dnf install "
        "gcc-c++`), or load its module.",
        is_fix_for_linux=True,
    ),
    cause(
        "no-host-compiler",
        ("No supported gcc/g++ host compiler found",),
        summary="nvcc found no gcc that it supports.",
        fix="Install a gcc and g++ that this nvcc supports, and name them in CC and CXX.",
        is_fix_for_linux=True,
    ),
    cause(
        "gcc-too-new",
        (
            "unsupported GNU version! gcc versions later than",
            "is greater than the maximum required version by CUDA",
        ),
        summary="gcc is too new for this nvcc.",
        fix="Install a gcc and g++ within the limit that the message gives, and name them in CC and CXX.",
        is_fix_for_linux=True,
    ),
    cause(
        "gcc-headers-too-new",
        ("std_function.h{gap}error: parameter packs not expanded with",),
        summary="This nvcc cannot parse the standard headers of gcc 11.",
        fix="Use CUDA 11.7 or later, or name gcc-10 and g++-10 in CC and CXX.",
        is_fix_for_linux=True,
    ),
    cause(
        "gcc-too-old",
        (
            "PyTorch with a too old version of GCC",
            "is less than the minimum required version by CUDA",
            "unrecognized command line option '-std=c++",
            "unrecognized command-line option '-std=c++",
        ),
        summary="gcc is too old for this torch.",
        fix="Install or load a newer gcc and g++, and name them in CC and CXX.",
        hides=("old-cxx-standard",),
        is_fix_for_linux=True,
    ),
    cause(
        "old-cxx-standard",
        ("or later compatible compiler is required to use", "You need C++{number} to compile PyTorch"),
        summary="The op is compiled as an older C++ standard than torch's headers need.",
        fix="Upgrade DeepSpeed, whose -std flag overrides torch's. If it is current, use a newer gcc.",
        foreign_fix="Upgrade the project, whose -std flag overrides torch's. If it is current, use a newer gcc.",
        is_fix_for_linux=True,
    ),
    cause(
        "misread-arch",
        ("Unsupported gpu architecture 'compute_1.'", "Filtered compute capabilities ['{two_digit_arch}"),
        summary="DeepSpeed up to 0.16.3 misreads the archs 10.0 and 12.0.",
        fix="Upgrade DeepSpeed.",
        hides=("gpu-too-old",),
    ),
    cause(
        "gpu-too-old",
        ("Unable to load {op} op due to no compute capabilities remaining after filtering",),
        summary="{op} has no code for a GPU this old.",
        fix="Run the job on GPUs of {oldest_gpu}, or do without {op}.",
        prebuilding_helps=False,
    ),
    cause(
        "unsupported-arch",
        ("Unsupported gpu architecture 'compute_{sm}'", "Unknown CUDA arch ({arch}) or GPU not supported"),
        summary="This CUDA or torch cannot build for GPU arch {arch}.",
        fix="Use a toolkit and a torch for a CUDA that knows it: 11.8+ for 8.9 and 9.0, 12.8+ for "
        "10.0 and 12.0, below 13 for 7.0. If no GPU of yours has that arch, drop it from "
        "TORCH_CUDA_ARCH_LIST.",
    ),
    cause(
        "no-gpu-to-build-for",
        ("JIT builder for '{op}' found no CUDA devices", "JIT builder for '{op}' cannot probe CUDA device"),
        summary="The op was compiled where no GPU is visible, so there was no arch to build for.",
        fix="Set TORCH_CUDA_ARCH_LIST, or compile on a GPU node.",
    ),
    cause(
        "empty-arch-list",
        ("[-1] += '+PTX'",),
        summary="The op was compiled where no GPU is visible, so the list of archs was empty.",
        fix="Compile on a GPU node: DeepSpeed's JIT up to 0.18.9 ignores TORCH_CUDA_ARCH_LIST.",
        foreign_fix="Set TORCH_CUDA_ARCH_LIST, or compile on a GPU node.",
        needs=("index-error",),
    ),
    cause(
        "compiler-killed",
        (
            "Killed signal terminated program",
            "internal compiler error: Killed",
            "died due to signal 9",
            "cc1plus: out of memory",
            "virtual memory exhausted",
        ),
        summary="The compiler was killed, most likely for lack of memory.",
        fix="Set MAX_JOBS=1, or give the job more memory.",
    ),
    cause(
        "split-path",
        (
            "A single input file is required for a non-link phase",
            "{compiler}: error: {path}: No such file or directory",
            "linker input file not found: No such file",
        ),
        summary="The compiler took part of a flag for a file name. A space in a path does that.",
        fix="Keep the environment, CUDA_HOME and TORCH_EXTENSIONS_DIR in paths of plain letters with no spaces.",
        needs=FAILED_BUILD,
    ),
)

HEADERS_AND_LIBRARIES = (
    cause(
        "triton-toolchain",
        (
            "Failed to find C compiler. Please specify via CC",
            "/main.c{gap}fatal error: Python.h",
            "/cuda_utils.c{gap}fatal error: Python.h",
        ),
        summary="Triton, which compiles at run time, lacks a C compiler or Python's headers.",
        fix="Install gcc and Python's headers (python3-dev) on the node.",
        hides=("no-python-headers",),
        is_fix_for_linux=True,
    ),
    cause(
        "triton-libcuda",
        ("cannot find -lcuda:", "cannot find -lcuda collect2"),
        summary="The C module that Triton compiles cannot be linked with the driver's library, libcuda.so.",
        fix="Add a folder that holds libcuda.so to LIBRARY_PATH: the driver's, or the toolkit's lib64/stubs.",
        needs=("triton-code",),
    ),
    cause(
        "triton-finds-no-libcuda",
        ("libcuda.so cannot found",),
        summary="Triton does not find the driver's library in TRITON_LIBCUDA_PATH, ldconfig's cache or "
        "LD_LIBRARY_PATH.",
        fix="Set TRITON_LIBCUDA_PATH to the folder that holds the driver's libcuda.so.1, or run `ldconfig FOLDER` "
        "as root. Older Tritons also need a link named libcuda.so there.",
        needs=("triton-code",),
        prebuilding_helps=False,
    ),
    cause(
        "no-python-headers",
        ("{fatal} Python.h",),
        summary="Python.h is missing: Python's headers are not installed.",
        fix="Install them for this Python's version (`apt install python3.X-dev`, `dnf install python3.X-devel`).",
        is_fix_for_linux=True,
    ),
    cause(
        "no-cuda-headers",
        ("fatal error: {cuda_header}",),
        summary="The CUDA header {header} is missing.",
        fix="Install the whole CUDA toolkit, not nvcc alone, and set CUDA_HOME to it; or add the "
        "header's folder to CPATH.",
    ),
    # This is the commonest case of the rule above, as a gcc prints it in another language.
    cause(
        "no-cuda-headers-translated",
        ("{fatal} cuda_runtime.h",),
        summary="The CUDA header cuda_runtime.h is missing.",
        fix="Install the whole CUDA toolkit, not nvcc alone, and set CUDA_HOME to it.",
        unless=("no-cuda-headers",),
    ),
    cause(
        "no-cuda-library",
        ("cannot find {cuda_link}",),
        summary="The linker cannot find the CUDA library {library}.",
        fix="Add the CUDA toolkit's library folder to LIBRARY_PATH. conda keeps it in lib, and not in lib64.",
    ),
    # Importing DeepSpeed prints these wherever libaio is absent, also in jobs that never use it.
    cause(
        "no-libaio",
        ("async_io requires the dev libaio .so object", "fatal error: libaio.h", "cannot find -laio"),
        summary="libaio or its header is missing.",
        fix="Run `apt install libaio-dev` or `dnf install libaio-devel`.",
        needs=("build-failed:async_io", "op-incompatible:async_io", "op-not-installed:async_io"),
        op="async_io",
        is_fix_for_linux=True,
    ),
)
