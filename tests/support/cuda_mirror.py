"""A local mirror in the layout of NVIDIA's redistributable archives, made from Debian's CUDA 11.8.

Its archives hold the same programs as NVIDIA's but have other hashes, so the command that uses it gets other pins.
"""

import hashlib
import json
import shutil
import sys

import lab
from dsprebuild.builder.cuda.nvidia import ARCHIVES
from support.debian_cuda import debian_cuda

_TOOLS = "lib/nvidia-cuda-toolkit"
_LIBRARIES = "lib/x86_64-linux-gnu"
# Each archive's folders, with the files of Debian's /usr for them. A file goes into the first archive that names it.
_CONTENTS = {
    "cuda_nvcc": {
        "bin": [f"{_TOOLS}/bin/nvcc", f"{_TOOLS}/bin/crt", "bin/cudafe++", "bin/fatbinary", "bin/nvlink", "bin/ptxas"],
        "nvvm/bin": [f"{_TOOLS}/bin/cicc"],
        "nvvm": [f"{_TOOLS}/libdevice"],
        "include": ["include/crt", "include/fatbinary_section.h"],
    },
    "cuda_cccl": {"include": ["include/cub", "include/thrust", "include/cuda", "include/nv"]},
    "cuda_profiler_api": {"include": ["include/cuda_profiler_api.h", "include/cudaProfiler.h"]},
    "libcublas": {"include": ["include/cublas*"]},
    "libcurand": {"include": ["include/curand*"], "lib": [f"{_LIBRARIES}/libcurand.so.10*"]},
    "libcusolver": {"include": ["include/cusolver*"]},
    "libcusparse": {"include": ["include/cusparse*"]},
    "cuda_cudart": {"include": ["include/*"], "lib": [f"{_LIBRARIES}/libcudart.so.11*"]},
}
_PROFILE = """
TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(TOP)/nvvm/bin:$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
"""
_WITH_PINS = """
import json, sys
from dsprebuild.builder.cuda import nvidia
from dsprebuild.cli import main
nvidia.ARCHIVES = [nvidia.Archive(*row) for row in json.load(open(sys.argv.pop(1)))]
main()
"""


def mirror():
    return lab.once(lab.ROOT / "cuda-mirror", _make)


def unpacked(component):
    """The folder that the archive was packed from."""
    return next(mirror().glob(f"unpacked/{component}-*"))


def dsprebuild_with_its_pins(python=sys.executable):
    """The start of a command that accepts the mirror's archives."""
    return [python, "-c", _WITH_PINS, mirror() / "pins.json"]


def _make(root):
    usr, taken, pins = debian_cuda() / "usr", set(), []
    for component, folders in _CONTENTS.items():
        [archive] = [each for each in ARCHIVES if each.component == component]
        top = root / "unpacked" / archive.filename.removesuffix(".tar.xz")
        for folder, patterns in folders.items():
            (top / folder).mkdir(parents=True, exist_ok=True)
            files = {file for pattern in patterns for file in usr.glob(pattern)} - taken
            lab.run("cp", "-al", *files, top / folder)
            taken |= files
        if component == "cuda_nvcc":
            (top / "bin/nvcc.profile").write_text(_PROFILE)
        shutil.copy(usr / "share/doc/libcurand10/copyright", top / "LICENSE")
        (file := root / archive.path).parent.mkdir(parents=True)
        lab.run("tar", "-I", "xz -0", "-cf", file, "-C", top.parent, top.name)
        pins.append(archive._replace(size=file.stat().st_size, sha256=hashlib.sha256(file.read_bytes()).hexdigest()))
    (root / "pins.json").write_text(json.dumps(pins))
