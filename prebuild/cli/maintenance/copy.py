"""`dsprebuild copy` copies a cache, or makes a bundle of it."""

from __future__ import annotations

from itertools import chain

import click

from ...errors import MissError
from ...model.words import count
from ...settings.keys import read_trusted_keys
from .. import options
from ..json_output import print_json
from ..options import Filter, filters
from ..output import finish


@click.command()
@click.argument("source", metavar="SRC", type=options.LOCATION)
@click.argument("destination", metavar="DST", type=options.LOCATION)
@filters
@options.as_json
def copy(source: str, destination: str, python: str | None, ops: tuple[str, ...], as_json: bool) -> None:
    """Copy a cache, or a part of it, to another. Run it again to bring over what is new.

    Hashes are checked, and signatures if trusted_keys is set. Revocations, dsprebuild's own wheel and the ops
    that the chosen ones load first go along. Between two servers the token is for DST: put SRC's in its URL.

    \b
    Examples:
      dsprebuild copy /shared/ops s3://bucket/ops
      dsprebuild copy https://ops.example.org /media/usb/ops --python /opt/train/bin/python --ops cpu_adam
    """
    from ...cache.maintenance.copy import copy_cache, open_both
    from ...cache.maintenance.inventory import inventories, require_cache, take_hooks
    from ...resolver.lookups import require_fitting_ops

    chosen = Filter.of(python, ops)
    settings = chosen.settings(destination)
    keys = read_trusted_keys(settings.trusted_keys)
    origin, target = open_both(chosen.settings(source), settings)
    require_cache(origin)
    if chosen.installation:
        require_fitting_ops(chosen.installation, chosen.settings(source), origin)
    parts = inventories(origin, chosen.environment, chosen.ops, with_prerequisites=True)
    first = next((each for each in parts if each.records or each.revoked or each.unreadable or each.unknown), None)
    if (python or ops) and not first:
        raise MissError(f"The cache at {origin} has no such builds.", fix="`dsprebuild list` shows what it has.")
    outcome = copy_cache(origin, target, chain([take_hooks(origin)], filter(None, [first]), parts), keys)
    if as_json:
        lists = {name: sorted(getattr(outcome, name)) for name in ("copied", "present", "withheld", "revoked")}
        print_json(**lists, problems=outcome.problems)
    else:
        click.echo(
            f"Copied {count(len(outcome.copied), 'artifact')} and {count(len(outcome.revoked), 'revocation')} to "
            f"{target}, which already had {len(outcome.present)}"
            + f" and has revoked {len(outcome.withheld)}" * bool(outcome.withheld)
            + "."
        )
    finish(outcome.problems)
