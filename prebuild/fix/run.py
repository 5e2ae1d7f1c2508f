"""Carrying out a plan: build what the job needs, set the environment up, try the ops, and then build the rest."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..accelerators.cuda.devices import find_gpus
from ..cache.storage.location import without_credentials
from ..errors import BuildError, CorruptError, DsprebuildError, ForbiddenError
from ..lookups import Lookup
from ..messages import say
from ..model.cpu import runs_on, with_any_vectors
from ..model.ops import OpChoice
from ..model.providers import kind_of
from ..model.request import BuildRequest
from ..model.wheel import Record
from ..node.environment import Environment
from ..node.facts import cpu_level
from ..node.finding import find_environment
from ..providers.catalog import required_providers, unasked_ops
from ..settings import Settings, saved_settings, variable_name
from ..text import count
from .caches import own_cache
from .compiled import PackagePlan
from .compiler import install_compiler
from .plan import FixPlan, find_earlier, look_up_everywhere, records_in
from .setup import add_packages, open_own, remember, set_up, turn_to_change
from .tools import fetch_tools, has_tools

if TYPE_CHECKING:
    from ..builder.plan import Outcome

# A job must need none of these: those that name caches, DeepSpeed's, and those that lead to a toolchain.
_DROPPED_VARIABLES = re.compile(r"DSPREBUILD_(CACHE|UPSTREAM)|DS_.*|CUDA_(HOME|PATH)|CC|CXX")
_UNDO = (sys.executable, "-m", "dsprebuild", "fix", "--undo", "--yes")


class FixResult(NamedTuple):
    built: list[Record]
    installed: list[Record]  # the builds that are new to the environment's jobs
    loaded: dict[str, str]  # each op's file, as a job got it
    undo: str  # a shell command; empty if nothing was changed


def carry_out(plan: FixPlan) -> FixResult:
    """Do all that the job needs to start. The environment changes only once all of that is built."""
    # The plan may only have read the environment's files.
    environment = find_environment(plan.environment.python)._replace(has_hook=plan.environment.has_hook)
    plan = plan._replace(environment=environment)
    caches, records, ops = [plan.settings.cache], plan.to_take, set(plan.first.ops.names)
    sources = [
        (plan.settings, each.found) if each.found else _build_package(environment, plan.settings, each)
        for each in plan.packages
    ]
    packages = [record for _, record in sources]
    built = [record for record, each in zip(packages, plan.packages) if not each.found]
    if plan.to_build:
        request = plan.first._replace(ops=OpChoice(tuple(plan.to_build), plan.first.ops.named))
        settings, outcome = build_into_cache(environment, request, plan.settings)
        _stop_for_failures(outcome, plan)
        lookups, built = look_up_everywhere(environment, settings, request), [*built, *outcome.published]
        caches, records = [*caches, settings.cache], [*records, *records_in(lookups)]
        ops -= _left_out(lookups, outcome, request.ops.named)
    undo = ""
    if not plan.is_empty:
        with turn_to_change(environment):
            if sources:
                add_packages(environment, sources)
            if plan.adds_compiler:
                install_compiler(environment, plan.settings)
            set_up(plan, list(dict.fromkeys(caches)), records)
        undo = shlex.join([*_UNDO, "--python", environment.python])
    # Only the ops that a job stops for are tried. Triton's helper, for one, loads only where there is a GPU driver.
    loaded = _load(plan, sorted(op for op in ops if not kind_of(op).is_optional)) if plan.has_ops else {}
    return FixResult(built, [*packages, *records], loaded, undo)


def build_rest(plan: FixPlan, result: FixResult) -> FixResult:
    """Build for the other hardware and the other jobs. The job can start by now, so a failure is only a warning."""
    environment = find_environment(plan.environment.python)
    request = plan.request._replace(ops=OpChoice(tuple(plan.to_build_later)))
    try:
        _, outcome = build_into_cache(environment, request, plan.settings)
    except BuildError as error:
        say(f"Warning: {', '.join(plan.to_build_later)} could not be built for other nodes and jobs. {error}")
        return result
    for problem in outcome.problems:
        say(f"Warning: {problem}")
    remember(environment, [record for record in outcome.published if record.artifact.op in plan.first.ops.names])
    return result._replace(built=result.built + outcome.published, installed=result.installed + outcome.published)


def _build_package(environment: Environment, settings: Settings, plan: PackagePlan) -> tuple[Settings, Record]:
    """Return the settings that name the cache which took the package's wheel, and that wheel's record."""
    settings, outcome = build_into_cache(environment, plan.request, settings)
    if outcome.failures:
        log = f" The full output is in {outcome.log}." if outcome.log else ""
        raise BuildError(f"{outcome.failures[0]}\nThe environment was not changed.{log}")
    return settings, outcome.records[0]


def build_into_cache(environment: Environment, request: BuildRequest, settings: Settings) -> tuple[Settings, Outcome]:
    """Return the settings that name the cache which took the builds, and the outcome."""
    if not has_tools(settings):
        fetch_tools(settings)
    from ..builder.build import Builder

    if settings.cache == own_cache(environment):
        settings = open_own(environment, settings)
    try:
        builder = Builder(environment, request, settings, is_quiet=True)
    except ForbiddenError as error:
        settings = open_own(environment, settings)
        say(f"{error.cause} Building into your own cache, {settings.cache}.")
        builder = Builder(environment, request, settings, is_quiet=True)
    return settings, builder.run()


def _stop_for_failures(outcome: Outcome, plan: FixPlan) -> None:
    """Raise if an op was not built. An op that jobs may compile and that nobody asked for is only warned of."""
    environment, ops = plan.environment, plan.first.ops
    extras = {op for op in ops.names if kind_of(op).is_optional} - ops.named
    problems = outcome.problems
    if not (lost := {problem.op for problem in problems} - extras):
        for problem in problems:
            say(f"Warning: {problem}")
        return
    # A shorter --ops is no way out for an op that `fix` adds to every list.
    earlier = (artifact.op for artifact in find_earlier(environment, plan.settings).artifacts)
    always = {*ops.named, *earlier, *unasked_ops(environment, plan.first.accelerator)}
    others = ",".join(op for op in ops.names if op not in lost | extras) if lost.isdisjoint(always) else ""
    log = f" The compilers' output is in {outcome.log}." if outcome.failures and outcome.log else ""
    raise BuildError(
        "\n".join([*map(str, problems), f"The environment was not changed.{log}"]),
        fix=f"If your job does without {', '.join(sorted(lost))}, add --ops {others}." if others else "",
    )


def _left_out(lookups: Sequence[Lookup], outcome: Outcome, named: Collection[str]) -> set[str]:
    """Return the ops that some target still lacks after the build. Raise if jobs would refuse what was built."""
    refused = {refusal.op for refusal in outcome.plan.refusals}
    for lookup in lookups:
        if lookup.fault:
            raise CorruptError(lookup.fault)
        if lookup.miss and (lookup.miss.is_untrusted or (lookup.op in named and lookup.op not in refused)):
            raise lookup.miss.error()
    if ops := {lookup.op for lookup in lookups if not lookup.found}:
        say(f"Warning: some or all of the hardware gets no prebuilt {', '.join(sorted(ops))}.")
    return ops


def _job_variables(plan: FixPlan) -> dict[str, str]:
    """Return those of a job that has no compiler, and that is told its cache only if no file could keep that."""
    environment, cache = plan.environment, plan.settings.cache
    variables = {name: value for name, value in os.environ.items() if not _DROPPED_VARIABLES.fullmatch(name)}
    variables.update({"PATH": "", variable_name("on_miss"): "error"})
    saved = saved_settings(environment.prefix, environment.path)
    if cache not in (saved.cache, *saved.upstream):
        variables[variable_name("cache")] = cache
        if cache != without_credentials(cache):
            say("Note: the cache's password was not saved. Put it into ~/.netrc, where jobs find it.")
        else:
            say(f"Note: you may not write to {environment.prefix}, so set {variable_name('cache')} in your jobs.")
    if not {arch.gpu for arch in plan.first.archs}.issuperset(find_gpus().archs):
        variables["CUDA_VISIBLE_DEVICES"] = ""  # This host's GPUs are not the job's.
    return variables


def _load(plan: FixPlan, ops: Sequence[str]) -> dict[str, str]:
    """Load the ops as a job would, and return each one's file."""
    environment, request, variables = plan.environment, plan.first, _job_variables(plan)
    if not ops:
        return {}
    if not any(runs_on(with_any_vectors(level), cpu_level()) for level in request.cpu_levels):
        say("The ops are not tried here, because they were built for newer CPUs than this machine's.")
        return {}
    say(f"Loading {count(len(ops), 'op')} as a job would, with no compiler.")
    loaded, errors = {}, {}
    for provider in required_providers(environment):
        own = [op for op in ops if kind_of(op) is provider.kind]
        its_files, its_errors = provider.load_as_job(request.accelerator, own, variables)
        loaded.update(its_files)
        errors.update(its_errors)
    if errors:
        op, error = next(iter(errors.items()))
        doctor = shlex.join(["dsprebuild", "doctor", "--python", environment.python])
        raise DsprebuildError(
            f"The environment is set up, but {', '.join(errors)} did not load. For {op}: {error}\n",
            fix=f"`{doctor}` looks for the cause, and `dsprebuild fix --undo` takes the changes back.",
        )
    return loaded
