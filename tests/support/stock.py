"""DeepSpeed's own compile of an op for an A100, and what a compiled file holds: its kernels and its calls."""

import json
import os
import re
import shlex
from pathlib import Path

import ninja
from elftools.elf.elffile import ELFFile

import lab
from dsprebuild.model.document import fingerprint
from support.processes import run
from support.scripts import BUILDERS_ONLY

# This runs stock JIT until it has written an op's ninja file.
_WRITE_NINJA_FILE = f"""
{BUILDERS_ONLY}
import torch
from torch.utils import cpp_extension
torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
torch.cuda.device_count = lambda: 1
torch.cuda.get_device_capability = lambda device=0: (8, 0)
torch.cuda.get_device_properties = lambda device=0: types.SimpleNamespace(major=8, minor=0)
cpp_extension._run_ninja_build = lambda *_, **__: sys.exit()
from deepspeed.ops.op_builder.builder import OpBuilder
OpBuilder.has_function = lambda *_, **__: True  # This probe for libaio fails where CC is a C++ compiler.
from deepspeed.ops.op_builder.all_ops import ALL_OPS
classes = [*vars(sys.modules["deepspeed.ops.op_builder"]).values(), *map(type, ALL_OPS.values())]
{{kind.NAME: kind for kind in classes if hasattr(kind, "NAME")}}[sys.argv[1]]().jit_load()
"""

# Nothing is inlined, so every call shows which function the compiler chose. The linker joins the sections.
_NOTING_COMPILER = r"""#!/bin/bash
g++ "$@" -O0 -fno-builtin -fcallgraph-info || exit
while [ $# -gt 0 ] && [ "$1" != -o ]; do shift; done
[[ $2 = *.o && -f ${2%.o}.ci ]] || exit 0
grep '^edge: .* label: "[^"]*deepspeed/' "${2%.o}.ci" \
    | sed -E 's#.* targetname: "([^"]*:)?([^":]*)" label: "([^"]*/)?deepspeed/([^"]*):[0-9]+" \}#\4 \2#' > "$2.calls"
objcopy --add-section .calls="$2.calls" "$2" && rm "${2%.o}.ci" "$2.calls"
"""
_OWN_INITIALIZER = "__static_initialization_and_destruction"  # g++ itself calls this, once for each unit.


def noting_compiler():
    """A g++ that writes each call in DeepSpeed's sources into the object. Its folder is for what it compiles."""

    def make(folder):
        folder.mkdir()
        (folder / "g++").write_text(_NOTING_COMPILER)
        (folder / "g++").chmod(0o755)

    return lab.once(lab.ROOT / "stock" / f"compiler-{fingerprint(_NOTING_COMPILER)}", make) / "g++"


def commands(prefix, op, **variables):
    """The words of stock JIT's command for each source file, less those that name outputs."""
    variables |= {
        "DS_ACCELERATOR": "cuda",
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "CUTLASS_PATH": next(lab.BUILD_DIR.glob("toolchains/cutlass-4"), None),
    }
    run(prefix / "bin/python", "-c", _WRITE_NINJA_FILE, op, variables=variables)
    folder = Path(os.environ["TORCH_EXTENSIONS_DIR"], op)
    listing = run(Path(ninja.BIN_DIR, "ninja"), "-t", "compdb", "compile", "cuda_compile", cwd=folder).stdout
    return {
        each["file"]: shlex.split(re.sub(r" -MM?D -MF \S+| -o \S+| -c(?= )", "", each["command"]))
        for each in json.loads(listing)
    }


def compiled(prefix, command, mode):
    """The output of a command with `-c` or `-fatbin`. It takes up to minutes, so the lab keeps it."""
    packages = sorted(each.name for each in lab.site_packages(prefix).glob("*.dist-info"))
    headers = ":".join(map(str, lab.site_packages(prefix).glob("nvidia/cu1*/include")))  # The toolkit lacks cuBLAS's.

    def make(folder):
        folder.mkdir()
        run(*command, mode, "-o", folder / "output.o", variables={"CPLUS_INCLUDE_PATH": headers})

    return lab.once(lab.ROOT / "stock" / fingerprint([packages, command, mode]), make) / "output.o"


def kernels(*binaries):
    """The name and the machine code of each kernel for 8.0."""
    tools, disassembler = (lab.conda_package(f"cuda-{name} 13.0.*") / "bin" for name in ("cuobjdump", "nvdisasm"))
    found = set()
    for binary in binaries:
        listing = run(tools / "cuobjdump", "-sass", "-arch", "sm_80", binary, variables={"PATH": disassembler}).stdout
        for kernel in listing.split("Function :")[1:]:
            found.add((_without_paths(kernel.split()[0]), "".join(re.findall(r"/\* 0x([0-9a-f]{16}) \*/", kernel))))
    return found


def calls(*binaries):
    """The place, as `file:line`, and the callee of each call that `noting_compiler` saw."""
    lines = []
    for binary in binaries:
        with open(binary, "rb") as file:
            section = ELFFile(file).get_section_by_name(".calls")
            lines += section.data().decode().splitlines() if section else []
    written = [line.split() for line in lines if _OWN_INITIALIZER not in line]
    return {(os.path.normpath(place), _without_paths(callee)) for place, callee in written}


def _without_paths(symbol):
    """nvcc names a file's private functions after a digest of its path."""
    return re.sub(r"\d+(_GLOBAL__N__|_INTERNAL_)[0-9a-f]{8}_\d+_(\w+?_cu)_[0-9a-f]{8}", r"\1\2", symbol)
