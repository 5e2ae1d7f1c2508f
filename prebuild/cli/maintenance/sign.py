"""`dsprebuild keygen` makes the keys with which `build` and `dsprebuild sign` sign artifacts."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from ...builder.packing import pack_twin
from ...cache.maintenance.inventory import find_records, inventories, require_cache
from ...cache.maintenance.sign import Signer
from ...cache.reader import Cache
from ...errors import MissError, UsageError
from ...messages import say
from ...model import trust
from ...model.trust import key_id
from ...settings.keys import generate_keys, read_signing_key
from ...text import count
from .. import options
from ..json_output import finish, print_json
from ..scope import Filter


@click.command()
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@options.as_json
def keygen(path: Path, as_json: bool) -> None:
    """Make an ed25519 key pair: PATH signs builds, and nodes that trust PATH.pub load nothing else.

    \b
    Example:
      dsprebuild keygen ~/.config/dsprebuild/site
    """
    private = path.expanduser().absolute()
    name, public = key_id(generate_keys(private)), f"{private}.pub"
    if as_json:
        print_json(key_id=name, signing_key=private, public_key=public)
        return
    click.echo(
        f"Made key {name}. Keep {private} secret.\n"
        f"Where you build:       export DSPREBUILD_SIGNING_KEY={shlex.quote(str(private))}\n"
        f"In each environment:   dsprebuild init --trusted-keys {shlex.quote(public)}"
    )


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@options.filters
@options.cache
@click.option("--signing-key", metavar="FILE", type=options.LOCATION, help="The secret key that `keygen` wrote.")
@click.option("--untrusted", is_flag=True, help="With trusted_keys set, also sign what none of them has signed.")
@click.option("--dry-run", is_flag=True, help="Check and show what would be signed, and change nothing.")
@options.as_json
def sign(
    ids: tuple[str, ...],
    python: str | None,
    ops: tuple[str, ...],
    untrusted: bool,
    dry_run: bool,
    as_json: bool,
    **flags: str | None,
) -> None:
    """Sign what a cache holds, to start using keys or to change them. It compiles nothing.

    Each wheel is checked against its manifest, and published again under a new id with one more signature. That
    vouches for whoever wrote the cache, unless trusted_keys is set: then only what such a key signed is signed.

    \b
    Examples:
      dsprebuild sign --cache /shared/ops --signing-key ~/keys/site
      DSPREBUILD_TRUSTED_KEYS=old.pub dsprebuild sign --cache s3://bucket/ops --signing-key ~/keys/new
    """
    if ids and (python or ops):
        raise UsageError("An id names its artifact by itself.", fix="Leave out the ids, or --python and --ops.")
    chosen = Filter.of(python, ops)
    settings = chosen.settings(**flags)
    if not settings.signing_key:
        raise UsageError(
            "There is no key to sign with.", fix="Make one with `dsprebuild keygen`, and give --signing-key."
        )
    key, cache = read_signing_key(settings.signing_key), Cache.open(settings)
    require_cache(cache)
    signer = Signer(cache, key, () if untrusted else settings.read_keys(), pack_twin, dry_run=dry_run)
    named = find_records(cache, ids) if ids else []
    parts = inventories(cache, chosen.stack, chosen.ops, with_prerequisites=True)
    outcome = signer.run(parts, {record.artifact.id for record in named})
    if (ids or python or ops) and not any(outcome):
        raise MissError(f"The cache at {cache} has no such builds.", fix="`dsprebuild list` shows what it has.")
    key_id = trust.key_id(trust.public_key_of(key))
    if as_json:
        signed = [{"op": twin.op, "id": twin.id, "from": source.id} for source, twin in outcome.signed]
        others = {"present": sorted(outcome.present), "withheld": sorted(outcome.withheld)}
        print_json(key_id=key_id, dry_run=dry_run, signed=signed, **others, problems=outcome.problems)
    else:
        click.echo(
            f"{'Would sign' if dry_run else 'Signed'} {count(len(outcome.signed), 'artifact')} in {cache} with key "
            f"{key_id}, which had already signed {len(outcome.present)}."
        )
        if outcome.withheld:
            say(f"Left unsigned, since the same binary is revoked under another id: {' '.join(outcome.withheld)}")
        if outcome.signed and not dry_run:
            say("Where the ops came through pip, install what `dsprebuild pin` prints before you require this key.")
    finish(outcome.problems)
