"""What several commands print. Results go to standard output, and everything else to standard error.

The fields of `--json` reports are released, so each is spelt out here and none comes from a class.
"""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Dict

import click

from ..errors import DsprebuildError
from ..lookups import Lookup
from ..messages import say
from ..model import trust
from ..model.cpu import level_name
from ..model.defects import verdict_on
from ..model.manifest import DEEPSPEED, Artifact
from ..model.wheel import Record
from ..node.environment import Environment

if TYPE_CHECKING:
    from ..cache.maintenance.retention import GcReport
    from ..fix.plan import FixPlan
    from ..fix.run import FixResult
    from ..fleet.matrix import Cell, Gap
    from ..misses.progress import Progress
    from ..misses.report import MissReport
    from ..worker.worker import Result

Json = Dict[str, Any]


def warn_of_missing_hook(environment: Environment) -> None:
    if problem := environment.hook_problem:
        say(f"Warning: {problem}")


def finish(problems: list[str]) -> None:
    """End the command, with 1 if there were problems."""
    for problem in problems:
        say(f"Error: {problem}")
    raise SystemExit(bool(problems))


def print_json(**fields: object) -> None:
    click.echo(json.dumps(fields, indent=2, default=str))


def reporting_failure(command: Callable[..., None]) -> Callable[..., None]:
    """Make a command that stops early still print its --json report, for the program that started it."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except (DsprebuildError, KeyboardInterrupt) as error:
            if options["as_json"]:
                print_json(error=str(error) or "Interrupted.", interrupted=isinstance(error, KeyboardInterrupt))
            raise

    return run


def fields(value: object, names: str) -> Json:
    """Return the attributes that `names` lists, separated by spaces."""
    return {name: getattr(value, name) for name in names.split()}


def artifact_json(artifact: Artifact) -> Json:
    """Return an artifact's fields. The long lists of inputs and flags are left to the manifest."""
    identity, provenance = artifact.manifest.identity, artifact.manifest.provenance
    return {
        "id": artifact.id,
        **fields(identity, "op accelerator"),
        "environment": identity.stack.to_json(),
        "deepspeed": provenance.version if identity.stack.provider == DEEPSPEED else None,
        "requirements": artifact.manifest.requirements.to_json(),
        **fields(provenance, "compiler nvcc checks"),
        "signed_by": list(artifact.signatures),
    }


def record_json(record: Record, keys: Collection[bytes]) -> Json:
    artifact = record.artifact
    return {
        **artifact_json(artifact),
        "hardware": artifact.manifest.requirements.hardware,
        "proof": verdict_on(artifact.manifest),
        "trusted": not trust.distrust(artifact, keys) if keys else None,
        "wheel": record.wheel.filename,
        "size": record.wheel.content.size,
    }


def lookup_json(lookup: Lookup) -> Json:
    return {
        "op": lookup.op,
        "node": lookup.hardware,
        "artifact": lookup.artifact and artifact_json(lookup.artifact),
        **fields(lookup, "source reason"),
        "cure": lookup.miss.fix if lookup.miss else "",
        "is_fault": bool(lookup.fault),
        "hit": bool(lookup.artifact),
    }


def cell_json(cell: Cell, lookups: Sequence[Lookup]) -> Json:
    names = {"environment": cell.name, "node": cell.node.name, "accelerator": cell.request.accelerator}
    return {**names, "python": cell.environment.python, "ops": list(map(lookup_json, lookups))}


def gap_json(gap: Gap) -> Json:
    return fields(gap, "environment node reason")


def gc_json(report: GcReport) -> Json:
    return {
        "location": report.location,
        "removals": [fields(removal, "what size reason") for removal in report.removals],
        "kept": [{"id": each.artifact.id, "size": each.size, "spared": each.is_spared} for each in report.kept],
    }


def fix_json(plan: FixPlan, result: FixResult | None) -> Json:
    """Return the report of `fix`. After a dry run there is no result."""
    request = plan.packages[0].request if plan.packages and not plan.has_ops else plan.request
    return {
        "python": plan.environment.python,
        "accelerator": request.accelerator,
        "ops": request.ops.names,
        "archs": list(map(str, request.archs)),
        "cpu_levels": list(map(level_name, request.cpu_levels)),
        "to_build": sorted({*plan.to_build, *plan.to_build_later}),
        "to_remove": plan.to_remove,
        "packages": [str(each.spec) for each in plan.packages],
        "published": [artifact_json(record.artifact) for record in result.built] if result else [],
        "installed": [artifact_json(record.artifact) for record in result.installed] if result else [],
        "loaded": result.loaded if result else {},
        "undo": result.undo if result else "",
    }


def progress_json(progress: Progress, cache: str) -> Json:
    report, failure = progress.report, progress.failure
    return {
        **_report_json(report),
        "count": report.times,
        "last_seen": utc(report.last),
        "host": report.host,
        "reason": report.reason,
        "state": progress.state,
        "built": bool(progress.artifacts),
        "artifacts": [each.id for each in progress.artifacts],
        "command": progress.command(cache) or None,
        "passed_over": progress.passed_over and progress.passed_over._asdict(),
        "failure": failure
        and {
            "worker": failure.holder,
            "error": failure.error,
            "log": failure.log or None,
            "next_attempt": utc(progress.next_attempt),
        },
    }


def worker_json(results: Sequence[Result], passed_over: Iterable[tuple[MissReport, str]]) -> Json:
    return {
        "built": [_report_json(task.report) for task, error, _ in results if not error],
        "failed": [
            {**_report_json(task.report), "error": error, "log": log or None} for task, error, log in results if error
        ],
        "passed_over": [{**_report_json(report), "reason": reason} for report, reason in passed_over],
    }


def _report_json(report: MissReport) -> Json:
    return {
        "op": report.op,
        "accelerator": report.accelerator,
        "environment": report.stack.to_json(),
        "provider": report.stack.provider,
        "version": report.version,
        "hardware": report.hardware,
        "cpu_level": report.cpu,
        "archs": report.gpus,
    }


def utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
