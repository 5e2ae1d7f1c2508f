"""`dsprebuild verify` checks a cache's files or, with --run, the ops on this node."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import click

from ...accelerators import ACCELERATORS, has_gpus
from ...backports import zip_strict
from ...builder.checks import BuiltOp, check
from ...bundle.label import require_sealed
from ...cache.maintenance.verify import Verifier, why_open
from ...cache.reader import Cache
from ...errors import CorruptError, UntrustedError, UsageError
from ...load.store import LocalArtifact
from ...lookups import obtain_ops, usual_ops
from ...machines import HOST
from ...messages import say
from ...misses.inbox import open_inbox
from ...model.manifest import Artifact
from ...resolver.resolver import Resolver
from ...text import count, table
from .. import options
from ..json_output import artifact_json, fields, print_json
from ..scope import Filter, Scope, scope_of


@click.command()
@options.filters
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
        scope = scope_of(python=python, cache=cache, ops=ops, from_config=None, accelerator=accelerator, store=store)
        raise SystemExit(not _run_ops(scope, as_json=as_json))
    raise SystemExit(not _verify_cache(Filter.of(python, ops), cache, repair=repair, as_json=as_json))


def _verify_cache(chosen: Filter, location: str | None, *, repair: bool, as_json: bool) -> bool:
    settings = chosen.settings(location)
    cache, keys = Cache.open(settings), settings.read_keys()
    verifier = Verifier(cache, keys, repair=repair)
    report = verifier.run(chosen.stack, chosen.ops, open_inbox(cache.storage).strays())
    if not cache.storage.is_remote:
        if opening := why_open(Path(cache.storage.location), verifier.part):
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


class Trial(NamedTuple):
    op: str
    artifact: Artifact | None
    passed: tuple[str, ...]
    error: str

    @property
    def proof(self) -> str:
        """Return what was shown here, whatever the manifest says of the build host."""
        if not self.artifact:
            return "not loaded"
        return self.artifact.manifest.provenance._replace(checks=self.passed).proof


def _run_ops(scope: Scope, *, as_json: bool) -> bool:
    """Print the results, and return False if an op is missing or failed."""
    if (machine := scope.environment.machine) != HOST:
        raise UsageError(f"The ops of {scope.environment} do not run here.", fix=f"Run this on an {machine} node.")
    [resolver] = scope.resolvers()
    named = scope.ops and not scope.ops.is_everything and scope.ops.names
    hardware = resolver.node.hardware(scope.accelerator)
    say(f"Checking the ops of {scope.environment} on {hardware}.")
    trials = _try(resolver, scope.accelerator, list(named or usual_ops(resolver, scope.accelerator)))
    succeeded = not any(trial.error for trial in trials)
    if as_json:
        print_json(ok=succeeded, node=hardware, ops=list(map(_trial_json, trials)))
        return succeeded
    click.echo(table([("OP", "ID", "RESULT"), *map(_row, trials)]))
    if only_loaded := [trial.op for trial in trials if not trial.error and trial.proof.startswith("loaded")]:
        no_gpu = has_gpus(scope.accelerator) and not resolver.node.gpus
        reason = "no GPU is visible here, or there is no check" if no_gpu else "there is no check"
        say(f"Only loaded, not run: {', '.join(only_loaded)} ({reason} that runs it).")
    return succeeded


def _try(resolver: Resolver, accelerator: str, ops: list[str]) -> list[Trial]:
    lookups = obtain_ops(resolver, accelerator, ops)
    found = {each.op: each.found for each in lookups if isinstance(each.found, LocalArtifact)}
    reasons = {each.op: each.reason for each in lookups if not each.found}
    trials, built = [], {}
    for op in (lookup.op for lookup in lookups):
        prerequisites = found[op].artifact.manifest.loads_first if op in found else ()
        if lacking := [name for name in (op, *prerequisites) if name in reasons]:
            trials.append(Trial(op, None, (), reasons[lacking[0]]))
        else:
            binaries = [found[name].main_file for name in prerequisites]
            built[op] = BuiltOp(found[op].artifact.manifest, found[op].folder, binaries)
    for op, verdict in zip_strict(built, check(resolver.node, list(built.values()))):
        trials.append(Trial(op, found[op].artifact, verdict.passed, verdict.error))
    return sorted(trials, key=lambda trial: trial.op)


def _row(trial: Trial) -> tuple[str, str, str]:
    result = f"failed: {' '.join(trial.error.split())}" if trial.error else trial.proof
    return trial.op, trial.artifact.id if trial.artifact else "-", result


def _trial_json(trial: Trial) -> dict[str, object]:
    return {
        **fields(trial, "op passed error"),
        "artifact": trial.artifact and artifact_json(trial.artifact),
        "proof": trial.proof,
    }
