"""`dsprebuild fix`."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import click

from ..accelerators import accelerator_with
from ..cache.storage.location import without_credentials
from ..doctor.log.diagnosis import Diagnosis, diagnose
from ..doctor.log.report import install_advice, render
from ..errors import DsprebuildError, UsageError
from ..fix.caches import settings_for
from ..fix.compiled import PackagePlan, carry_out_packages, describe_packages, plan_packages, spec_in_log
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
from ..providers.catalog import choose_ops, require_support, warnings_about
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
    packages = _plan_packages(environment, settings, specs, given)
    names_ops = diagnosis.request or given["ops"] or given["from_config"] or given["missed"]
    if specs and not (names_ops or diagnosis.needs_compiler):
        return _fix_packages(environment, settings, packages, yes=yes, dry_run=dry_run, as_json=as_json)
    if diagnosis.needs_compiler and not names_ops:
        plan = plan_without_ops(environment, settings)
    else:
        plan = _plan(environment, settings, diagnosis.request or BuildRequest(), **given)
    if diagnosis.needs_compiler:
        plan = plan._replace(adds_compiler=lacks_compiler(environment, given["toolchain"]))
    _show([*describe(plan), *describe_packages(environment, settings, packages), *unused], as_json)
    if not dry_run and not yes and (packages or not plan.is_empty):
        _ask()
    result = None if dry_run else _install(environment, settings, packages, as_json).merged(_carry_out(plan, as_json))
    if as_json:
        print_json(**fix_json(plan, result, [each.spec for each in packages]))
    elif plan.is_empty and not packages:
        click.echo("Nothing to do: the environment has all of these ops." if plan.has_ops else "Nothing to do.")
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


def _plan_packages(
    environment: Environment, settings: Settings, specs: tuple[Spec, ...], given: Mapping[str, Any]
) -> list[PackagePlan]:
    archs, levels = hardware_of(given["arch"], given["cpu"], given["accelerator"])
    targets, accelerator = combine(levels or (0,), archs), given["accelerator"] or ""
    return plan_packages(
        environment, settings, BuildRequest(OpChoice(), targets, accelerator, given["toolchain"], packages=specs)
    )


def _fix_packages(
    environment: Environment,
    settings: Settings,
    packages: list[PackagePlan],
    *,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Install packages and nothing else. They need no hook."""
    _show(
        [("Environment", f"{environment.python} ({environment})"), *describe_packages(environment, settings, packages)],
        as_json,
    )
    if packages and not dry_run and not yes:
        _ask()
    result = None if dry_run else _install(environment, settings, packages, as_json)
    if as_json:
        request = packages[0].request if packages else BuildRequest()
        plan = FixPlan(environment, settings, request, request, [], [], [], [])
        print_json(**fix_json(plan, result, [each.spec for each in packages]))
    elif not packages:
        click.echo("Nothing to do: the environment has these packages, built for its torch.")


def _install(environment: Environment, settings: Settings, packages: list[PackagePlan], as_json: bool) -> FixResult:
    if not packages:
        return FixResult([], [], {}, "")
    result = carry_out_packages(environment, settings, packages)
    names = ", ".join(record.wheel.project for record in result.installed)
    (say if as_json else click.echo)(f"Installed {names}, built for this torch.")
    return result


def _carry_out(plan: FixPlan, as_json: bool) -> FixResult:
    result, tell = carry_out(plan), say if as_json else click.echo
    if not plan.is_empty:
        warnings = [f"But {cause}. {fix}" for cause, fix in warnings_about(plan.environment)]
        tell(f"Done: {_achieved(plan, result)}. {' '.join(warnings) or 'Start your job now.'}")
        tell("`dsprebuild fix --undo` takes the changes back.")
    if not plan.to_build_later:
        return result
    tell(f"Going on with the rest, for {hardware_in(plan.request)}. Ctrl-C is safe from here on.")
    return build_rest(plan, result)


def _achieved(plan: FixPlan, result: FixResult) -> str:
    parts = ["torch.compile has a compiler"] if plan.adds_compiler or not plan.has_ops else []
    if number := len(result.loaded):
        parts.append(f"{count(number, 'op')} {'loads' if number == 1 else 'load'} with no compiler")
    elif plan.has_ops:
        parts.append("the ops are in the cache")
    return ", and ".join(parts)


def _undo(environment: Environment, *, yes: bool, dry_run: bool, as_json: bool) -> None:
    plan = plan_undo(environment)
    stays = dict(what_stays(environment, load_settings(environment.prefix, environment.path)))
    _show(describe_undo(plan), as_json)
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


def _show(lines: Iterable[tuple[str, str]], as_json: bool) -> None:
    (say if as_json else click.echo)(table((f"{label}:", text) for label, text in lines))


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
    environment: Environment,
    settings: Settings,
    in_log: BuildRequest,
    *,
    missed: str | None,
    ops: tuple[str, ...],
    from_config: tuple[str, ...],
    accelerator: str | None,
    arch: tuple[str, ...],
    cpu: tuple[str, ...],
    mixed: bool,
    toolchain: str,
) -> FixPlan:
    (archs, levels), earlier = hardware_of(arch, cpu, accelerator), find_earlier(environment, settings)
    accelerator = accelerator or (
        accelerator_with(archs) if archs else choose_accelerator(environment, in_log, earlier)
    )
    require_support(environment, accelerator)
    targets = combine(levels or (0,), archs, mixed=mixed)
    if missed:
        in_log, targets = BuildRequest(choose_ops(environment, accelerator, missed), targets), combine((0,), ())
    given = BuildRequest(
        ops_of(environment, accelerator, ops, from_config) or OpChoice(), targets, accelerator, toolchain
    )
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
