"""Builds are spread over the cluster as a job array, with an array task for each op or share of a package."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..builder.build import Builder
from ..builder.capacity import default_jobs
from ..builder.compile import time_left
from ..builder.package.compile import StepRunner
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
from ..slurm.array import Ended, run_array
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
    settings_for: tuple[Path | None, Sequence[str | Path]]  # An environment that we made has no settings of its own.


def build_on_cluster(planned: Sequence[tuple[Job, Outcome]], sbatch: Mapping[str, str]) -> None:
    """Carry out the plan in each job's outcome, and add what comes of it, as if the job had run here."""
    tasks = [task for number, (job, outcome) in enumerate(planned) for task in _tasks_of(number, job, outcome.plan)]
    if not tasks:
        return
    for job, _ in planned:
        Publisher(Cache.open(job.settings)).prepare()  # A cache that refuses us should do so before we queue.
    caches = {_CACHE_VARIABLE.format(number): job.settings.cache for number, (job, _) in enumerate(planned)}
    for done, ended in enumerate(_submit(_run_task, tasks, sbatch, planned[0][0].compilers, caches), 1):
        task = tasks[ended.item]
        result = ended.value or Outcome(failures=[Failure(each.op, each.hardware, ended.error) for each in task.builds])
        _, whole = planned[task.job]
        whole.published.extend(result.published)
        whole.failures.extend(each._replace(reason=f"{each.reason} (log: {ended.log})") for each in result.failures)
        whole.plan.refusals.extend(refusal for refusal in result.plan.refusals if refusal not in whole.plan.refusals)
        say(f"[{done}/{len(tasks)}] {task.name}: {'done' if result.succeeded else 'failed'}")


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
        yield ArrayTask(number, f"{job.name}-{names[0]}", job.environment, request, builds, job.settings.loaded_for)


def _run_task(task: ArrayTask) -> Outcome:
    """This runs on the compute node."""
    settings = load_settings(*task.settings_for, cache=os.environ[_CACHE_VARIABLE.format(task.job)])
    return Builder(task.environment, task.request, settings, jobs=_within_task(default_jobs()), name=task.name).run()


def compile_on_cluster(
    sbatch: Mapping[str, str], compilers: int | None, runner: StepRunner, steps: Sequence[Step], memory: int
) -> None:
    """Share a package's files among array tasks, which keep their objects in the build folder."""
    number = min(math.ceil(len(steps) / (compilers or _CPUS)), _MOST_SHARES)
    shares = [(runner, steps[first::number], memory) for first in range(number)]
    started, errors = time.monotonic(), []
    for done, ended in enumerate(_submit(_compile_share, shares, sbatch, compilers, {}), 1):
        if ended.error:
            errors.append(f"{ended.error} (log: {ended.log})")
        left = time_left(time.monotonic() - started, done, number, 1)
        say(f"[{done}/{number}] share {ended.item + 1}: {'failed' if ended.error else 'done'}{left}")
    if errors:
        raise BuildError(errors[0])


def _compile_share(share: tuple[StepRunner, Sequence[Step], int]) -> None:
    """This runs on the compute node."""
    runner, steps, memory = share
    runner.compile(steps, _within_task(default_jobs(bytes_per_job=memory)))


def _submit(
    function: Callable[[Any], object],
    items: Sequence[object],
    sbatch: Mapping[str, str],
    compilers: int | None,
    variables: Mapping[str, str],
) -> Iterator[Ended]:
    folder = load_settings(Path(sys.prefix)).build_dir / "slurm"
    return run_array(function, items, folder, {"cpus-per-task": str(compilers or _CPUS), **sbatch}, variables)


def _within_task(jobs: int) -> int:
    return min(jobs, int(os.environ.get("SLURM_CPUS_PER_TASK", _CPUS)))
