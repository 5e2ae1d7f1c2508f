"""`dsprebuild copy` copies a cache, or makes a bundle of it."""

from __future__ import annotations

import shlex
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import click

from ...cache.maintenance.copy import Outcome, copy_cache, open_both
from ...cache.maintenance.inventory import inventories, require_cache
from ...errors import MissError, UsageError, needing_extra
from ...lookups import require_fitting_ops
from ...package_lookups import required_packages
from ...text import count
from .. import options
from ..json_output import finish, print_json
from ..scope import Filter, python_of, scope_of, settings_of


@click.command()
@click.argument("source", metavar="SRC", type=options.LOCATION)
@click.argument("destination", metavar="DST", type=options.LOCATION)
@click.option("--python", type=options.LOCATION, help="Only the builds for this Python's environment.")
@options.described
@click.option("--bundle", is_flag=True, help="Make DST a folder that installs itself there, with no network.")
@options.ops
@options.packages
@options.hardware
@options.as_json
def copy(source: str, destination: str, bundle: bool, as_json: bool, **given: Any) -> None:
    """Copy a cache, or a part of it, to another. Run it again to bring over what is new.

    Hashes are checked, and signatures if trusted_keys is set. Revocations, dsprebuild's own wheel and the ops
    that the chosen ones load first go along. Between two servers the token is for DST: put SRC's in its URL.

    A bundle is for one environment, and is made only if SRC has all of its ops. --package, --from-config,
    --accelerator, --arch, --cpu and --mixed say what that means, and need --bundle.

    \b
    Examples:
      dsprebuild copy /shared/ops s3://bucket/ops
      dsprebuild copy https://ops.example.org /media/usb/ops --python /opt/train/bin/python --ops cpu_adam
      dsprebuild copy /shared/ops /media/usb/ops --bundle --python /opt/train/bin/python --arch A100
    """
    if bundle:
        outcome, target, install = _make_bundle(source, destination, given)
    else:
        (outcome, target), install = _copy(source, destination, _filter_of(**given)), None
    if as_json:
        lists = {name: sorted(getattr(outcome, name)) for name in ("copied", "present", "withheld", "revoked")}
        print_json(**lists, problems=outcome.problems, install=install)
    else:
        copied = f"{count(len(outcome.copied), 'artifact')} and {count(len(outcome.revoked), 'revocation')}"
        withheld = f" and has revoked {len(outcome.withheld)}" if outcome.withheld else ""
        click.echo(f"Copied {copied} to {target}, which already had {len(outcome.present)}{withheld}.")
        if install:
            click.echo(f"Carry that folder in. There, with the training environment's Python, run:\n  {install}")
    finish(outcome.problems)


def _filter_of(python: str | None, ops: tuple[str, ...], **given: Any) -> Filter:
    described = {name: given.pop(name) for name in ("requirements", "python_version", "machine")}
    options.refuse(given, "only applies to --bundle")
    chosen = Filter.of(python_of(python, **described), ops)
    return chosen._replace(prefix=Path(sys.prefix)) if described["requirements"] else chosen


def _copy(source: str, destination: str, chosen: Filter) -> tuple[Outcome, str]:
    """Also return the destination's name, which holds no credentials."""
    settings = chosen.settings(destination)
    keys = settings.read_keys()
    origin, target = open_both(chosen.settings(source), settings)
    require_cache(origin)
    if chosen.environment:
        require_fitting_ops(chosen.environment, chosen.settings(source), origin)
    if chosen.stack or chosen.ops:
        parts = inventories(origin, chosen.stack, chosen.ops, with_prerequisites=True)
        if not (first := next((each for each in parts if each.records or each.revoked or each.unreadable), None)):
            raise MissError(f"The cache at {origin} has no such builds.", fix="`dsprebuild list` shows what it has.")
        return copy_cache(origin, target, keys, chain([first], parts)), str(target)
    return copy_cache(origin, target, keys), str(target)


def _make_bundle(source: str, destination: str, given: dict[str, Any]) -> tuple[Outcome, str, str | None]:
    """Also return the command that installs it, unless an artifact could not be copied."""
    with needing_extra("build", "`dsprebuild copy --bundle`"):
        from ...bundle import making

    if "://" in destination:
        raise UsageError("A bundle is a folder that you carry in.", fix="Give a folder's path as DST.")
    scope = scope_of(cache=source, **given)
    scope = scope._replace(settings=scope.settings._replace(upstream=()))  # Only SRC's own ops are copied.
    environment, resolvers = scope.environment, scope.resolvers()
    folder = Path(settings_of(None, cache=destination).cache)
    making.require_room(folder)
    packages = required_packages(resolvers[0], scope.package_request)
    any_hardware = not (scope.archs or scope.levels)
    ops = (
        []
        if scope.has_only_packages
        else making.ops_to_bundle(resolvers, scope.accelerator, scope.ops, any_hardware=any_hardware)
    )
    prefix = Path(sys.prefix) if given["requirements"] else environment.prefix
    chosen = Filter(prefix, environment.key, " ".join([*ops, *(each.artifact.op for each in packages)]))
    outcome, target = _copy(source, destination, chosen)
    if outcome.problems:
        return outcome, target, None
    script = making.add_installer(folder, resolvers[0], scope.accelerator, ops, packages)
    return outcome, target, shlex.join(["python", str(script)])
