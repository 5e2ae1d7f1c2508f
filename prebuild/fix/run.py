"""Carrying out a plan: build, install, then load every op as a job would. The environment changes last."""

from __future__ import annotations

import os
import re
import shlex
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ..accelerators.cuda.devices import find_gpus
from ..builder.build import Builder, Outcome
from ..builder.finishing import Failure
from ..builder.packing import pack_own_wheel
from ..builder.plan import Refusal
from ..cache.chain import open_chain
from ..cache.storage.location import without_credentials
from ..errors import BuildError, CorruptError, DsprebuildError, ForbiddenError
from ..installer.programs import Installer, find_installer
from ..installer.wheels import download_checked
from ..lookups import Lookup
from ..messages import say
from ..model.cpu import runs_on, with_any_vectors
from ..model.ops import OpChoice
from ..model.providers import kind_of
from ..model.request import BuildRequest
from ..model.wheel import HOOK_PROJECT, Record
from ..node.environment import Environment
from ..node.facts import cpu_level
from ..node.finding import find_environment
from ..providers.catalog import required_providers, unasked_ops
from ..settings import Settings, builder_file, default_cache, environment_file, variable_name
from ..settings.editing import write_settings
from ..text import count
from .plan import FixPlan, find_earlier, look_up_everywhere, records_in
from .room import forget_unfinished, has_half_hook, installed_ops, is_finished, records_of

# A job must need none of these: ours, DeepSpeed's, and those that lead to a toolchain.
_DROPPED_VARIABLES = re.compile(r"DSPREBUILD_.*|DS_.*|CUDA_(HOME|PATH)|CC|CXX")


class FixResult(NamedTuple):
    built: list[Record]
    installed: list[Record]
    loaded: dict[str, str]  # each op's file, as a job got it
    undo: str  # a shell command; empty if nothing was added


def carry_out(plan: FixPlan) -> FixResult:
    environment = find_environment(plan.environment.python)  # The plan may only have read its files.
    installer = None if plan.is_empty else find_installer(environment)
    sources = [(plan.settings, record) for record in plan.to_install]
    built: list[Record] = []
    left_out: set[str] = set()
    if plan.to_build:
        request = plan.request._replace(ops=OpChoice(tuple(plan.to_build), plan.request.ops.named))
        settings, outcome = _build(environment, request, plan.settings)
        _stop_for_failures(outcome, plan)
        lookups, built = look_up_everywhere(environment, settings, request), outcome.published
        sources += [(settings, record) for record in records_in(lookups)]
        left_out = _left_out(lookups, outcome, request.ops.named)
    undo = _change_environment(environment, installer, sources, plan) if installer else ""
    ops = [op for op in plan.request.ops.names if op not in left_out]
    # Only the ops that a job stops for are tried. Triton's helper, for one, loads only where there is a GPU driver.
    ops = [op for op in ops if not kind_of(op).is_optional]
    loaded = _load(environment, plan.request, ops, undo)
    return FixResult(built, [record for _, record in sources], loaded, undo)


def _build(environment: Environment, request: BuildRequest, settings: Settings) -> tuple[Settings, Outcome]:
    """Return the settings that name the cache which took the builds, and the outcome."""
    try:
        builder = Builder(environment, request, settings)
    except ForbiddenError as error:
        settings = settings._replace(cache=default_cache())
        say(f"{error.cause} Building into your own cache, {settings.cache}.")
        builder = Builder(environment, request, settings)
    return settings, builder.run()


def _stop_for_failures(outcome: Outcome, plan: FixPlan) -> None:
    """Raise if an op was not built. An op that jobs may compile and that nobody asked for is only warned of."""
    environment, ops = plan.environment, plan.request.ops
    extras = {op for op in ops.names if kind_of(op).is_optional} - ops.named
    problems: list[Failure | Refusal] = [*outcome.failures, *(each for each in outcome.plan.refusals if each.is_error)]
    if not (lost := {problem.op for problem in problems} - extras):
        for problem in problems:
            say(f"Warning: {problem}")
        return
    # A shorter --ops is no way out for an op that `fix` adds to every list.
    earlier = (artifact.op for artifact in find_earlier(environment, plan.settings).artifacts)
    always = {*ops.named, *earlier, *unasked_ops(environment, plan.request.accelerator)}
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


