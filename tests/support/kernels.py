"""Recording Triton's kernels, and running jobs on nodes that start empty."""

import json
import shutil
from pathlib import Path

import lab
from support.processes import dsprebuild, run

_JOBS = ("triton_driver.py", "triton_job.py", "constants_job.py", "inductor_job.py", "delta_rule.py")


def with_triton(release, prefix, *more):
    """Return a new environment that has this release of Triton, torch and `more`, but no DeepSpeed."""
    base, requirements = lab.TRITONS[release]
    without = ["deepspeed", *(requirement.partition("==")[0] for requirement in requirements)]
    lab.clone(lab.environment(base), prefix, without=without)
    return lab.install(prefix, "--no-deps", *requirements, *more) if requirements or more else prefix


class Cluster:
    """Each node has a home, a store and a copy of the jobs of its own. All use one cache."""

    def __init__(self, prefix, folder):
        self.prefix, self.folder = prefix, folder

    def variables(self, node):
        home = self.folder / node
        if not home.exists():
            home.mkdir()
            for name in _JOBS:
                shutil.copy(Path(__file__).with_name(name), home)
        own = {"HOME": home, "DSPREBUILD_STORE": home / "store", "TORCHINDUCTOR_CACHE_DIR": home / "inductor"}
        return own | {"TRITON_CACHE_DIR": None, "TRITON_DEFAULT_FP_FUSION": 1}

    def command(self, node, *statements, script="triton_job.py"):
        return [self.prefix / "bin/python", self.folder / node / script, *statements]

    def record(self, *statements, node="recorder", script="triton_job.py", status=0, **variables):
        """Return the report of `build`. What the job told is in its field `told`."""
        variables = self.variables(node) | variables
        command = self.command(node, *statements, "tell()", script=script)
        build = dsprebuild("build", "--record", "--json", "--", *command, variables=variables, status=status)
        return json.loads(build.stdout) | {"told": all_told(build.stderr)[-1], "stderr": build.stderr}

    def process(self, node, *statements, script="triton_job.py", **variables):
        variables = self.variables(node) | variables
        return run(*self.command(node, *statements, script=script), variables=variables)

    def job(self, node, *statements, **variables):
        """Return what the job saw."""
        [seen] = all_told(self.process(node, *statements, "tell()", **variables).stdout)
        return seen


def all_told(output):
    return [json.loads(line.removeprefix("told: ")) for line in output.splitlines() if line.startswith("told: ")]
