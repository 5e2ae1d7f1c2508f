"""From a failed job to one that can start, with `fix` run from outside the job's environment."""

import os
import signal
import time

import lab
from benchmarks.row import Row
from benchmarks.timing import cost
from support.processes import DSPREBUILD, as_a_user, run, start, torchrun, without_toolchain


def measure(scratch):
    """The first environment starts with nothing. The second finds the first's ops in the cache."""
    variables = as_a_user(scratch) | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"DSPREBUILD_BUILD_DIR": scratch / "build", "DSPREBUILD_STORE": scratch / "store"}
    prefix, fix = _failed_job(scratch / "first", variables)
    wall, cpu = _until_the_job_can_start(fix, variables)
    run(*without_toolchain(prefix), *torchrun(prefix), variables=variables)
    yield Row("`fix --log job.out --ops cpu_adam`, with no toolchain at hand", "", f"{wall:.0f} s ({cpu:.0f} s of CPU)")
    for installer, without in [("pip", []), ("uv", ["pip"])]:
        _, fix = _failed_job(scratch / installer, variables, without)
        wall, cpu, _ = cost(*fix, variables=variables | {"DSPREBUILD_STORE": scratch / installer / "store"})
        yield Row(f"the same with the ops in a cache, through {installer}", "", f"{wall:.1f} s ({cpu:.1f} s of CPU)")
    wall, cpu, _ = cost(*fix, variables=variables)
    yield Row("the same with the hook installed", "", f"{wall:.1f} s ({cpu:.1f} s of CPU)")


def _failed_job(folder, variables, without=()):
    """Return the environment, and the command that fixes it."""
    prefix = lab.clone(lab.environment("cpu"), folder / "env", copy=["deepspeed"], without=without)
    failed = run(*without_toolchain(prefix), *torchrun(prefix), variables=variables, status=1)
    (log := folder / "job.out").write_text(failed.stdout + failed.stderr)
    flags = ["--log", log, "--python", prefix, "--ops", "cpu_adam", "--toolchain", "managed", "--yes"]
    return prefix, [*DSPREBUILD, "fix", *flags]


def _until_the_job_can_start(fix, variables):
    started = time.perf_counter()
    with start(*fix, variables=variables, stderr=None) as process:
        assert any(line.startswith("Done") for line in process.stdout)
        wall = time.perf_counter() - started
        process.send_signal(signal.SIGTERM)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    return wall, usage.ru_utime + usage.ru_stime
