"""`dsprebuild verify` checks a cache's files or, with --run, the ops on this node."""

from __future__ import annotations

from pathlib import Path

import click

from ...accelerators import ACCELERATORS
from ...bundle.seal import require_sealed
from ...cache.maintenance.rights import why_open
from ...cache.maintenance.verify import Verifier
from ...cache.reader import Cache
from ...errors import CorruptError, UntrustedError, UsageError
from ...messages import say
from ...misses.inbox import open_inbox
from ...settings.keys import read_trusted_keys
from ...text import count
from .. import options
from ..json_output import fields, print_json
from ..options import filters
from ..scope import Filter, scope_of


@click.command()
@filters
@options.cache
@click.option("--repair", is_flag=True, help="Rebuild the indexes, pages and metadata files that are wrong.")
@click.option("--run", is_flag=True, help="Instead, load and run the ops on this node, as `build` checks them.")
@click.option(
    "--accelerator",
    type=click.Choice(ACCELERATORS, case_sensitive=False),
    help="With --run. Default: DS_ACCELERATOR, else cuda for a CUDA torch.",
)
@click.option("--store", metavar="DIR", type=options.LOCATION, help="With --run: where this node keeps unpacked ops.")
@options.as_json
def verify(
    python: str | None,
    ops: tuple[str, ...],
    cache: str | None,
    repair: bool,
    run: bool,
    accelerator: str | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Check every manifest, wheel, signature and index of a cache. Exits with 1 on a problem.

    With --run, it proves that the ops work on this node: the GPU ops too, where there is a GPU.

    \b
    Examples:
      dsprebuild verify --cache /shared/ops
      dsprebuild verify --cache s3://bucket/ops --repair
      srun --gpus 1 dsprebuild verify --run --python /opt/train/bin/python
    """
    if run and repair:
        raise UsageError("--run checks this node, and --repair mends a cache.", fix="Give one at a time.")
    if not run and (accelerator or store):
        raise UsageError("--accelerator and --store only apply to --run.", fix="Add it, or leave them out.")
    if run:
        from .verify_run import run_ops

        scope = scope_of(python=python, cache=cache, ops=ops, from_config=None, accelerator=accelerator, store=store)
        raise SystemExit(not run_ops(scope, as_json=as_json))
    raise SystemExit(not _verify_cache(Filter.of(python, ops), cache, repair=repair, as_json=as_json))


def _verify_cache(chosen: Filter, location: str | None, *, repair: bool, as_json: bool) -> bool:
    settings = chosen.settings(location)
    cache, keys = Cache.open(settings), read_trusted_keys(settings.trusted_keys)
    report = Verifier(cache, keys, repair=repair).run(chosen.stack, chosen.ops, open_inbox(cache.storage).strays())
    if not cache.storage.is_remote:
        if opening := why_open(Path(cache.storage.location)):
            (report.notes if keys else report.problems).append(opening)  # With keys, nodes load only what is signed.
        try:
            require_sealed(Path(cache.storage.location), keys)
        except (CorruptError, UntrustedError) as error:
            report.problems.append(str(error))
    if as_json:
        found = fields(report, "artifacts problems notes repaired")
        print_json(ok=not report.problems, signatures_checked=bool(keys), **found)
        return not report.problems
    for label, lines in (("Repaired", report.repaired), ("Note", report.notes), ("Problem", report.problems)):
        for line in lines:
            click.echo(f"{label}: {line}")
    verdict = count(len(report.problems), "problem") if report.problems else "no problems"
    click.echo(f"Checked {count(report.artifacts, 'artifact')} in {cache}: {verdict}.")
    if not keys:
        say("Signatures were not checked, because trusted_keys is not set.")
    return not report.problems
