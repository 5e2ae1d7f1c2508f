"""Whole builds beside DeepSpeed's own two ways of compiling. Toolchains are installed beforehand."""

import os
import zipfile

import lab
from benchmarks.row import Row
from benchmarks.timing import cost, stock
from dsprebuild.model.cpu import level_name
from dsprebuild.node.cpu import cpu_level
from dsprebuild.providers import find_installation
from support.processes import DSPREBUILD, run

ARCHS = "7.0;7.5;8.0"
_JIT = """
import sys
from deepspeed.ops.op_builder.all_ops import ALL_OPS
for op in sys.argv[1:]:
    ALL_OPS[op].load()
"""


def measure(scratch):
    yield from _cuda(scratch / "cuda")
    yield _cpu(scratch / "cpu")


def _ours(prefix, scratch, *arguments):
    """With no object from an earlier build."""
    build = [*DSPREBUILD, "build", "--python", prefix, "--cpu", level_name(cpu_level()), *arguments]
    run(*build, "--cache", scratch / "rehearsal")
    (scratch / "build").mkdir()
    (scratch / "build/toolchains").symlink_to(lab.BUILD_DIR / "toolchains")
    return cost(*build, "--cache", scratch / "cache", variables={"DSPREBUILD_BUILD_DIR": scratch / "build"})


def _binary_bytes(wheels):
    archives = [zipfile.ZipFile(wheel) for wheel in wheels]
    return sum(each.file_size for archive in archives for each in archive.infolist() if each.filename.endswith(".so"))


def _toolkit_for_stock(prefix, home):
    """Our nvcc and torch's libraries, laid out as the whole toolkit that DeepSpeed's setup.py expects."""
    nvcc, packages = lab.BUILD_DIR / "toolchains/nvcc-12.4", lab.site_packages(prefix) / "nvidia"
    (home / "lib64").mkdir(parents=True)
    (home / "bin").symlink_to(nvcc / "bin")
    (home / "include").symlink_to(nvcc / "targets/x86_64-linux/include")
    for library in packages.glob("cu*/lib/lib*.so.[0-9][0-9]"):
        (home / "lib64" / library.stem).symlink_to(library)
    return {"CUDA_HOME": home, "CPATH": ":".join(map(str, packages.glob("cu[brs]*/include")))}


def _cuda(scratch):
    base = lab.environment("cu124")
    ours = _ours(base, scratch, "--ops", "fused_adam,cpu_adam", "--arch", ARCHS).wall
    variables = {
        **_toolkit_for_stock(base, scratch / "toolkit"),
        "DS_BUILD_FUSED_ADAM": 1,
        "DS_BUILD_CPU_ADAM": 1,
        "DS_ACCELERATOR": "cuda",
        "TORCH_CUDA_ARCH_LIST": ARCHS,
        "PATH": f"{base}/bin:{os.environ['PATH']}",
    }
    wheel = ["wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", scratch / "stock"]
    theirs = cost(base / "bin/python", "-m", "pip", *wheel, "deepspeed==0.15.4", variables=variables).wall
    work, peer = f"cu124: `fused_adam` and `cpu_adam` for `{ARCHS}`, checks included", "`DS_BUILD_*=1 pip wheel`"
    yield Row(
        work,
        peer,
        "0.4 of the wall time",
        f"{ours:.0f} s",
        f"{theirs:.0f} s",
        f"{ours / theirs:.2f}",
        ours <= 0.4 * theirs,
    )
    ours, theirs = (_binary_bytes(scratch.glob(pattern)) / 1e6 for pattern in ("cache/wheels/*/*.whl", "stock/*.whl"))
    yield Row(
        "the size of those binaries",
        peer,
        "1/8",
        f"{ours:.1f} MB",
        f"{theirs:.1f} MB",
        f"1/{theirs / ours:.0f}",
        ours <= theirs / 8,
    )


def _cpu(scratch):
    base = lab.environment("cpu")
    ours = _ours(base, scratch, "--accelerator", "cpu").cpu
    ops = find_installation(str(base)).provider.default_ops("cpu")
    theirs = cost(base / "bin/python", "-c", _JIT, *ops, variables=stock(base, scratch / "jit")).cpu
    figures = f"{ours:.0f} s", f"{theirs:.0f} s", f"{ours / theirs:.2f}"
    return Row("cpu: the training set", "JIT of the same ops", "0.6 of the CPU time", *figures, ours <= 0.6 * theirs)