def _change_environment(
    environment: Environment, installer: Installer, sources: Sequence[tuple[Settings, Record]], plan: FixPlan
) -> str:
    """Return the command that takes out what it added. A job works after each step, so any of them can be the last.

    The settings come first, so that a job finds in the cache what is not installed yet. A new hook comes last.
    """
    has_hook = environment.has_hook and not has_half_hook(environment)
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as scratch:
        ops = {
            record.wheel.project: download_checked(open_chain(settings), record, Path(scratch))
            for settings, record in sources
        }
        # The cache's copy of our wheel is not signed.
        hook = {HOOK_PROJECT: pack_own_wheel(Path(scratch))} if plan.installs_hook or not has_hook else {}
        # A wheel that takes an earlier one's place stays, since no command could bring the earlier one back.
        added = [project for project in ops if not any(map(is_finished, records_of(environment, project)))]
        new_files = _save_settings(environment, plan.settings)
        if ops or hook:
            say(f"Installing {count(len(ops) + len(hook), 'wheel')} into {environment.prefix}.")
        for wheels in filter(None, (ops, hook)):
            for project in wheels if wheels is ops or not has_hook else ():  # A whole hook keeps its record.
                forget_unfinished(environment, project)
            installer.install(list(wheels.values()))
    if outdated := [project for project in plan.to_remove if project not in ops]:
        installer.remove(outdated)
    if not has_hook:  # The hook comes last, so the op wheels that were here are those of an interrupted run.
        added = list({HOOK_PROJECT, *ops, *installed_ops(environment)})
    undo = [installer.removal(sorted(added))] if added else []
    if new_files:
        undo.append(["rm", *map(str, new_files)])
    return " && ".join(map(shlex.join, undo))


def _save_settings(environment: Environment, settings: Settings) -> list[Path]:
    """Let a later miss name the right cache, and a dsprebuild that can build. Return the files that are new."""
    prefix, changes = environment.prefix, {}
    is_for_this_run = settings.origins.get("cache") in ("--cache", variable_name("cache"))
    has_credentials = settings.cache != without_credentials(settings.cache)
    if is_for_this_run and not has_credentials and not environment_file(prefix).exists():
        changes[environment_file(prefix)] = {"cache": settings.cache}
    if Path(sys.prefix) != prefix:
        changes[builder_file(prefix)] = {"builder_python": sys.executable}
    if not os.access(prefix, os.W_OK):
        return []
    new = [file for file in changes if not file.exists()]
    for file, values in changes.items():
        write_settings(file, values)
    return new


def _load(environment: Environment, request: BuildRequest, ops: Sequence[str], undo: str) -> dict[str, str]:
    if not any(runs_on(with_any_vectors(level), cpu_level()) for level in request.cpu_levels):
        say("The ops are not tried here, because they were built for newer CPUs than this machine's.")
        return {}
    say(f"Loading {count(len(ops), 'op')} as a job would, with no compiler.")
    variables = {name: value for name, value in os.environ.items() if not _DROPPED_VARIABLES.fullmatch(name)}
    variables["PATH"] = ""
    if not {arch.gpu for arch in request.archs}.issuperset(find_gpus().archs):
        variables["CUDA_VISIBLE_DEVICES"] = ""  # This host's GPUs are not the job's.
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
            f"The ops are installed, but {', '.join(errors)} did not load. For {op}: {error}\n",
            fix=f"`{doctor}` looks for the cause." + (undo and f" To undo the change:\n  {undo}"),
        )
    return loaded
