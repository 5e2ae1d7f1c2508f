"""This module runs several build requests, here or on the cluster, so that one failure stops no other."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..builder.plan import Outcome
from ..cache.pins import install_caveat
from ..cache.reader import Cache
from ..cache.storage.location import without_credentials
from ..errors import DsprebuildError, needing_extra
from ..model.ops import OpChoice
from ..model.providers import kind_of
from ..model.request import BuildRequest
from ..providers.catalog import unasked_ops
from ..settings import load_settings
from .matrix import Job


def run_jobs(jobs: Sequence[Job], sbatch: Mapping[str, str] | None, *, dry_run: bool) -> list[Outcome]:
    """Run the jobs here or, given `sbatch` options, on the cluster. Either way the plan is made here."""
    if sbatch is None or dry_run:
        return [_attempt(job, job.request, dry_run=dry_run) for job in jobs]
    with needing_extra("build,slurm", "--executor slurm"):
        from .cluster import build_on_cluster, compile_on_cluster

    outcomes = [_attempt(job, job.request._replace(packages=()), dry_run=True) for job in jobs]
    build_on_cluster([(job, outcome) for job, outcome in zip(jobs, outcomes) if not outcome.error], sbatch)
    for number, job in enumerate(jobs):
        if not outcomes[number].error:  # What is left is the packages, and the hook's own wheel.
            spread = partial(compile_on_cluster, sbatch, job.compilers)
            rest = _attempt(job, job.request._replace(ops=OpChoice()), spread=spread, is_quiet=True)
            outcomes[number] = outcomes[number].merged(rest)
    return outcomes


def _attempt(job: Job, request: BuildRequest, **options: Any) -> Outcome:
    try:
        with needing_extra("build", "`dsprebuild build`"):
            from ..builder.build import Builder

        return Builder(job.environment, request, job.settings, jobs=job.compilers, **options).run()
    except DsprebuildError as error:
        return Outcome(error=error)


def advice_after(job: Job, *, has_install_line: bool, is_described: bool, checks_ops: bool = True) -> Iterator[str]:
    """Say what would keep the environment's jobs from getting the ops that were just built.

    No job runs in an environment that was installed from a description, so its own set-up does not matter.
    """
    cache, environment = Cache.open(job.settings), job.environment
    if has_install_line and (caveat := install_caveat(cache)):
        yield caveat
    if (problem := environment.hook_problem) and not is_described:
        yield f"Warning: {problem}"
    usual = without_credentials(load_settings(environment.prefix, environment.path).cache)
    if usual != without_credentials(job.settings.cache) and not is_described:
        command = shlex.join(["dsprebuild", "init", "--python", environment.python, "--cache", str(cache)])
        yield f"This environment's jobs look in {usual}. To point them here: {command}"
    for op in unasked_ops(environment, job.request.accelerator) if checks_ops else ():
        if op not in job.request.ops.names and op not in cache.ops(environment.key_of(op)):
            yield f"Warning: {kind_of(op).title} loads {op} in every job, and the cache lacks it. Add it to --ops."
