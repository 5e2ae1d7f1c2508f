"""A site that fills its own holes: how soon a worker cures a job, and what a mirror asks of its upstream."""

import asyncio
import random
import re
import resource
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import lab
from benchmarks.row import Row
from benchmarks.server import NODES, OPS, failures_of_cluster
from benchmarks.timing import cost
from dsprebuild.cache.misses.inbox import open_inbox
from dsprebuild.model.cpu import level_name
from dsprebuild.node.cpu import cpu_level
from support.artifacts import open_cache, publish
from support.nginx import nginx
from support.processes import DSPREBUILD, dsprebuild, start, torchrun, without_toolchain
from support.server import serving, stop

_REFRESH_SECONDS = 10  # the server's default


def measure(scratch: Path) -> list[Row]:
    return [_mirror(scratch), _cure(scratch)]


def _mirror(scratch):
    cache = open_cache(scratch / "origin")
    records = [publish(cache, scratch, op, binary=random.Random(op).randbytes(size)) for op, size in OPS.items()]
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with (
        nginx(scratch / "origin", scratch / "nginx") as origin,
        serving(scratch / "mirror", "--upstream", origin) as url,
    ):
        started = time.monotonic()
        failures = asyncio.run(failures_of_cluster(urlsplit(url).port, records))
        seconds = time.monotonic() - started
    paths = re.findall(r'"GET (\S+)', (scratch / "nginx/access.log").read_text())
    wheels = sum(path.endswith(".whl") for path in paths)
    most_indexes = (len(records) + 1) * (1 + seconds // _REFRESH_SECONDS)
    return Row(
        f"{NODES:,} simulated empty nodes behind an empty mirror",
        "no mirror",
        f"each wheel once, each index once in {_REFRESH_SECONDS} s",
        f"{len(paths)} requests upstream in {seconds:.0f} s",
        f"{3 * len(records) * NODES:,} requests",
        f"{wheels} for {len(records)} wheels, {failures} failures",
        failures == 0 and wheels == len(records) and len(paths) - wheels <= most_indexes,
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
        "at most 20 s more",
        f"{seconds:.0f} s ({workers_cpu:.0f} s of the worker's CPU)",
        f"{build.wall:.0f} s ({build.cpu:.0f} s of CPU)",
        f"{seconds - build.wall:+.0f} s",
        seconds <= build.wall + 20,
    )
