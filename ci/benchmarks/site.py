"""A site that fills its own holes: how soon a worker cures a job, and what a mirror asks of its upstream."""

import re
import resource
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import lab
from benchmarks.cluster import NODES, publish_ops, start_cluster
from benchmarks.row import Row
from benchmarks.timing import cost
from dsprebuild.misses.inbox import open_inbox
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from support.artifacts import open_cache
from support.nginx import nginx
from support.processes import DSPREBUILD, dsprebuild, start, torchrun, without_toolchain
from support.server import serving, stop


def measure(scratch: Path) -> Iterator[Row]:
    yield _mirror(scratch)
    yield _cure(scratch)


def _mirror(scratch):
    records = publish_ops(scratch / "origin", scratch)
    with (
        nginx(scratch / "origin", scratch / "nginx") as origin,
        serving(scratch / "mirror", "--upstream", origin) as url,
    ):
        outcome = start_cluster(url, scratch / "origin", records)
    answers = re.findall(r'"GET (\S+) \S+" \d+ (\d+)', (scratch / "nginx/access.log").read_text())
    wheels, sent = sum(path.endswith(".whl") for path, _ in answers), sum(int(size) for _, size in answers)
    return Row(
        f"{NODES:,} simulated empty nodes behind an empty mirror",
        "no mirror",
        f"{len(answers)} requests and {sent / 1e6:.2f} MB upstream in {outcome.seconds:.0f} s",
        f"{outcome.requests:,} requests and {outcome.bytes / 1e9:.1f} GB",
        f"{wheels} for {len(records)} wheels, {outcome.failures} failures",
    )


def _cure(scratch):
    """Two ranks with no compiler wait for cpu_adam. The worker has its toolchain, and no object of an earlier build."""
    prefix = lab.install(lab.clone(lab.environment("cpu"), scratch / "env"), lab.build_wheel(scratch / "dist"))
    variables = {
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
        "DSPREBUILD_ON_MISS": "wait",
    }
    variables |= {f"DSPREBUILD_{name}": scratch / name.lower() for name in ("CACHE", "STORE", "SITE_STORE")}
    others = ["--ops", "deepspeed_shm_comm,pin_memory", "--cpu", level_name(cpu_level())]
    dsprebuild("build", "--python", prefix, *others, variables=variables)
    (scratch / "build").mkdir()
    (scratch / "build/toolchains").symlink_to(lab.BUILD_DIR / "toolchains")
    variables["DSPREBUILD_BUILD_DIR"] = scratch / "build"

    def job():
        return cost(*without_toolchain(prefix), *torchrun(prefix), variables=variables)

    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with start(*DSPREBUILD, "worker", "--python", prefix, variables=variables, stderr=subprocess.DEVNULL) as worker:
        try:
            started, waited = time.time(), job()
        finally:
            stop(worker)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    workers_cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime - waited.cpu
    [report] = open_inbox(open_cache(scratch / "cache").storage).reports()
    seconds = started + waited.wall - report.last

    (scratch / "again").mkdir()
    (scratch / "again/toolchains").symlink_to(lab.BUILD_DIR / "toolchains")
    fresh = {"DSPREBUILD_BUILD_DIR": scratch / "again", "DSPREBUILD_CACHE": scratch / "another-cache"}
    build = cost(
        *DSPREBUILD, "build", "--python", prefix, "--ops", report.op, "--cpu", report.cpu, variables=variables | fresh
    )
    return Row(
        f"from a miss of {report.op} to a waiting job's eighth step, with a worker",
        "`build` of that op alone",
        f"{seconds:.0f} s ({workers_cpu:.0f} s of the worker's CPU)",
        f"{build.wall:.0f} s ({build.cpu:.0f} s of CPU)",
        f"{seconds - build.wall:+.0f} s",
    )
