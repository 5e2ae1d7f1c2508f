"""`dsprebuild build --record -- COMMAND…`."""

from __future__ import annotations

import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ..accelerators import accelerator_with
from ..builder.site import publish_own_wheel
from ..cache.pins import hook_wheel, url_pin
from ..cache.publisher import Publisher
from ..cache.reader import Cache
from ..errors import UsageError, needing_extra
from ..fleet.matrix import Job
from ..fleet.run import advice_after
from ..machines import HOST
from ..messages import say
from ..model.cpu import require_levels_of
from ..model.request import BuildRequest
from ..node.environment import Environment
from ..node.finding import find_environment
from ..settings import Settings, load_settings
from ..settings.keys import read_signing_key
from ..text import count
from . import options
from .json_output import print_json
from .outcome import outcome_json, print_outcome
from .scope import default_python, hardware_of
from .site import print_site_line

# These go on `build`.
record_options = options.together(
    click.option("--record", is_flag=True, help="Run COMMAND, and publish its extensions and Triton kernels."),
    click.argument("command", nargs=-1, metavar="[-- COMMAND...]"),
)
_USED = ("python", "cache", "arch", "cpu", "mixed")


def build_recorded(
    is_asked: bool, command: Sequence[str], given: dict[str, Any], toolchain: str, jobs: int | None, *, as_json: bool
) -> bool:
    """Return whether the command and every build succeeded. `given` holds the other flags by their names."""
    _check_usage(is_asked, command, given)
    with needing_extra("build", "`dsprebuild build`"):
        from ..builder.record import Hardware, Recorder

    archs, levels = hardware_of(given["arch"], given["cpu"], None)
    environment = _environment_of(command, given["python"])
    if (machine := environment.machine) != HOST:
        raise UsageError(
            f"--record runs the job, and this host cannot run one for {machine}.", fix=f"Record on an {machine} host."
        )
    require_levels_of(machine, levels)
    # A DeepSpeed that is not supported is no obstacle to the extensions beside it.
    environment.require_support(accelerator_with(archs))
    settings = load_settings(environment.prefix, environment.path, cache=given["cache"])
    _require_hook(environment, settings)
    recorder = Recorder(settings, Hardware(levels, archs, given["mixed"]), toolchain, jobs)
    status = recorder.run(command, sys.__stderr__ if as_json else None)

    outcome, accelerator = recorder.outcome, environment.default_accelerator
    job = Job(accelerator, environment, BuildRequest(accelerator=accelerator), settings, jobs)
    if as_json:
        print_json(**outcome_json(job, outcome, dry_run=False), status=status)
    elif recorder.was_asked:
        print_outcome(outcome, dry_run=False)
        has_line = outcome.succeeded and print_site_line(job.settings)
        for warning in advice_after(job, checks_ops=False, has_install_line=has_line, is_described=False):
            say(warning)
    kept = len({record.artifact.id for record in (*outcome.published, *outcome.plan.cached)})
    if status:
        ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        rest = f"What it loaded until then is kept: {count(kept, 'build')}." if kept else "Nothing was built."
        say(f"Error: the command {ending}. {rest}")
    elif not recorder.was_asked:
        say(
            "Error: the command loaded no extension and no Triton kernel, so nothing was built. It must run on this "
            "host, in an environment that has this release of dsprebuild, and get as far as the code that loads them."
        )
    return not status and recorder.was_asked and outcome.succeeded


def _check_usage(is_asked: bool, command: Sequence[str], given: dict[str, Any]) -> None:
    """Raise if the flags or the command are wrong. No message repeats the command, which may hold a token."""
    if not is_asked:
        raise UsageError(
            "Got an unexpected extra argument.",
            fix="Quote a list, as in --arch '8.0 9.0'. A command to record goes after `--record --`.",
        )
    if not command:
        raise UsageError("--record needs a command.", fix="Put it last, as in `--record -- python train.py`.")
    if not shutil.which(command[0]):
        raise UsageError(
            "Cannot run the command to record, because its first word names no program.",
            fix="Give it without quotes around the whole, as in `--record -- env NAME=VALUE python train.py`.",
        )
    options.refuse(given, "does not go with --record, which builds what its command loads, here and now", but=_USED)


def _require_hook(environment: Environment, settings: Settings) -> None:
    """Raise if the job would run without the hook. Our own wheel is published, so that one command installs it."""
    if environment.has_hook:
        return
    Publisher(cache := Cache.open(settings)).prepare()
    publish_own_wheel(cache, read_signing_key(settings.signing_key) if settings.signing_key else None)
    wheel = hook_wheel(cache, settings.read_keys())
    install = [environment.python, "-m", "pip", "install", url_pin(cache.storage.url, wheel)]
    raise UsageError(
        f"dsprebuild is not installed for {environment.python}, so its jobs can be neither recorded nor served.",
        fix=f"Install it there, and run this command again:\n  {shlex.join(install)}",
    )


def _environment_of(command: Sequence[str], python: str | None) -> Environment:
    """Return the command's environment. A program such as `torchrun` lies beside its environment's Python."""
    if not python and (program := shutil.which(command[0])):
        with suppress(UsageError):
            is_python = Path(program).name.startswith("python")
            return find_environment(program if is_python else str(Path(program).with_name("python")))
    return find_environment(python or default_python())
