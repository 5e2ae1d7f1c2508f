"""How `build` reports an outcome, and the lines that install it."""

from __future__ import annotations

import click

from ..builder.plan import Outcome, plan_table
from ..cache.pins import index_url, install_command, options_for, url_pin, wheels_to_install
from ..cache.reader import Cache
from ..cache.vouching import require_vouched
from ..errors import CorruptError, UntrustedError
from ..fleet.matrix import Job
from ..messages import say
from ..model.providers import kind_of
from ..model.trust import distrust
from ..resolver.records import records_for
from ..resolver.resolver import open_resolver
from ..text import count, table
from .json_output import Json, artifact_json, fields


def _install_line(job: Job, outcome: Outcome) -> str | None:
    """Return the command that installs the hook and the ops' own wheels."""
    records = [each for each in outcome.records if not kind_of(each.artifact.op).is_whole]
    if not records:
        return packages_line(job, outcome)
    # A new environment needs the ops of earlier builds too, as `pin` gives them.
    settings = job.settings._replace(upstream=())  # pip gets one index.
    resolver, accelerator = open_resolver(job.environment, settings), job.request.accelerator
    records += records_for(resolver, accelerator, resolver.known_ops(accelerator), any_hardware=True)[0]
    cache = resolver.cache
    keys = settings.read_keys()
    try:
        wheels = wheels_to_install(cache, [each for each in records if not distrust(each.artifact, keys)], keys)
    except (CorruptError, UntrustedError) as error:
        say(f"Warning: there is no install line. {error}")
        return None
    if keys:  # The cache's index could offer other wheels, also in place of the hook's requirements.
        return install_command(*(url_pin(cache.storage.url, wheel) for wheel in wheels))
    return install_command("--extra-index-url", index_url(cache), *(wheel.pin for wheel in wheels))


def packages_line(job: Job, outcome: Outcome) -> str | None:
    """Return the command that installs the packages' wheels, each by its URL and hash."""
    cache = Cache.open(job.settings)
    records = [each for each in outcome.records if kind_of(each.artifact.op).is_whole]
    require_vouched(cache, [each for each in records if each not in outcome.published], job.settings.read_keys())
    pins = [url_pin(cache.storage.url, each.wheel) for each in records]
    return install_command(*options_for(each.wheel for each in records), *pins) if pins else None


def print_outcome(outcome: Outcome, *, dry_run: bool) -> None:
    if dry_run:
        click.echo(plan_table(outcome.plan) or "There is nothing to build.")
    elif outcome.published:
        click.echo(f"Published {count(len(outcome.published), 'build')}:")
        manifests = [record.artifact.manifest for record in outcome.published]
        rows = [(each.identity.op, each.requirements.hardware, each.provenance.proof) for each in manifests]
        click.echo(table(sorted(rows), indent="  "))
    elif outcome.succeeded:
        click.echo(f"Nothing to compile: the cache has {count(len(outcome.plan.cached), 'build')} for this.")
    for problem in outcome.plan.refusals:
        say(f"Error: {problem}" if problem.is_error else str(problem))
    for failure in outcome.failures:
        say(f"Error: {failure}")
    if outcome.failures and outcome.log:
        say(f"The compilers' full output is in {outcome.log}.")


def outcome_json(job: Job, outcome: Outcome, *, dry_run: bool) -> Json:
    plan = outcome.plan
    return {
        "python": job.environment.python,
        "cached": [artifact_json(record.artifact) for record in plan.cached],
        "planned": [
            {
                **fields(build, "op hardware"),
                "compiles": not build.reused,
                "mends": [each.name for each in build.recipe.mends],
            }
            for build in plan.builds
        ],
        "published": [artifact_json(record.artifact) for record in outcome.published],
        "refused": [fields(refusal, "op hardware reason is_error") for refusal in plan.refusals],
        "failed": [fields(failure, "op hardware reason") for failure in outcome.failures],
        "log": outcome.log,
        "install": None if dry_run else _install_line(job, outcome),
    }
