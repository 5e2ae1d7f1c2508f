"""A package that compiles in its setup.py, beside pip's build of it."""

import lab
from benchmarks.row import Row
from benchmarks.timing import cost
from support import packages
from support.processes import DSPREBUILD, run


def measure(scratch):
    base, work = lab.environment("cu124"), f"cu124: `{packages.CAUSAL_CONV1D}` for `8.0`"
    build = [*DSPREBUILD, "build", "--python", base, "--arch", "8.0", "--package"]
    run(*build, packages.TOY, "--cache", scratch / "rehearsal")  # This installs the toolchain.
    (scratch / "build").mkdir()
    (scratch / "build/toolchains").symlink_to(lab.BUILD_DIR / "toolchains")
    build += [packages.CAUSAL_CONV1D, "--cache", scratch / "cache"]
    ours, again = (cost(*build, variables={"DSPREBUILD_BUILD_DIR": scratch / "build"}) for _ in range(2))

    command, variables = packages.pip_wheel(base, packages.CAUSAL_CONV1D, scratch / "stock")
    theirs = cost(*command, variables=variables | packages.toolkit_for_stock(base, scratch / "toolkit"))
    peer = "`pip wheel`, which builds its four archs"
    yield Row(work, peer, f"{ours.cpu:.0f} s", f"{theirs.cpu:.0f} s", f"{ours.cpu / theirs.cpu:.2f} of the CPU time")
    sizes = [next(scratch.glob(each)).stat().st_size / 1e6 for each in ("cache/v3/wheels/*/*.whl", "stock/*.whl")]
    yield Row("the size of that wheel", peer, f"{sizes[0]:.0f} MB", f"{sizes[1]:.0f} MB", f"{sizes[0] / sizes[1]:.2f}")
    yield Row("the same `build` again", "", f"{again.wall:.1f} s")
