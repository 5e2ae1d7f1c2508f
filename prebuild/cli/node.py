"""`dsprebuild status` and `dsprebuild fetch`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ..accelerators import has_gpus
from ..lookups import (
    Lookup,
    fetch_ops,
    fixes_for,
    for_job_from_here,
    look_up,
    usual_anywhere,
    usual_ops,
    without_other_packs,
)
from ..messages import say
from ..model.defects import verdict_on
from ..model.wheel import Record
from ..package_lookups import look_up_installed, look_up_packages
from ..providers.catalog import training_set, warnings_about
from ..resolver.resolver import Resolver
from ..text import table
from . import options
from .json_output import lookup_json, print_json, warn_of_missing_hook
from .scope import scope_of


@click.command()
@options.ops
@options.packages
@options.hardware
@options.python
@options.described
@options.cache
@options.store
@click.option("--fleet", metavar="FILE", type=options.PATH, help="Show the coverage of a dsprebuild.toml as a table.")
@options.as_json
def status(fleet: Path | None, as_json: bool, **given: Any) -> None:
    """Show what this node would load for each op, or why nothing. Exits with 1 on a miss.

    --arch and --cpu describe other nodes. Without --ops, it checks the ops that were built for this
    environment, and the packages that were installed from the cache.

    \b
    Examples:
      dsprebuild status
      dsprebuild status --arch 8.6 --cpu x86-64-v3 --ops fused_adam,cpu_adam
      dsprebuild status --fleet dsprebuild.toml
    """
    if fleet:
        from .fleet import fleet_status

        raise SystemExit(not fleet_status(fleet, given, as_json=as_json))
    scope = scope_of(**given)
    resolvers = scope.resolvers()
    packages = look_up_packages(resolvers[0], scope.package_request)
    if scope.has_only_packages:
        _report(packages, as_json)
    if not scope.ops:
        packages = look_up_installed(resolvers)
    ops = scope.ops.names if scope.ops else usual_anywhere(resolvers, scope.accelerator, may_be_empty=bool(packages))
    lookups = []
    for resolver in resolvers:
        found = [_if_whole(each, resolver) for each in look_up(resolver, scope.accelerator, ops)]
        lookups += found if scope.ops else without_other_packs(found) or found
    if not (scope.archs or scope.levels or given["requirements"]):
        lookups = [for_job_from_here(each, scope.environment) for each in lookups]
    if not as_json:
        say(f"{scope.environment}, {scope.accelerator} accelerator, cache {resolvers[0].cache}")
        unbuilt = [op for op in training_set(scope.environment, scope.accelerator) if op not in ops]
        if unbuilt and not scope.ops:
            say(f"Not built, so a job that needs one would fail: {', '.join(unbuilt)}")
        if has_gpus(scope.accelerator) and not resolvers[0].node.gpus:
            say(
                "No GPU is visible here, so any arch counts as a hit: name your nodes' with --arch. "
                "A job on this very node would use the ops of --accelerator cpu."
            )
        if ops and not given["requirements"]:  # Packages need no hook.
            warn_of_missing_hook(scope.environment)
            for cause, fix in warnings_about(scope.environment):
                say(f"Warning: {cause}. {fix}")
    _report([*lookups, *packages], as_json)


@click.command()
@options.ops
@options.python
@options.cache
@options.store
@options.as_json
def fetch(as_json: bool, **given: Any) -> None:
    """Put this node's matching ops into its store, and drop revoked ones. Exits with 1 on a miss.

    Without --ops, it takes all that were built for this environment. Jobs fetch by themselves when they
    have to; this does it ahead of them.

    \b
    Examples:
      dsprebuild fetch
      dsprebuild fetch --ops fused_adam --store /local/ops
    """
    scope = scope_of(**given)
    [resolver] = scope.resolvers()
    ops = scope.ops.names if scope.ops else usual_ops(resolver, scope.accelerator)
    _report(fetch_ops(resolver, scope.accelerator, ops), as_json)


def _if_whole(lookup: Lookup, resolver: Resolver) -> Lookup:
    """Turn a hit into a fault if an interrupted transfer has cut its wheel short."""
    if not isinstance(lookup.found, Record):
        return lookup
    from ..cache.maintenance.verify import why_cut_short

    fault = why_cut_short(resolver.cache, lookup.found.wheel)
    return lookup._replace(found=None, fault=fault) if fault else lookup


def _report(lookups: list[Lookup], as_json: bool) -> None:
    if as_json:
        print_json(ops=[lookup_json(lookup) for lookup in lookups])
    elif lookups:
        click.echo(table([("OP", "NODE", "RESULT", "DETAILS"), *map(_row, lookups)]))
        for fix in fixes_for(lookups):
            say(fix)
    raise SystemExit(not all(lookup.artifact for lookup in lookups))


def _row(lookup: Lookup) -> tuple[str, ...]:
    if not lookup.artifact:
        return lookup.op, lookup.hardware, "miss", lookup.reason
    manifest = lookup.artifact.manifest
    details = f"{lookup.artifact.id} ({manifest.requirements.hardware}; {verdict_on(manifest)})"
    return lookup.op, lookup.hardware, "hit", f"{details} in the {lookup.source}"
