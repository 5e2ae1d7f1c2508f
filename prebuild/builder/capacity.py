"""This module works out how many compilers the machine can run at once."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

BYTES_PER_COMPILE = 2 * 2**30


def default_jobs(root: Path = Path("/"), bytes_per_job: int = BYTES_PER_COMPILE) -> int:
    """Return as many jobs as the cores and the free memory allow."""
    return max(1, min(_limits(root, bytes_per_job)))


def extra_jobs(jobs: int, root: Path = Path("/")) -> int:
    """Return how many more compilers fit into the free memory, if `jobs` may use every core anyway."""
    cores, room = _limits(root, BYTES_PER_COMPILE)
    return max(room - jobs, 0) if jobs >= cores else 0


def _limits(root: Path, bytes_per_job: int) -> tuple[int, int]:
    """Return the number of jobs that the cores allow and that the memory does, within this process's cgroups."""
    cores: list[float] = [len(os.sched_getaffinity(0))]
    memory = [1024 * size for size in _numbers(root / "proc/meminfo", r"MemAvailable:\s*(\d+)")]
    for group in _cgroups(root):
        used = sum(_numbers(group / "memory.stat", r"\b(?:anon|total_rss) (\d+)"))  # A job may be running beside us.
        memory += [limit - used for name in ("memory.max", "memory.limit_in_bytes") for limit in _numbers(group / name)]
        old_quota = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        quota = _numbers(group / "cpu.max") or old_quota
        if len(quota) == 2 and quota[0] > 0:
            cores.append(quota[0] / quota[1])
    most = math.ceil(min(cores))
    return most, min((size // bytes_per_job for size in memory), default=most)


def _cgroups(root: Path) -> Iterator[Path]:
    """Yield our cgroups and their parents. Version 1 has a tree for each controller, and version 2 has just one."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents):
            yield root / "sys/fs/cgroup" / controllers / group.relative_to("/")


def _numbers(file: Path, pattern: str = r"-?\d+") -> list[int]:
    return [int(number) for number in re.findall(pattern, _text(file))]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
