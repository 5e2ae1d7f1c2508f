"""`dsprebuild build --fleet` and `dsprebuild status --fleet`."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ..backports import zip_strict
from ..builder.plan import Outcome
from ..cache.storage.location import without_credentials
from ..fleet.file import read_fleet
from ..fleet.matrix import Cell, Gap, Job, coverage_of, jobs_of, lay_out
from ..fleet.run import run_jobs
from ..lookups import Lookup
from ..messages import say
from ..text import table
from . import options
from .json_output import cell_json, gap_json, print_json
from .outcome import outcome_json, print_outcome


def build_fleet(
    file: Path,
    given: Mapping[str, Any],
    toolchain: str,
    compilers: int | None,
    sbatch: Mapping[str, str] | None,
    *,
    dry_run: bool,
    as_json: bool,
) -> bool:
    """Build the fleet, and return whether all of it succeeded. One failure does not stop the rest."""
    cells, gaps = lay_out(read_fleet(file), _cache_alone(given), may_install=not dry_run)
    jobs = list(jobs_of(cells, toolchain, compilers))
    results = list(zip_strict(jobs, run_jobs(jobs, sbatch, dry_run=dry_run)))
    if as_json:
        print_json(builds=[_result_json(*each, dry_run) for each in results], gaps=list(map(gap_json, gaps)))
    else:
        for job, result in results:
            click.echo(f"== {job.name}")
            if result.error:
                say(f"Error: {result.error}")
            else:
                print_outcome(result, dry_run=dry_run)
        _say_gaps(gaps)
    return not gaps and all(result.succeeded for _, result in results)


def fleet_status(file: Path, given: Mapping[str, Any], *, as_json: bool) -> bool:
    """Print what the cache has for each environment and type of node, and return whether nothing is missing."""
    cells, gaps = lay_out(read_fleet(file), _cache_alone(given), may_install=False)
    covered = [(cell, coverage_of(cell)) for cell in cells]
    misses = [lookup for _, lookups in covered for lookup in lookups if not lookup.artifact]
    if as_json:
        print_json(cells=[cell_json(*each) for each in covered], gaps=list(map(gap_json, gaps)))
    else:
        rows = [_row(*each) for each in covered] + [(gap.environment, gap.node, "-", "-", "all") for gap in gaps]
        click.echo(table([("ENVIRONMENT", "NODES", "ACCELERATOR", "OPS", "MISSING"), *sorted(rows)]))
        for cell, lookups in covered:
            for reason in dict.fromkeys(miss.reason for miss in lookups if not miss.artifact):
                ops = ", ".join(miss.op for miss in lookups if not miss.artifact and miss.reason == reason)
                say(f"{cell.name} on {cell.node.name}: {ops}: {reason}")
        if misses:
            # Without that flag, a binary that is too new for a node's glibc counts as built.
            toolchains = {each.miss.request.toolchain for each in misses if each.miss}
            words = ["dsprebuild", "build", "--fleet", str(file)]
            words += ["--cache", without_credentials(given["cache"])] if given["cache"] else []
            words += ["--toolchain", "managed"] if "managed" in toolchains else []
            say(f"To build what is missing: {shlex.join(words)}")
        _say_gaps(gaps)
    return not gaps and not misses


def _cache_alone(given: Mapping[str, Any]) -> str | None:
    """Return --cache, and refuse the options that the fleet file takes the place of."""
    options.refuse(given, "does not go with --fleet, whose file names the environments, ops and nodes", but=["cache"])
    cache: str | None = given["cache"]
    return cache


def _result_json(job: Job, result: Outcome, dry_run: bool) -> dict[str, Any]:
    report = {} if result.error else outcome_json(job, result, dry_run=dry_run)
    return {"name": job.name, "error": result.error and str(result.error), **report}


def _row(cell: Cell, lookups: Sequence[Lookup]) -> tuple[str, ...]:
    missing = [lookup.op for lookup in lookups if not lookup.artifact]
    hits = f"{len(lookups) - len(missing)}/{len(lookups)}"
    return cell.name, cell.node.name, cell.request.accelerator, hits, ", ".join(missing) or "-"


def _say_gaps(gaps: Sequence[Gap]) -> None:
    for environment, reason in dict.fromkeys((gap.environment, gap.reason) for gap in gaps):
        nodes = ", ".join(gap.node for gap in gaps if (gap.environment, gap.reason) == (environment, reason))
        say(f"Error: {environment} on {nodes}: {reason}")
