"""Timing whole commands."""

import os
import tempfile
import time
from typing import NamedTuple

from support.processes import start


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float  # the peak memory of the largest process


def cost(*command, **options):
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = start(*command, stdout=output, stderr=output, **options)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - started
        output.seek(0)
        assert not process.returncode, output.read()
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def ms(seconds):
    return f"{seconds * 1000:,.1f} ms"


def stock(prefix, jit_folder):
    """The variables for DeepSpeed's own JIT in an environment."""
    return {"TORCH_EXTENSIONS_DIR": jit_folder, "PATH": f"{prefix}/bin:{os.environ['PATH']}"}
