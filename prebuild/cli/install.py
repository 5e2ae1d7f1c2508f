"""`dsprebuild pin` and `dsprebuild init`: the two ways to connect an environment to its ops."""

import sys
from pathlib import Path
from typing import Any

import click

from ..errors import MissError
from ..model.selection import Want
from ..node.installation import Installation
from ..settings import environment_file, load_settings
from . import options
from .node import supplies_for
from .output import print_json, say


@click.command()
@options.ops
@options.hardware
@options.python
@options.cache
@options.as_json
def pin(as_json: bool, **given: Any) -> None:
    """Print exact requirements for pip or uv, one a line: the hook, and this environment's ops.

    Without --arch and --cpu it pins every hardware variant; they install side by side.

    \b
    Example:
      dsprebuild pin --cache https://ops.example.org > ops.txt
      pip install --extra-index-url https://ops.example.org/simple -r ops.txt
    """
    from ..cache.pins import index_url, pins_of
    from ..node.coverage import records_for, variants_for

    scope = options.scope_of(**given)
    supplies = supplies_for(scope)
    cache = supplies[0].cache
    named = scope.request and not scope.request.is_everything and scope.request.ops
    wants = [Want(op, scope.accelerator) for op in named or supplies[0].known_ops(scope.accelerator)]
    if scope.archs or scope.levels:
        records = [record for supply in supplies for record in records_for(supply, wants)]
    else:
        records = variants_for(supplies[0], wants, must_exist=bool(named))
    if not records:
        raise MissError(f"The cache at {cache} has no ops for {scope.installation}. Run `dsprebuild build` first.")
    pins = pins_of(cache, records)
    if as_json:
        print_json(index_url=index_url(cache), requirements=pins)
    else:
        click.echo("\n".join(pins))


@click.command()
@options.cache
@options.store
@click.option("--on-miss", metavar="error|build|jit", help="What a job does when nothing fits.")
@click.option("--trusted-keys", metavar="FILES", help="Public key files, separated by commas.")
@options.python
@click.option("--file", type=click.Path(dir_okay=False, path_type=Path), help="Write this file instead.")
def init(python: str | None, file: Path | None, **flags: str | None) -> None:
    """Write the environment's configuration file, which every rank on every node reads.

    Launchers don't forward our variables, so a job on several nodes needs it. Other lines of an existing
    file are kept.

    \b
    Examples:
      dsprebuild init --cache /shared/ops
      dsprebuild init --python /opt/train/bin/python --cache s3://bucket/ops --trusted-keys site.pub
    """
    from ..settings.editing import write_settings

    installation = Installation.probe(python) if python else None
    prefix = installation.prefix if installation else Path(sys.prefix)
    file = file or environment_file(prefix)
    given = {name: value for name, value in flags.items() if value is not None}
    write_settings(file, given, default_cache=load_settings(prefix).cache)
    click.echo(file)
    if installation and not installation.has_hook:
        say(f"{installation.python} does not have dsprebuild yet. Install it there: that adds the hook.")
