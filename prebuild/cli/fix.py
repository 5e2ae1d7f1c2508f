"""`dsprebuild fix`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, BinaryIO

import click

from ..accelerators import accelerator_with
from ..doctor.log.diagnosis import Diagnosis, diagnose
from ..doctor.log.report import render
from ..errors import DsprebuildError, UsageError, needing_extra
from ..messages import say
from ..model.ops import OpChoice
from ..model.request import BuildRequest, combine
from ..providers.catalog import require_support, warnings_about
from ..settings import load_settings
from ..text import count, table
from . import options
from .json_output import fix_json, print_json, reporting_failure
from .scope import hardware_of, ops_of

if TYPE_CHECKING:
    from ..fix.plan import FixPlan


@click.command()
@options.log
@click.option("--python", type=options.LOCATION, help="The job's Python. Default: the active one, else the log's.")
@options.ops
@options.hardware
@options.cache
@options.toolchain
@click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
@click.option("--dry-run", is_flag=True, help="Print the plan and stop.")
@options.as_json
@reporting_failure
def fix(log: tuple[BinaryIO, ...], yes: bool, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Make an environment train with no compiler: build what its jobs need, install it there, and check it.

    It shows its plan and asks once. It can run from outside the environment, and never changes torch or DeepSpeed.
    Run it again after an upgrade of either. For a job with several logs, repeat --log.

    \b
    Examples:
      dsprebuild fix --log slurm-1234.out
      dsprebuild fix --python /opt/train/bin/python --from-config ds_config.json --arch A100 --yes
    """
    with needing_extra("build", "`dsprebuild fix`"):
        from ..fix.plan import describe
        from ..fix.run import carry_out

    plan = _plan(_diagnose(log, given["python"], given["accelerator"]), **given)
    (say if as_json else click.echo)(table((f"{label}:", text) for label, text in describe(plan)))
    if not dry_run and not yes and not plan.is_empty:
        _ask()
    result = None if dry_run else carry_out(plan)
    if as_json:
        print_json(**fix_json(plan, result))
    elif plan.is_empty:
        click.echo("Nothing to do: the environment has all of these ops.")
    elif result:
        number = len(result.loaded)
        ops = f"{count(number, 'op')} {'loads' if number == 1 else 'load'} with no compiler"
        warnings = [f"But {cause}. {cure}" for cause, cure in warnings_about(plan.environment)]
        next_step = " ".join(warnings) or "Start your job as before."
        click.echo(f"Done: {ops if number else 'the ops are installed'}. {next_step}")
        if result.undo:
            click.echo(f"To undo this:\n  {result.undo}")
            if plan.environment.has_hook:
                click.echo(
                    "Jobs then take their ops from the cache. They compile again once dsprebuild is uninstalled."
                )


def _diagnose(logs: tuple[BinaryIO, ...], python: str | None, accelerator: str | None) -> Diagnosis:

    if not logs:
        return Diagnosis()
    if not (diagnosis := diagnose(*logs, python=python, accelerator=accelerator)).request:
        say(render(diagnosis) + "\n")
        if diagnosis.causes:
            raise DsprebuildError("Prebuilt ops would not cure this failure, so nothing was changed.")
        raise DsprebuildError(
            "The log shows no failure that dsprebuild knows, so nothing was changed.",
            fix="To prebuild the ops all the same, leave out --log.",
        )
    if diagnosis.request.record:
        say(render(diagnosis) + "\n")
        raise DsprebuildError("Only the job itself shows what has to be built, so nothing was changed.")
    if diagnosis.install:
        say("Installing DeepSpeed is what failed. Unless you have done so, first run this in the job's environment:")
        say(f"  {diagnosis.install}")
    say(f"The job failed because: {diagnosis.causes[0].summary}")
    return diagnosis


def _plan(
    diagnosis: Diagnosis,
    *,
    python: str | None,
    cache: str | None,
    ops: tuple[str, ...],
    from_config: tuple[str, ...],
    accelerator: str | None,
    arch: tuple[str, ...],
    cpu: tuple[str, ...],
    mixed: bool,
    toolchain: str,
) -> FixPlan:
    from ..fix.environment import environment_to_fix
    from ..fix.plan import find_earlier, make_plan
    from ..fix.wanted import choose_accelerator, wanted_build

    archs, levels = hardware_of(arch, cpu, accelerator)
    environment, in_log = environment_to_fix(python, diagnosis.environment), diagnosis.request or BuildRequest()
    settings = load_settings(environment.prefix, environment.path, cache=cache)
    earlier = find_earlier(environment, settings)
    accelerator = accelerator or (
        accelerator_with(archs) if archs else choose_accelerator(environment, in_log, earlier)
    )
    require_support(environment, accelerator)
    choice = ops_of(environment, accelerator, ops, from_config) or OpChoice()
    given = BuildRequest(choice, combine(levels or (0,), archs, mixed=mixed), accelerator, toolchain)
    return make_plan(environment, settings, wanted_build(environment, given, in_log, earlier))


def _ask() -> None:
    try:
        is_wanted = click.confirm("Go ahead?", default=True, err=True)
    except click.Abort:
        raise UsageError("There was no answer, so nothing was changed.", fix="Add --yes to go ahead.") from None
    if not is_wanted:
        raise DsprebuildError("Nothing was changed.")
