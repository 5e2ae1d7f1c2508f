"""Why the node was in the way: its folders, its disks, its users, and how the job was started."""

from ..rule import FAILED_BUILD, cause, suspect

SURROUNDINGS = (
    cause(
        "unwritable-folder",
        (
            "Permission denied: '{path}/torch_extensions",
            "Read-only file system: '{path}/torch_extensions",
            "Permission denied: '{path}/.cache'",
            "Read-only file system: '{path}/.cache'",
        ),
        summary="The folder for JIT builds cannot be written: the home is read-only, or the folder is another user's.",
        fix="Set TORCH_EXTENSIONS_DIR to a folder of your own.",
        needs=("torch-extension-code",),
    ),
    suspect(
        "unwritable-other-folder",
        ("] Permission denied: '", "] Read-only file system: '", "] Operation not permitted: '"),
        summary="The folder for JIT builds cannot be made.",
        fix="Set TORCH_EXTENSIONS_DIR to a folder of your own.",
        needs=("making-jit-folder",),
    ),
    cause(
        "shared-folder",
        ("{op_file}: file too short", "{op_file}: invalid ELF header", "No such file or directory: '{path}/{op}/lock'"),
        summary="Several processes built {op} in one folder, or one was killed as it wrote there.",
        fix="Delete the op's folder under ~/.cache/torch_extensions, and set TORCH_EXTENSIONS_DIR to a node-local one.",
    ),
    cause(
        "unwritable-triton-folder",
        ("Permission denied: '{path}/.triton", "Read-only file system: '{path}/.triton"),
        summary="Triton's cache folder cannot be written.",
        fix="Set TRITON_CACHE_DIR to a node-local folder of your own.",
        prebuilding_helps=False,
    ),
    cause(
        "triton-no-driver",
        ("0 active drivers ([]). There should only be one",),
        summary="Triton was started in a process that sees no GPU. Importing DeepSpeed can start it.",
        fix="Give that process a GPU, or change the versions: Triton 3.2 is reported to fail so, and 3.1 to work.",
        prebuilding_helps=False,
    ),
    cause(
        "unknown-user",
        ("getpwuid(): uid not found",),
        summary="The job's user ID has no name, which torch wants for its cache folders.",
        fix="Set USER and HOME in the container, or mount /etc/passwd.",
        prebuilding_helps=False,
    ),
    cause(
        "disk-full",
        ("No space left on device", "Disk quota exceeded"),
        summary="The disk or the quota is full.",
        fix="Free some space, or set TORCH_EXTENSIONS_DIR and TMPDIR to folders that have it.",
        needs=(*FAILED_BUILD, "torch-extension-code"),
    ),
    cause(
        "remote-environment",
        ("ssh exited with exit code",),
        summary="A rank started over ssh failed. It doesn't inherit your shell's PATH, CUDA_HOME or "
        "modules, which may be why.",
        fix="Put those variables in .deepspeed_env, one NAME=value a line.",
        needs=("no-cuda-home", "no-nvcc", "no-ninja", "no-compiler"),
    ),
)
