"""`dsprebuild list` and `revoke` show and withdraw artifacts."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Collection, Iterable

import click

from ...backports import removeprefix
from ...cache.maintenance.inventory import Inventory, find_records, inventories, records_in, require_cache, with_twins
from ...cache.publisher import Publisher
from ...cache.reader import Cache
from ...messages import say
from ...model import trust
from ...model.defects import verdict_on
from ...model.wheel import Record
from ...text import count, size, table
from .. import options
from ..json_output import finish, print_json, record_json
from ..scope import Filter, settings_of

_COLUMNS = ("ID", "ENVIRONMENT", "VERSION", "OP", "HARDWARE", "PROVEN", "SIGNER", "SIZE")


@click.command("list")
@options.filters
@options.cache
@options.as_json
def list_artifacts(python: str | None, ops: tuple[str, ...], cache: str | None, as_json: bool) -> None:
    """Show what a cache holds, and what each build was proven to do.

    \b
    Examples:
      dsprebuild list --cache s3://bucket/ops
      dsprebuild list --python /opt/train/bin/python --ops fused_adam
    """
    chosen = Filter.of(python, ops)
    settings = chosen.settings(cache)
    keys, opened = settings.read_keys(), Cache.open(settings)
    exists, rest = opened.exists(), Inventory()
    parts = records_in(inventories(opened, chosen.stack, chosen.ops), rest)
    records = (each for part in parts for each in sorted(part, key=_place_in_list))
    if as_json:
        _print_listing_json(records, rest, keys)
    else:
        if rows := [(_row(each, keys), each.wheel.content.size) for each in records]:
            click.echo(table([_COLUMNS, *(row for row, _ in rows)]))
        revoked = f"; {len(rest.revoked)} revoked" if rest.revoked else ""
        summary = f"{count(len(rows), 'artifact')} ({size(sum(each for _, each in rows))}) in {opened}{revoked}."
        say(summary if exists or rows else f"There is no cache at {opened} yet. `dsprebuild build` makes one.")
    finish(sorted(map(str, rest.unreadable)))


def _print_listing_json(records: Iterable[Record], rest: Inventory, keys: Collection[bytes]) -> None:
    """Print one artifact at a time, each on a line of its own, since all at once would not fit into memory."""
    click.echo('{\n  "artifacts": [', nl=False)
    for number, record in enumerate(records):
        sys.stdout.write(f"{',' if number else ''}\n    {json.dumps(record_json(record, keys), default=str)}")
    revoked, unreadable = sorted(record.artifact.id for record in rest.revoked), sorted(map(str, rest.unreadable))
    click.echo("\n  ]," + removeprefix(json.dumps({"revoked": revoked, "unreadable": unreadable}, indent=2), "{"))


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@options.cache
@options.python
@options.as_json
def revoke(ids: tuple[str, ...], cache: str | None, python: str | None, as_json: bool) -> None:
    """Withdraw artifacts for good. Nodes drop them at their next fetch, and `build` makes them anew.

    An ID is from `dsprebuild list`; its first digits will do, if no other id starts with them. The binary is
    revoked with it, under every other id and signature.

    \b
    Example:
      dsprebuild revoke 3f2a9c --cache /shared/ops
    """
    settings = settings_of(python, cache=cache)
    opened = Cache.open(settings)
    require_cache(opened)
    revoked: list[str] = []
    already_revoked: list[str] = []
    for record in with_twins(opened, find_records(opened, ids)):  # All are found before any is revoked.
        is_new = Publisher(opened).revoke(record)
        (revoked if is_new else already_revoked).append(record.artifact.id)
        if not as_json:
            click.echo(f"Revoked {record.artifact}." if is_new else f"{record.artifact} was already revoked.")
    if as_json:
        print_json(revoked=revoked, already_revoked=already_revoked, twins=[])  # No twin stays.
    else:
        for_all = shlex.join(["dsprebuild", "fetch", "--cache", str(opened), "--store", str(settings.site_store)])
        say("The `dsprebuild build` that made it makes it anew, with --record or --package if it had those.")
        say("On each node, a user's jobs drop it at their next `dsprebuild fetch`,")
        say(f"and everybody's once root has run this for each environment:\n  {for_all} --python PATH")


def _place_in_list(record: Record) -> tuple[str, ...]:
    return _row(record, ())[1:]


def _row(record: Record, keys: Collection[bytes]) -> tuple[str, ...]:
    artifact, manifest = record.artifact, record.artifact.manifest
    signer = ",".join(artifact.signatures) or "unsigned"
    return (
        artifact.id,
        artifact.stack.key,
        manifest.provenance.version,
        artifact.op,
        manifest.requirements.hardware,
        verdict_on(manifest),
        f"{signer} (not trusted)" if trust.distrust(artifact, keys) else signer,
        size(record.wheel.content.size),
    )
