"""A process that lives on after a miss, as a notebook's kernel does."""

from support.processes import run
from support.scripts import BUILDERS_ONLY

_PROGRAM = """
import os, sys
from deepspeed.ops.op_builder import CPUAdamBuilder
from dsprebuild.errors import MissError
try:
    CPUAdamBuilder().load()
except MissError:
    os.environ["DSPREBUILD_CACHE"] = sys.argv[1]
    print(CPUAdamBuilder().load().__name__)
"""


def test_a_setting_that_is_changed_after_a_miss_counts_at_the_next_load(cpu_env, cpu_cache):
    assert run(cpu_env / "bin/python", "-c", BUILDERS_ONLY + _PROGRAM, cpu_cache).stdout.endswith("cpu_adam\n")
