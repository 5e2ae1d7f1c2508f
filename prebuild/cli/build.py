"""`dsprebuild build`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ..builder.targets import choose_targets
from ..fleet.matrix import Job
from ..fleet.run import advice_after, run_jobs
from ..messages import say
from ..model.ops import OpChoice
from ..model.request import BuildRequest
from ..providers.catalog import choose_ops, provider_of
from . import options
from .fleet import build_fleet
from .json_output import print_json, reporting_failure
from .outcome import outcome_json, packages_line, print_outcome
from .record import build_recorded, record_options
from .scope import scope_of
from .site import print_site_line


@click.command()
@options.ops
@options.packages
@options.hardware
@options.python
@options.described
@options.cache
@options.toolchain
@click.option("--dry-run", is_flag=True, help="Print the plan and stop.")
@click.option("--fleet", metavar="FILE", type=options.PATH, help="Build the whole matrix of a dsprebuild.toml.")
@options.executor
@options.as_json
@record_options
@reporting_failure
def build(
    toolchain: str,
    dry_run: bool,
    jobs: int | None,
    fleet: Path | None,
    executor: str,
    sbatch: tuple[str, ...],
    as_json: bool,
    record: bool,
    command: tuple[str, ...],
    **given: Any,
) -> None:
    """Compile what the cache lacks, check it and publish it. No GPU is needed.

    Without --ops or --package it takes the training set. Without --arch: TORCH_CUDA_ARCH_LIST and the visible GPUs.

    \b
    Examples:
      dsprebuild build --arch '7.0;7.5;8.0'
      dsprebuild build --arch H100 --from-config ds_config.json --cache s3://bucket/ops
      dsprebuild build --python /opt/train/bin/python --arch A100 --ops all --dry-run
      dsprebuild build --requirements requirements.txt --python-version 3.11 --machine aarch64 --arch GH200
      dsprebuild build --package flash-attn==2.8.3 --arch 'A100;H100'
      dsprebuild build --arch A100 --record -- python train.py
      dsprebuild build --fleet dsprebuild.toml --executor slurm --sbatch partition=cpu
    """
    if record or command:
        given.update(dry_run=dry_run, fleet=fleet, executor=executor != "local", sbatch=sbatch)
        raise SystemExit(not build_recorded(record, command, given, toolchain, jobs, as_json=as_json))
    array = options.sbatch_options_of(executor, sbatch)
    if fleet:
        raise SystemExit(not build_fleet(fleet, given, toolchain, jobs, array, dry_run=dry_run, as_json=as_json))
    scope = scope_of(**given)
    environment, accelerator = scope.environment, scope.accelerator
    ops = scope.ops or (OpChoice() if scope.has_only_packages else choose_ops(environment, accelerator, None))
    needs_archs = scope.packages or any(provider_of(environment, op).has_gpu_code for op in ops.names)
    targets = choose_targets(
        environment, accelerator if needs_archs else "cpu", scope.levels, scope.archs, mixed=scope.mixed
    )
    request = BuildRequest(ops, targets, accelerator, toolchain, packages=scope.packages)
    job = Job(accelerator, environment, request, scope.settings, jobs)
    [outcome] = run_jobs([job], array, dry_run=dry_run)
    if outcome.error:
        raise outcome.error
    if as_json:
        print_json(**outcome_json(job, outcome, dry_run=dry_run))
    else:
        print_outcome(outcome, dry_run=dry_run)
        if not dry_run and (line := packages_line(job, outcome)):
            click.echo(f"To install into an environment with this very torch:\n{line}")
        if outcome.succeeded and not scope.has_only_packages:
            has_line = not dry_run and print_site_line(job.settings)
            for warning in advice_after(job, has_install_line=has_line, is_described=bool(given["requirements"])):
                say(warning)
    raise SystemExit(not outcome.succeeded)
