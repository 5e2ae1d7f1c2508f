"""Timing whole commands."""

import os
import resource
import time
from typing import NamedTuple

from support.processes import run


class Cost(NamedTuple):
    wall: float
    cpu: float


def cost(*command, **options):
    def cpu():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    started, used = time.perf_counter(), cpu()
    run(*command, **options)
    return Cost(time.perf_counter() - started, cpu() - used)


def stock(prefix, jit_folder):
    """The variables for DeepSpeed's own JIT in an environment."""
    return {"TORCH_EXTENSIONS_DIR": jit_folder, "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
