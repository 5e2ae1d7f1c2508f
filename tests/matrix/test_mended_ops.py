"""Real ops of the releases that have known defects, built with their mends and run."""

import signal

import pytest

import lab
from dsprebuild.builder.toolchain import managed_gcc, managed_glibc
from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.builder.toolchain.managed import managed_compiler
from dsprebuild.model.cpu import level_name
from dsprebuild.model.defects import mended
from dsprebuild.model.manifest import BROKEN_CHECK
from dsprebuild.node.facts import cpu_level
from support.artifacts import settings
from support.processes import dsprebuild, dsprebuild_json, run

STRIDED = "mended: non-contiguous tensors"
MENDS = {
    "cpu_adam": [STRIDED],
    "cpu_adagrad": ["mended: weight decay", STRIDED],
    "cpu_lion": ["mended: Lion's step size", STRIDED],
    "fused_adam": ["mended: adam_w_mode", STRIDED],
}

# The file may grow to argv[2] bytes, as on a disk that fills up. It is then read into a buffer that is too long.
WRITE = """
import os, resource, sys, torch
sys.path.insert(0, sys.argv[1])
import async_io
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
handle = async_io.aio_handle(2**13, 2, False, sys.argv[3] == "overlapped", 1)
tensor = handle.new_cpu_locked_tensor(5 * 2**12, torch.empty(0, dtype=torch.uint8))
handle.sync_pwrite(tensor, "tensor")
handle.sync_pread(handle.new_cpu_locked_tensor(8 * 2**12, tensor), "tensor")
print(os.path.getsize("tensor"))
"""

NAN_AMONG_NUMBERS = """
#include <cstdio>
#include "shm.h"
int main() {
    const float values[] = {NAN, 1, 1, 1};
    uint16x4_t halves = cvt_fp32_to_bf16(vld1q_f32(values));
    for (int lane = 0; lane < 4; lane++) printf("%x ", halves[lane]);
}
"""


def build(base, release, accelerator, ops):
    prefix = lab.extended(base, f"deepspeed-{release}", f"deepspeed=={release}")
    wanted = ["--python", prefix, "--accelerator", accelerator, "--ops", ops]
    gpu = ["--arch", "8.0"] if accelerator == "cuda" else []
    return wanted, dsprebuild_json("build", *wanted, *gpu, "--cpu", level_name(cpu_level()))["published"]


@pytest.mark.parametrize(
    ("base", "release", "accelerator", "ops"),
    [
        ("cu117", "0.9.2", "cpu", "cpu_adam"),
        ("cu117", "0.12.6", "cpu", "cpu_adam,cpu_adagrad,cpu_lion"),
        ("cu124", "0.16.9", "cpu", "fused_adam"),
        ("cu130", "0.19.7", "cuda", "cpu_adam,cpu_adagrad,cpu_lion"),
    ],
)
def test_mended_optimizers_pass_the_reference_checks(base, release, accelerator, ops):
    _, published = build(base, release, accelerator, ops)
    checks = {each["op"]: each["checks"] for each in published}
    assert {op: [each for each in checks[op] if each.startswith("mended")] for op in checks} == {
        op: MENDS[op] for op in ops.split(",")
    }
    assert all("ran fp32" in each and BROKEN_CHECK not in each for each in checks.values())


@pytest.mark.parametrize("mode", ["sequential", "overlapped"])
def test_async_io_stops_at_a_failed_or_short_write_but_not_at_the_end_of_a_file(mode, tmp_path):
    wanted, _ = build("cu124", "0.16.9", "cpu", "async_io")
    dsprebuild("fetch", *wanted)
    job = [wanted[1] / "bin/python", "-c", WRITE, next(tmp_path.glob("store/**/async_io.so")).parent]
    assert run(*job, 2**20, mode, cwd=tmp_path).stdout == f"{5 * 2**12}\n"
    for limit, cause in [(2**14, "File too large"), (3 * 2**12, "cut short")]:
        (tmp_path / "tensor").unlink()
        assert cause in run(*job, limit, mode, cwd=tmp_path, status=-signal.SIGABRT).stderr


def test_a_nan_spoils_no_other_element_on_arm(cpu_base, tmp_path):
    """This runs under QEMU."""
    conda = Conda(settings(build_dir=lab.BUILD_DIR))
    compiler = managed_compiler(conda, managed_gcc((), "aarch64"), managed_glibc((2, 13)), "aarch64")
    name = "ops/csrc/cpu/comm/arm64/shm.h"
    stock = {name: (lab.site_packages(cpu_base) / "deepspeed" / name).read_bytes()}
    (tmp_path / "main.cpp").write_text(NAN_AMONG_NUMBERS)
    results = []
    for sources in (stock, mended(stock, "aarch64")):
        (tmp_path / "shm.h").write_bytes(sources[name])
        run(compiler.path, "-static", "main.cpp", cwd=tmp_path)
        results.append(run("qemu-aarch64", tmp_path / "a.out").stdout.split())
    assert results == [["ffff", "ffff", "3f80", "3f80"], ["ffff", "3f80", "3f80", "3f80"]]
