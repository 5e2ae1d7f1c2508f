"""Whole builds beside DeepSpeed's own two ways of compiling."""

import os
import zipfile

import lab
from benchmarks.row import Row
from benchmarks.timing import cost, stock
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from dsprebuild.node.finding import find_environment
from dsprebuild.providers.catalog import training_set
from support.packages import toolkit_for_stock
from support.processes import DSPREBUILD, run

ARCHS = "7.0;7.5;8.0"
_JIT = """
import sys
from deepspeed.ops.op_builder.all_ops import ALL_OPS
for op in sys.argv[1:]:
    ALL_OPS[op].load()
"""


def measure(scratch):
    yield from cuda(scratch / "cuda")
    yield from cpu(scratch / "cpu")


def _ours(prefix, scratch, *arguments):
    """Build for this CPU's level alone, as the peers do, and with no objects. A rehearsal installs what is lacking."""
    build = [*DSPREBUILD, "build", "--python", prefix, "--cpu", level_name(cpu_level()), *arguments]
    run(*build, "--cache", scratch / "rehearsal")
    (scratch / "build").mkdir(parents=True)
    (scratch / "build/toolchains").symlink_to(lab.BUILD_DIR / "toolchains")
    return cost(*build, "--cache", scratch / "cache", variables={"DSPREBUILD_BUILD_DIR": scratch / "build"})


def _share(work, peer, kind, ours, theirs):
    figures = f"{ours:.0f} s", f"{theirs:.0f} s", f"{ours / theirs:.2f} of the {kind} time"
    return Row(work, peer, *figures)


def _memory(peer, ours, theirs):
    figures = f"{ours.megabytes:,.0f} MB", f"{theirs.megabytes:,.0f} MB", f"{ours.megabytes / theirs.megabytes:.2f}"
    return Row("the peak memory of that build's largest process", peer, *figures)


def _binary_bytes(wheels):
    archives = [zipfile.ZipFile(wheel) for wheel in wheels]
    return sum(each.file_size for archive in archives for each in archive.infolist() if each.filename.endswith(".so"))


def cuda(scratch):
    base = lab.environment("cu124")
    ours = _ours(base, scratch, "--ops", "fused_adam,cpu_adam", "--arch", ARCHS)
    variables = {
        **toolkit_for_stock(base, scratch / "toolkit"),
        "DS_BUILD_FUSED_ADAM": 1,
        "DS_BUILD_CPU_ADAM": 1,
        "DS_ACCELERATOR": "cuda",
        "TORCH_CUDA_ARCH_LIST": ARCHS,
        "PATH": f"{base}/bin:{os.environ['PATH']}",
    }
    wheel = ["wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", scratch / "stock"]
    theirs = cost(base / "bin/python", "-m", "pip", *wheel, "deepspeed==0.15.4", variables=variables)
    work, peer = f"cu124: `fused_adam` and `cpu_adam` for `{ARCHS}`, checks included", "`DS_BUILD_*=1 pip wheel`"
    yield _share(work, peer, "wall", ours.wall, theirs.wall)
    yield _memory(peer, ours, theirs)
    ours, theirs = (_binary_bytes(scratch.glob(pattern)) / 1e6 for pattern in ("cache/wheels/*/*.whl", "stock/*.whl"))
    yield Row("the size of those binaries", peer, f"{ours:.1f} MB", f"{theirs:.1f} MB", f"1/{theirs / ours:.0f}")


def cpu(scratch):
    base, peer = lab.environment("cpu"), "JIT of the same ops"
    ours = _ours(base, scratch, "--accelerator", "cpu")
    ops = training_set(find_environment(str(base)), "cpu")
    theirs = cost(base / "bin/python", "-c", _JIT, *ops, variables=stock(base, scratch / "jit"))
    yield _share("cpu: the training set", peer, "CPU", ours.cpu, theirs.cpu)
    yield _memory(peer, ours, theirs)
