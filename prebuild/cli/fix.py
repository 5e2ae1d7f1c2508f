"""`dsprebuild fix`."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import click

from ..accelerators import accelerator_with
from ..cache.storage.location import without_credentials
from ..doctor.log.diagnosis import Diagnosis, diagnose
from ..doctor.log.report import install_advice, render
from ..errors import DsprebuildError, UsageError
from ..fix.caches import settings_for
from ..fix.compiled import plan_packages, spec_in_log
from ..fix.compiler import lacks_compiler
from ..fix.plan import FixPlan, describe, find_earlier, hardware_in, make_plan, plan_without_ops
from ..fix.run import FixResult, build_rest, carry_out
from ..fix.undo import describe_undo, plan_undo, undo, what_stays
from ..fix.wanted import choose_accelerator, environment_to_fix, needed_first, wanted_build
from ..messages import say
from ..model.ops import OpChoice
from ..model.package import Spec
from ..model.request import BuildRequest, combine
from ..node.environment import Environment
from ..providers.catalog import choose_ops, require_support, required_providers, warnings_about
from ..settings import Settings, load_settings
from ..text import count, table
from . import options
from .json_output import fix_json, print_json, reporting_failure
from .scope import hardware_of, ops_of


@click.command()
@options.log
@click.option("--missed", metavar="OP", help="In place of --log: what a job missed, on the node of --arch and --cpu.")
@click.option("--python", type=options.LOCATION, help="The job's Python. Default: the active one, else the log's.")
@options.ops
@options.packages
@options.hardware
@options.cache
@options.toolchain
@click.option("--undo", "is_undo", is_flag=True, help="Take all that fix has added out of the environment.")
@click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
@click.option("--dry-run", is_flag=True, help="Print the plan and stop.")
@options.as_json
@reporting_failure
def fix(log: tuple[BinaryIO, ...], is_undo: bool, yes: bool, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Make an environment train with no compiler: set it up for a cache, build what that lacks, and check it.

    It shows its plan and asks. What the job needs comes first. It can run from outside the environment, and changes
    the version of no other package. Run it again after an upgrade. For a job with several logs, repeat --log.

    \b
    Examples:
      dsprebuild fix --log slurm-1234.out
      dsprebuild fix --python /opt/train/bin/python --from-config ds_config.json --arch A100 --yes
      dsprebuild fix --package flash-attn==2.8.3 --arch 'A100;H100'
      dsprebuild fix --undo
    """
    python, cache = given.pop("python"), given.pop("cache")
    if is_undo:
        if log or cache or any(value not in (None, (), False, "auto") for value in given.values()):
            raise UsageError("--undo takes back all that `fix` did.", fix="Name only the environment, with --python.")
        return _undo(environment_to_fix(python, None), yes=yes, dry_run=dry_run, as_json=as_json)
    if log and given["missed"]:
        raise UsageError("--log and --missed each say what a job needs.", fix="Leave out one of the two.")
    diagnosis = _diagnose(log, python, given["accelerator"])
    environment = environment_to_fix(python, diagnosis.environment)
    settings, unused = _with_cache_of_log(environment, cache, diagnosis.cache, may_ask=not (yes or dry_run))
    specs = _specs(environment, given.pop("package"), diagnosis, may_ask=dry_run or not yes)
    plan = _plan(environment, settings, diagnosis, specs, given)
    tell = say if as_json else click.echo
    tell(_laid_out([*describe(plan), *unused]))
    if not (dry_run or yes or plan.is_empty):
        _ask()
    result = None if dry_run else _carry_out(plan, tell)
    if as_json:
        print_json(**fix_json(plan, result))
    elif plan.is_empty:
        has = "all of these ops" if plan.has_ops else "these packages, built for its torch" if specs else "a compiler"
        click.echo(f"Nothing to do: the environment has {has}.")
    return None


def _specs(environment: Environment, texts: Sequence[str], diagnosis: Diagnosis, *, may_ask: bool) -> tuple[Spec, ...]:
    """Return the packages that the user names or, if the user will be asked, the one that the log blames."""
    if texts or not diagnosis.package:
        return tuple(dict.fromkeys(map(Spec.parse, texts)))
    spec = spec_in_log(environment, diagnosis.package)
    if not may_ask:
        raise UsageError(
            f"Only the log names {spec}, and a package's setup.py is code. Nothing was changed.",
            fix=f"If you trust that package, add --package {shlex.quote(str(spec))}.",
        )
    return (spec,)


def _carry_out(plan: FixPlan, tell: Callable[[str], None]) -> FixResult:
    result = carry_out(plan)
    if not plan.is_empty:
        warnings = [f"But {cause}. {fix}" for cause, fix in warnings_about(plan.environment)]
        tell(f"Done: {_achieved(plan, result)}. {' '.join(warnings) or 'Start your job now.'}")
        tell("`dsprebuild fix --undo` takes the changes back.")
    if not plan.to_build_later:
        return result
    tell(f"Going on with the rest, for {hardware_in(plan.request)}. Ctrl-C is safe from here on.")
    return build_rest(plan, result)


def _achieved(plan: FixPlan, result: FixResult) -> str:
    parts = [f"{each.spec} is built for this torch and installed" for each in plan.packages]
    if plan.adds_compiler or (plan.needs_hook and not plan.has_ops):
        parts.append("torch.compile has a compiler")
    if number := len(result.loaded):
        parts.append(f"{count(number, 'op')} {'loads' if number == 1 else 'load'} with no compiler")
    elif plan.has_ops:
        parts.append("the ops are in the cache")
    return ", and ".join(parts)


