"""`dsprebuild gc` cleans a cache or a store."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click

from ...cache.maintenance.gc import clean_cache, used_since
from ...cache.maintenance.inventory import require_cache
from ...cache.maintenance.retention import GcReport, Limits, parse_age, parse_size
from ...cache.reader import Cache
from ...errors import UsageError, needing_extra
from ...load.store import readable_stores
from ...messages import say
from ...resolver.gc import clean_store, ids_in_use
from ...resolver.stores import WritableStore
from ...settings import Settings
from ...text import count, size, table
from .. import options
from ..json_output import fields, gc_json, print_json
from ..scope import settings_of

_DRY_RUN = "This was a dry run. Add --delete to remove them."


@click.command()
@click.option(
    "--older-than", metavar="AGE", help="Remove what was published (in a store: last used) before, as in 30d."
)
@click.option("--max-size", metavar="SIZE", help="Remove the oldest until the rest fits, as in 10G.")
@click.option("--keep-used", metavar="AGE", help="In a cache, keep what was downloaded within this time, as in 90d.")
@click.option(
    "--keep-fleet", metavar="FILE", type=options.PATH, multiple=True, help="In a cache, keep what this fleet needs."
)
@options.cache
@click.option("--store", metavar="DIR", type=options.LOCATION, help="Clean this node store instead of the cache.")
@click.option("--this-node", is_flag=True, help="Clean the stores that this node uses instead of the cache.")
@click.option("--build-dir", is_flag=True, help="Clean the toolchains and objects of `build` instead of the cache.")
@options.python
@click.option("--delete", is_flag=True, help="Really remove. Without it, only show what would go.")
@options.as_json
def gc(
    older_than: str | None,
    max_size: str | None,
    keep_used: str | None,
    keep_fleet: tuple[Path, ...],
    cache: str | None,
    store: str | None,
    this_node: bool,
    build_dir: bool,
    python: str | None,
    delete: bool,
    as_json: bool,
) -> None:
    """Clean a cache, a node's store or the build folder. It is a dry run unless --delete is given.

    Revoked artifacts always go, and what killed processes left over a day ago. Uploads in flight and ops
    that processes on this node have loaded always stay. --python only says whose settings to read.

    \b
    Examples:
      dsprebuild gc --cache /shared/ops --older-than 180d --keep-used 90d --keep-fleet dsprebuild.toml
      dsprebuild gc --this-node --max-size 2G --delete
      dsprebuild gc --build-dir --older-than 30d --delete
    """
    if (cache is not None) + (store is not None) + this_node + build_dir > 1:
        raise UsageError("Give only one of --cache, --store, --this-node and --build-dir.")
    if (keep_used is not None or keep_fleet) and (store is not None or this_node or build_dir):
        raise UsageError("--keep-used and --keep-fleet only apply to a cache.", fix="Leave them out.")
    limits = Limits(
        None if older_than is None else parse_age(older_than), None if max_size is None else parse_size(max_size)
    )
    settings, in_use = settings_of(python, cache=cache, store=store), ids_in_use()
    if build_dir:
        _clean_build_dir(settings.build_dir, limits, delete=delete, as_json=as_json)
        return
    if this_node:
        stores = [
            WritableStore(*each) for each in dict.fromkeys(readable_stores(settings)) if os.access(each.root, os.W_OK)
        ]
        reports = [clean_store(each, limits, in_use, delete=delete) for each in stores]
    elif store:
        if not settings.store or not settings.store.is_dir():
            raise UsageError(f"There is no store at {settings.store}.", fix="Check the path, or use --this-node.")
        reports = [clean_store(WritableStore(settings.store), limits, in_use, delete=delete)]
    else:
        reports = [_clean_cache(settings, limits, in_use, keep_used, keep_fleet, delete=delete)]
    if as_json:
        # `dump` writes as it goes, which matters for the report of a large cache.
        json.dump({"deleted": delete, "places": list(map(gc_json, reports))}, sys.stdout, indent=2)
        click.echo()
        return
    for report in reports:
        _print(report, limits, delete=delete)
    if not reports:
        click.echo("This node has no store that you may clean.")
    elif not delete and any(report.removals for report in reports):
        say(_DRY_RUN)


def _clean_cache(
    settings: Settings, limits: Limits, spared: set[str], keep_used: str | None, fleets: Sequence[Path], *, delete: bool
) -> GcReport:
    since = None if keep_used is None else time.time() - parse_age(keep_used)
    require_cache(cache := Cache.open(settings))
    if since is not None:
        spared = spared | (used := used_since(cache.storage, since))
        if cache.storage.is_remote and not used:
            say("Warning: no download is on record. A bucket knows only of those that `dsprebuild serve` has sent.")
    if fleets:
        with needing_extra("build", "--keep-fleet"):
            from ...fleet.matrix import ids_needed

        spared = spared.union(*(ids_needed(file, settings.cache) for file in fleets))
    return clean_cache(cache, limits, spared, delete=delete)


def _clean_build_dir(root: Path, limits: Limits, *, delete: bool, as_json: bool) -> None:
    from ...builder.build_folder import clean_build_dir

    removals, kept = clean_build_dir(root, limits, delete=delete)
    if as_json:
        gone = [fields(removal, "what size reason") for removal in removals]
        print_json(
            deleted=delete,
            places=[{"location": root, "removals": gone, "kept": [fields(item, "name size") for item in kept]}],
        )
        return
    rows = [(removal.what, size(removal.size), removal.reason) for removal in removals]
    click.echo(table([*rows, *((item.name, size(item.size), "stays") for item in kept)]))
    click.echo(f"{'Removed' if delete else 'Would remove'} {size(sum(each.size for each in removals))} from {root}.")
    if not removals:
        say("Choose what goes with --older-than or --max-size.")
        say("Nothing goes while a build is running there, or for ten minutes after one was killed.")
    elif not delete:
        say(_DRY_RUN)


def _print(report: GcReport, limits: Limits, *, delete: bool) -> None:
    removals, left = report.removals, sum(each.size for each in report.kept)
    if removals:
        click.echo(table((removal.what, size(removal.size), removal.reason) for removal in removals))
    click.echo(
        f"{'Removed' if delete else 'Would remove'} {count(len(removals), 'item')} "
        f"({size(sum(removal.size for removal in removals))}) from {report.location}, "
        f"keeping {count(len(report.kept), 'artifact')} ({size(left)})."
    )
    if limits.max_size is not None and left > limits.max_size:
        say("That is over --max-size: the rest is in use, kept for a fleet, or being published.")
    elif limits.older_than is not None and any(
        each.is_spared and time.time() - each.time >= limits.older_than for each in report.kept
    ):
        say(
            "Some that are old enough stay: they are in use, a fleet needs them, or somebody is publishing beside them."
        )
