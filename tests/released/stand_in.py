"""An environment with just the files of torch and DeepSpeed that dsprebuild reads. It is made in milliseconds.

The artifacts in `tests/stored/` were published for it. So torch's version and build IDs, and the text of `SOURCE`,
can never change. Other files may be added.
"""

import struct

import lab

PYTHON = "3.11"  # The stored examples are for this Python.
SOURCE, SOURCE_TEXT = "ops/csrc/op.cpp", "// the op\n"
BUILDERS = {
    "async_io": "AsyncIOBuilder",
    "cpu_adam": "CPUAdamBuilder",
    "fused_adam": "FusedAdamBuilder",
    "pin_memory": "PinMemoryBuilder",
    "quantizer": "QuantizerBuilder",
}
LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so", "libc10_cuda.so", "libtorch_cuda.so")

_BASE_BUILDER = """
def installed_cuda_version():
    return 12, 4

class OpBuilder:
    def __init__(self):
        self.name = self.NAME
    def has_function(self, *arguments):
        return True
    def is_compatible(self, verbose=False):
        return True
    def load(self, verbose=False):
        return self.jit_load(verbose)
    def jit_load(self, verbose=False):
        return "compiled by DeepSpeed"
"""
_BUILDER = """
from .builder import OpBuilder

class {name}(OpBuilder):
    NAME = "{op}"
"""
_ACCELERATOR = """
class Accelerator:
    _name = "cuda"
    def get_op_builder(self, name):
        from deepspeed.ops import op_builder
        return getattr(op_builder, name)

get_accelerator = Accelerator
"""
FILES = {
    "torch/__init__.py": "",
    "torch/_C.cpython-311-x86_64-linux-gnu.so": "",
    "torch/version.py": "__version__ = '2.5.1+cu124'\ncuda = '12.4'\n",
    "deepspeed/__init__.py": "",
    "deepspeed/git_version_info_installed.py": "version='0.15.4'\n",
    "deepspeed/accelerator/__init__.py": _ACCELERATOR,
    "deepspeed/accelerator/cpu_accelerator.py": "# It offers CPUAdamBuilder.\n",
    "deepspeed/ops/__init__.py": "",
    "deepspeed/ops/op_builder/__init__.py": "".join(f"from .{op} import {name}\n" for op, name in BUILDERS.items()),
    "deepspeed/ops/op_builder/builder.py": _BASE_BUILDER,
    f"deepspeed/{SOURCE}": SOURCE_TEXT,
} | {f"deepspeed/ops/op_builder/{op}.py": _BUILDER.format(name=name, op=op) for op, name in BUILDERS.items()}
_NODE = '{"format": 1, "arch": "8.0", "driver": "12.4", "cpu": "x86-64-v3", "glibc": "2.28"}'
_SLURM = {
    "sinfo": "printf '%s\\n' 'gpu01|gpu*|idle|gpu:4' 'gpu02|gpu*|idle|gpu:4' 'gpu03|gpu*|down|gpu:4'",
    "srun": f"echo '{_NODE}'",
    "scontrol": "echo 'gpu[01-02]'",
}


def make_environment(prefix, packages):
    """A virtual environment with the stand-ins, and with links to all that is in the folder `packages`."""
    interpreter, site = lab.interpreter(PYTHON), prefix / f"lib/python{PYTHON}/site-packages"
    for name, text in FILES.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    (site / "torch/lib").mkdir()
    for number, name in enumerate(LIBRARIES):
        (site / "torch/lib" / name).write_bytes(library(build_id=bytes([number]) * 20))
    for entry in packages.iterdir():
        (site / entry.name).symlink_to(entry)
    (prefix / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\ninclude-system-site-packages = false\n")
    (prefix / "bin").mkdir()
    (prefix / "bin/python").symlink_to(interpreter)
    return prefix


def add_builders(prefix, **names):
    """Give the stand-in DeepSpeed more ops, each with the name of its builder."""
    folder = lab.site_packages(prefix) / "deepspeed/ops/op_builder"
    for op, name in names.items():
        (folder / f"{op}.py").write_text(_BUILDER.format(name=name, op=op))
        with (folder / "__init__.py").open("a") as file:
            file.write(f"from .{op} import {name}\n")


def add_slurm(site):
    """Put stand-ins for Slurm's programs on the site's PATH."""
    for name, line in _SLURM.items():
        site.write(f"bin/{name}", f"#!/bin/sh\n{line}\n", 0o755)


def library(build_id):
    """An ELF file for x86-64 whose only segment is a note with the build ID."""
    note = struct.pack("<III4s", 4, len(build_id), 3, b"GNU") + build_id
    header = struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\x02\x01\x01", 3, 62, 1, 0, 64, 0, 0, 64, 56, 1, 64, 0, 0)
    return header + struct.pack("<IIQQQQQQ", 4, 4, 120, 0, 0, len(note), len(note), 4) + note
