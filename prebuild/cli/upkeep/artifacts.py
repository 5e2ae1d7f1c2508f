"""`dsprebuild list`, `copy` and `revoke`."""

import shlex
from collections.abc import Collection
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from ...errors import MissError
from ...model import trust
from ...model.wheel import Record
from ...model.words import count
from ...settings import Settings
from ...settings.keys import read_trusted_keys
from .. import options
from ..output import artifact_json, print_json, say, size, table
from .part import Part, filters

if TYPE_CHECKING:
    from ...cache.reader import Cache

_COLUMNS = ("ID", "ENVIRONMENT", "DEEPSPEED", "OP", "HARDWARE", "PROVEN", "SIGNER", "SIZE")


@click.command("list")
@filters
@options.cache
@options.as_json
def list_artifacts(python: str | None, ops: tuple[str, ...], cache: str | None, as_json: bool) -> None:
    """Show what a cache holds, and what each build was proven to do.

    \b
    Examples:
      dsprebuild list --cache s3://bucket/ops
      dsprebuild list --python /opt/train/bin/python --ops fused_adam
    """
    from ...cache.reader import Cache
    from ...cache.upkeep.inventory import take_inventory

    part = Part.of(python, ops)
    settings = part.settings(cache)
    keys, opened = read_trusted_keys(settings.trusted_keys), Cache.open(settings)
    exists = opened.exists()
    inventory = part.narrow(take_inventory(opened, part.environment))
    records = sorted(inventory.records, key=lambda record: _row(record, ())[1:])
    if as_json:
        artifacts = [_record_json(record, keys) for record in records]
        print_json(artifacts=artifacts, revoked=_ids(inventory.revoked), unreadable=inventory.unreadable)
    elif records:
        click.echo(table([_COLUMNS, *(_row(record, keys) for record in records)]))
    if not as_json:
        total = size(sum(record.wheel.content.size for record in records))
        revoked = f"; {len(inventory.revoked)} revoked" * bool(inventory.revoked)
        summary = f"{count(len(records), 'artifact')} ({total}) in {opened}{revoked}."
        say(summary if exists or records else f"There is no cache at {opened} yet. `dsprebuild build` makes one.")
    _finish(inventory.unreadable)


@click.command()
@click.argument("source", metavar="SRC", type=options.LOCATION)
@click.argument("destination", metavar="DST", type=options.LOCATION)
@filters
@options.as_json
def copy(source: str, destination: str, python: str | None, ops: tuple[str, ...], as_json: bool) -> None:
    """Copy a cache, or a part of it, to another. Run it again to bring over what is new.

    Hashes are checked, and signatures if TRUSTED_KEYS is set. Revocations, dsprebuild's own wheel and the ops
    that the chosen ones load first go along. Between two servers TOKEN is for DST: put SRC's in its URL.

    \b
    Examples:
      dsprebuild copy /shared/ops s3://bucket/ops
      dsprebuild copy https://ops.example.org /media/usb/ops --python /opt/train/bin/python --ops cpu_adam
    """
    from ...cache.upkeep.copy import copy_cache
    from ...cache.upkeep.inventory import require_cache, take_inventory

    part = Part.of(python, ops)
    settings = part.settings(destination)
    keys = read_trusted_keys(settings.trusted_keys)
    origin, target = _open_both(part.settings(source), settings)
    require_cache(origin)
    inventory = part.narrow(take_inventory(origin, part.environment), with_firsts=True)
    if (python or ops) and not (inventory.records or inventory.revoked or inventory.unreadable):
        raise MissError(f"The cache at {origin} has no such builds. `dsprebuild list` shows what it has.")
    outcome = copy_cache(origin, target, inventory, keys, say)
    if as_json:
        lists = {name: _ids(getattr(outcome, name)) for name in ("copied", "present", "withheld", "revoked")}
        print_json(**lists, problems=outcome.problems)
    else:
        click.echo(
            f"Copied {count(len(outcome.copied), 'artifact')} and {count(len(outcome.revoked), 'revocation')} to "
            f"{target}, which already had {len(outcome.present)}"
            + f" and has revoked {len(outcome.withheld)}" * bool(outcome.withheld)
            + "."
        )
    _finish(outcome.problems)


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@options.cache
@options.python
@options.as_json
def revoke(ids: tuple[str, ...], cache: str | None, python: str | None, as_json: bool) -> None:
    """Withdraw artifacts for good. Nodes drop them at their next fetch, and `build` makes them anew.

    An ID is from `dsprebuild list`; its first digits will do, if no other id starts with them.

    \b
    Example:
      dsprebuild revoke 3f2a9c --cache /shared/ops
    """
    from ...cache.publisher import Publisher
    from ...cache.reader import Cache
    from ...cache.upkeep.inventory import require_cache, take_inventory

    settings = options.settings_of(python, cache=cache)
    opened = Cache.open(settings)
    require_cache(opened)
    inventory = take_inventory(opened)
    records = {record.artifact.id: record for record in map(inventory.find, ids)}  # all are found before any goes
    revoked = []
    for record in records.values():
        is_new = Publisher(opened).revoke(record)
        revoked += [record.artifact.id] * is_new
        if not as_json:
            click.echo(f"Revoked {record.artifact}." if is_new else f"{record.artifact} was already revoked.")
    if as_json:
        print_json(revoked=revoked, already_revoked=[name for name in records if name not in revoked])
    else:
        for_all = shlex.join(["dsprebuild", "fetch", "--cache", str(opened), "--store", str(settings.site_store)])
        say("`dsprebuild build` makes it anew. On each node, a user's jobs drop it at their next `dsprebuild fetch`,")
        say(f"and everybody's once root has run this for each environment:\n  {for_all} --python PATH")


def _open_both(source: Settings, destination: Settings) -> tuple["Cache", "Cache"]:
    """A token that may publish to one server is never shown to another."""
    from ...cache.reader import Cache

    target = Cache.open(destination)
    origin = Cache.open(source)
    if source.token_home is not None:  # it goes only to the cache that the files name, on either side
        return origin, target
    if target.storage.is_managed and urlsplit(origin.storage.url)[:2] != urlsplit(target.storage.url)[:2]:
        origin = Cache.open(source._replace(token=None))
        if source.token and origin.storage.is_managed and "@" not in source.cache:
            say(f"The token goes only to {target}. If {origin} wants a password, put that into its URL.")
    return origin, target


def _row(record: Record, keys: Collection[bytes]) -> tuple[str, ...]:
    artifact, manifest = record.artifact, record.artifact.manifest
    signer = ",".join(artifact.signatures) or "unsigned"
    return (
        artifact.id,
        artifact.environment.key,
        manifest.provenance.deepspeed,
        artifact.op,
        manifest.requirements.hardware,
        manifest.provenance.proof,
        signer + " (not trusted)" * bool(trust.distrust(artifact, keys)),
        size(record.wheel.content.size),
    )


def _record_json(record: Record, keys: Collection[bytes]) -> dict[str, object]:
    artifact = record.artifact
    return artifact_json(artifact) | {
        "hardware": artifact.manifest.requirements.hardware,
        "proof": artifact.manifest.provenance.proof,
        "trusted": not trust.distrust(artifact, keys) if keys else None,
        "wheel": record.wheel.filename,
        "size": record.wheel.content.size,
    }


def _ids(records: list[Record]) -> list[str]:
    return sorted(record.artifact.id for record in records)


def _finish(problems: list[str]) -> None:
    for problem in problems:
        say(f"Error: {problem}")
    raise SystemExit(bool(problems))
