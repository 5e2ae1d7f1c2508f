"""`dsprebuild verify --run` repeats on this node the checks that `build` makes."""

from __future__ import annotations

from typing import NamedTuple

import click

from ...accelerators import has_gpus
from ...backports import zip_strict
from ...builder.checks import BuiltOp, check
from ...errors import UsageError
from ...load.store import LocalArtifact
from ...lookups import obtain_ops, usual_ops
from ...machines import HOST
from ...messages import say
from ...model.manifest import Artifact
from ...resolver.resolver import Resolver
from ...text import table
from ..json_output import artifact_json, fields, print_json
from ..scope import Scope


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


def run_ops(scope: Scope, *, as_json: bool) -> bool:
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
    if only_loaded := [trial.op for trial in trials if not trial.error and not trial.proof.startswith("ran ")]:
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
