"""This module runs several build requests, here or on the cluster, so that one failure stops no other."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ..backports import zip_strict
from ..cache.pins import install_caveat
from ..cache.reader import Cache
from ..cache.storage.location import without_credentials
from ..errors import DsprebuildError, needing_extra
from ..model.providers import kind_of
from ..providers.catalog import unasked_ops
from ..settings import load_settings
from .matrix import Job

if TYPE_CHECKING:
    from ..builder.plan import Outcome


def run_jobs(
    jobs: Sequence[Job], sbatch: Mapping[str, str] | None, *, dry_run: bool
) -> list[Outcome | DsprebuildError]:
    """Run the jobs here or, given `sbatch` options, on the cluster. Either way the plan is made here."""
    return [
        result if isinstance(result, DsprebuildError) else _with_packages(result, job, sbatch, dry_run=dry_run)
        for job, result in zip_strict(jobs, _build_ops(jobs, sbatch, dry_run=dry_run))
    ]


def _with_packages(
    outcome: Outcome, job: Job, sbatch: Mapping[str, str] | None, *, dry_run: bool
) -> Outcome | DsprebuildError:
    if not job.request.packages:
        return outcome
    from ..builder.package.build import PackageBuilder, compile_here

    compile_files = compile_here(job.compilers)
    if sbatch is not None and not dry_run:
        from .cluster import compile_on_cluster

        compile_files = partial(compile_on_cluster, sbatch, job.compilers)
    try:
        for spec in job.request.packages:
            builder = PackageBuilder(job.environment, spec, job.request, job.settings, compile_files)
            outcome = outcome.merged(builder.run(dry_run=dry_run))
    except DsprebuildError as error:
        return error
    return outcome


def _build_ops(
    jobs: Sequence[Job], sbatch: Mapping[str, str] | None, *, dry_run: bool
) -> list[Outcome | DsprebuildError]:
    if sbatch is None or dry_run:
        return [_attempt(job, dry_run=dry_run) for job in jobs]
    with needing_extra("build,slurm", "--executor slurm"):
        from .cluster import run_on_cluster

    results = [_attempt(job, dry_run=True) for job in jobs]
    plans = {number: result.plan for number, result in enumerate(results) if not isinstance(result, DsprebuildError)}
    outcomes = dict(zip_strict(plans, run_on_cluster([(jobs[number], plans[number]) for number in plans], sbatch)))
    return [outcomes.get(number, result) for number, result in enumerate(results)]


def _attempt(job: Job, *, dry_run: bool) -> Outcome | DsprebuildError:
    try:
        with needing_extra("build", "`dsprebuild build`"):
            from ..builder.build import Builder

        return Builder(job.environment, job.request, job.settings, jobs=job.compilers, dry_run=dry_run).run()
    except DsprebuildError as error:
        return error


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