def _undo(environment: Environment, *, yes: bool, dry_run: bool, as_json: bool) -> None:
    plan = plan_undo(environment)
    stays = dict(what_stays(environment, load_settings(environment.prefix, environment.path)))
    (say if as_json else click.echo)(_laid_out(describe_undo(plan)))
    if not dry_run and not plan.is_empty:
        if not yes:
            _ask()
        undo(plan)
    if as_json:
        print_json(python=environment.python, uninstalled=plan.packages, deleted=plan.files, stays=list(stays))
    elif plan.is_empty:
        click.echo("Nothing to undo: the environment has nothing from `fix`.")
    elif not dry_run:
        click.echo("Done: the environment has nothing from `fix` any more.")
        for folder, command in stays.items():
            click.echo(f"{folder} stays, since other builds and jobs may use it. To empty it: {command}")


def _laid_out(lines: Iterable[tuple[str, str]]) -> str:
    return table((f"{label}:", text) for label, text in lines)


def _diagnose(logs: tuple[BinaryIO, ...], python: str | None, accelerator: str | None) -> Diagnosis:
    if not logs:
        return Diagnosis()
    if not (diagnosis := diagnose(*logs, python=python, accelerator=accelerator)).has_command:
        say(render(diagnosis) + "\n")
        if diagnosis.causes:
            raise DsprebuildError("Prebuilt ops would not cure this failure, so nothing was changed.")
        raise DsprebuildError(
            "The log shows no failure that dsprebuild knows, so nothing was changed.",
            fix="To prebuild the ops all the same, leave out --log.",
        )
    if diagnosis.request and diagnosis.request.record:
        say(render(diagnosis) + "\n")
        raise DsprebuildError("Only the job itself shows what has to be built, so nothing was changed.")
    for line in install_advice(diagnosis):
        say(line)
    say(f"The job failed because: {diagnosis.causes[0].summary}")
    return diagnosis


def _with_cache_of_log(
    environment: Environment, cache: str | None, in_log: str, *, may_ask: bool
) -> tuple[Settings, list[tuple[str, str]]]:
    """Return the settings, and the plan's line on a log's cache that is not used. That gets no request unasked."""
    settings = settings_for(environment, cache)
    if cache or not in_log or in_log in map(without_credentials, (settings.cache, *settings.upstream)):
        return settings, []
    say(f"The log names the cache {in_log}. Whoever can write to it could run code in your jobs.")
    if may_ask and _confirms("Do you trust it?", default=False):
        return settings_for(environment, in_log), []
    return settings, [("Not used", f"the log's cache. If you trust it, add --cache {shlex.quote(in_log)}")]


def _plan(
    environment: Environment, settings: Settings, log: Diagnosis, specs: tuple[Spec, ...], flags: Mapping[str, Any]
) -> FixPlan:
    """Plan for the ops, unless only packages or a compiler are asked for, and add those."""
    archs, levels = hardware_of(flags["arch"], flags["cpu"], flags["accelerator"])
    targets = combine(levels or (0,), archs, mixed=flags["mixed"])
    given = BuildRequest(OpChoice(), targets, flags["accelerator"] or "", flags["toolchain"])
    packages = plan_packages(environment, settings, given._replace(packages=specs))
    names_ops = log.request or flags["ops"] or flags["from_config"] or flags["missed"]
    has_only_packages = specs or (packages and not required_providers(environment))
    if names_ops or not (has_only_packages or log.needs_compiler):
        plan = _plan_ops(environment, settings, given, log.request or BuildRequest(), flags)
    else:
        plan = plan_without_ops(environment, settings, needs_hook=log.needs_compiler)
    adds_compiler = log.needs_compiler and lacks_compiler(environment, given.toolchain)
    return plan._replace(packages=packages, adds_compiler=adds_compiler)


def _plan_ops(
    environment: Environment, settings: Settings, given: BuildRequest, in_log: BuildRequest, flags: Mapping[str, Any]
) -> FixPlan:
    earlier = find_earlier(environment, settings)
    accelerator = given.accelerator or (
        accelerator_with(given.archs) if given.archs else choose_accelerator(environment, in_log, earlier)
    )
    require_support(environment, accelerator)
    if flags["missed"]:  # Then the hardware is that of one node, as a log would show it.
        in_log = BuildRequest(choose_ops(environment, accelerator, flags["missed"]), given.targets)
        given = given._replace(targets=())
    ops = ops_of(environment, accelerator, flags["ops"], flags["from_config"]) or OpChoice()
    given = given._replace(ops=ops, accelerator=accelerator)
    wanted = wanted_build(environment, given, in_log, earlier)
    return make_plan(environment, settings, needed_first(environment, wanted, given, in_log, earlier), wanted)


def _ask() -> None:
    if not _confirms("Go ahead?", default=True):
        raise DsprebuildError("Nothing was changed.")


def _confirms(question: str, *, default: bool) -> bool:
    try:
        return click.confirm(question, default=default, err=True)
    except click.Abort:
        raise UsageError("There was no answer, so nothing was changed.", fix="Add --yes to go ahead.") from None
