"""What a bundle's `install.py` runs. It is no command of `dsprebuild`, which is not installed there yet."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from ..bundle.installing import install_bundle, ops_to_install, packages_to_install
from ..bundle.label import SCRIPT, Label, require_sealed
from ..cache.reader import Cache
from ..node.finding import find_environment
from ..text import count
from . import options, run
from .json_output import warn_of_missing_hook
from .scope import scope_of


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@options.ops
@options.hardware
@click.pass_obj
def install(place: tuple[Path, str], /, accelerator: str | None, **given: Any) -> None:
    """Install this bundle's ops and dsprebuild's hook into the Python that runs it, with no network.

    It changes nothing unless every op fits this node. On a login node, describe the compute nodes with --arch and
    --cpu. Without --ops, it takes the ops that the bundle was made for.
    """
    bundle, python = place
    label = Label.read(bundle)
    scope = scope_of(python=python, cache=str(bundle), accelerator=accelerator or label.accelerator, **given)
    scope = scope._replace(settings=scope.settings._replace(upstream=()))
    require_sealed(bundle, scope.settings.read_keys())
    ops = ops_to_install(label, scope.environment, scope.accelerator, scope.ops)
    resolvers = scope.resolvers()
    for resolver in resolvers:  # A removable disk may show every file as writable by all.
        resolver.cache = Cache.open(scope.settings)
    packages = packages_to_install(label, resolvers[0], scope.package_request)
    installed = install_bundle(bundle, label, resolvers, scope.accelerator, ops, packages)
    names = ", ".join(sorted({record.artifact.op for record in installed.records}))
    click.echo(f"Installed the hook and {count(len(installed.records), 'build')} of {names}. Start your job as before.")
    if installed.removed:
        click.echo(f"Removed {count(len(installed.removed), 'op wheel')}, outdated or revoked.")
    click.echo(f"To run the ops once on a node:\n  {shlex.join([python, '-m', 'dsprebuild', 'verify', '--run'])}")
    click.echo(f"To undo this:\n  {installed.undo}")
    warn_of_missing_hook(find_environment(python))


def main() -> None:
    """Run `install`. The script passes the bundle's folder, the environment's Python and the user's options."""
    bundle, python, *arguments = sys.argv[1:]
    run(lambda: install(arguments, prog_name=SCRIPT, obj=(Path(bundle), python)))
