"""Builds are spread over the cluster as a job array, with an array task for each op or share of a package."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..builder.build import Builder
from ..builder.capacity import default_jobs
from ..builder.compile import time_left
from ..builder.package.compile import Tools
from ..builder.plan import Build, Failure, Outcome, Plan
from ..cache.publisher import Publisher
from ..cache.reader import Cache
from ..errors import BuildError
from ..messages import say
from ..model.ops import OpChoice
from ..model.request import BuildRequest
from ..node.environment import Environment
from ..providers.package.steps import Step
from ..settings import load_settings
from ..slurm.array import run_array
from .matrix import Job

_CPUS = 4
_MOST_SHARES = 100
_CACHE_VARIABLE = "DSPREBUILD_CACHE_OF_JOB_{}"


class ArrayTask(NamedTuple):
    """This is what one array task builds. It is saved to a file, so it holds no settings, which may hold secrets."""

    job: int
    name: str
    environment: Environment
    request: BuildRequest
    builds: list[Build]


def run_on_cluster(planned: Sequence[tuple[Job, Plan]], sbatch: Mapping[str, str]) -> list[Outcome]:
    """Return the outcome of each job, as if it had run here."""
    outcomes = [Outcome(plan, [], []) for _, plan in planned]
    tasks = [task for number, (job, plan) in enumerate(planned) for task in _tasks_of(number, job, plan)]
    if not tasks:
        return outcomes
    for job, _ in planned:
        Publisher(Cache.open(job.settings)).prepare()  # A cache that refuses us should do so before we queue.
    caches = {_CACHE_VARIABLE.format(number): job.settings.cache for number, (job, _) in enumerate(planned)}
    folder = load_settings(Path(sys.prefix)).build_dir / "slurm"
    options = {"cpus-per-task": str(planned[0][0].compilers or _CPUS), **sbatch}
    for done, ended in enumerate(run_array(_run_task, tasks, folder, options, caches), 1):
        task = tasks[ended.item]
        lost = [Failure(build.op, build.hardware, ended.error) for build in task.builds]
        result = ended.value or Outcome(Plan([], [], []), [], lost)
        whole = outcomes[task.job]
        whole.published.extend(result.published)
        whole.failures.extend(each._replace(reason=f"{each.reason} (log: {ended.log})") for each in result.failures)
        whole.plan.refusals.extend(refusal for refusal in result.plan.refusals if refusal not in whole.plan.refusals)
        say(f"[{done}/{len(tasks)}] {task.name}: {'done' if result.succeeded else 'failed'}")
    return outcomes


def _tasks_of(number: int, job: Job, plan: Plan) -> Iterator[ArrayTask]:
    """Split a plan into array tasks. An op stays with its prerequisites, because it is checked together with them."""
    groups: list[set[str]] = []
    for build in plan.builds:
        ops = {build.op, *build.recipe.loads_first}
        groups = [group for group in groups if not group & ops] + [ops.union(*(g for g in groups if g & ops))]
    for group in groups:
        builds = [build for build in plan.builds if build.op in group]
        names = tuple(sorted({build.op for build in builds}))
        request = job.request._replace(ops=OpChoice(names, job.request.ops.named & group), packages=())
        yield ArrayTask(number, f"{job.name}-{names[0]}", job.environment, request, builds)


def _run_task(task: ArrayTask) -> Outcome:
    """This runs on the compute node."""
    prefix, cache = task.environment.prefix, os.environ[_CACHE_VARIABLE.format(task.job)]
    settings = load_settings(prefix, task.environment.path)
    if settings.cache != cache:  # A cache that the settings files name must keep the token from those files.
        settings = load_settings(prefix, task.environment.path, cache=cache)
    jobs = min(default_jobs(), int(os.environ.get("SLURM_CPUS_PER_TASK", _CPUS)))
    return Builder(task.environment, task.request, settings, jobs=jobs, name=task.name).run()


def compile_on_cluster(
    sbatch: Mapping[str, str], compilers: int | None, tools: Tools, steps: Sequence[Step], memory: int
) -> None:
    """Share a package's files among array tasks, which keep their objects in the build folder."""
    number = min(math.ceil(len(steps) / (compilers or _CPUS)), _MOST_SHARES)
    shares = [(tools, steps[first::number], memory) for first in range(number)]
    folder = load_settings(Path(sys.prefix)).build_dir / "slurm"
    options, started, errors = {"cpus-per-task": str(compilers or _CPUS), **sbatch}, time.monotonic(), []
    for done, ended in enumerate(run_array(_compile_share, shares, folder, options, {}), 1):
        if ended.error:
            errors.append(f"{ended.error} (log: {ended.log})")
        left = time_left(time.monotonic() - started, done, number, 1)
        say(f"[{done}/{number}] share {ended.item + 1}: {'failed' if ended.error else 'done'}{left}")
    if errors:
        raise BuildError(errors[0])


def _compile_share(share: tuple[Tools, Sequence[Step], int]) -> None:
    """This runs on the compute node."""
    tools, steps, memory = share
    tools.compile(steps, min(default_jobs(bytes_per_job=memory), int(os.environ.get("SLURM_CPUS_PER_TASK", _CPUS))))
