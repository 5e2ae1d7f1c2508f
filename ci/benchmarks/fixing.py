"""From a failed job to training, with `fix` run from outside the job's environment."""

import time

import lab
from benchmarks.row import Row
from support.processes import DSPREBUILD, as_a_user, run, torchrun, without_toolchain


def measure(scratch):
    """The first run starts with nothing. The second has the first's toolchain, and none of its objects."""
    for number, how in enumerate(["with no toolchain at hand", "with the toolchain at hand"]):
        folder = scratch / str(number)
        (folder / "build").mkdir(parents=True)
        if number:
            (folder / "build/toolchains").symlink_to(scratch / "0/build/toolchains")
        yield Row(f"from a failed job to training with `fix --ops cpu_adam`, {how}", "", _journey(folder))


def _journey(folder):
    prefix = lab.clone(lab.environment("cpu"), folder / "env", copy=["deepspeed"])
    node, variables = (
        without_toolchain(prefix),
        as_a_user(folder) | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"},
    )
    failed = run(*node, *torchrun(prefix), variables=variables, status=1)
    (folder / "job.out").write_text(failed.stdout + failed.stderr)
    started = time.perf_counter()
    fix = [*DSPREBUILD, "fix", "--log", folder / "job.out", "--python", prefix, "--ops", "cpu_adam", "--yes"]
    fix += ["--toolchain", "managed"]
    run(*fix, variables=variables | {"DSPREBUILD_BUILD_DIR": folder / "build"})
    fixed = time.perf_counter()
    run(*node, *torchrun(prefix), variables=variables)
    return f"{fixed - started:.0f} s, then {time.perf_counter() - fixed:.0f} s for the job"
