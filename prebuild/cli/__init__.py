"""The command line. A command parses, calls and prints; heavy imports wait inside the one that needs them."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module

import click

from ..errors import DiskError, DsprebuildError, only_our_errors
from ..text import suggestion

# The help page's tasks, each with its commands and their modules.
_TASKS = {
    "Get a failed job going": {"fix": "fix", "doctor": "doctor"},
    "Build ops and use them": {
        "init": "install",
        "build": "build",
        "status": "node",
        "fetch": "node",
        "pin": "install",
    },
    "Serve a team or a cluster": {"serve": "serve", "misses": "misses", "worker": "worker", "slurm": "slurm"},
    "Look after a cache": {
        "list": "maintenance.artifacts",
        "verify": "maintenance.verify",
        "copy": "maintenance.copy",
        "revoke": "maintenance.artifacts",
        "gc": "maintenance.gc",
        "keygen": "maintenance.sign",
        "sign": "maintenance.sign",
    },
}
_COMMANDS = {name: module for commands in _TASKS.values() for name, module in commands.items()}


def _command(name: str) -> click.Command:
    members = vars(import_module(f".{_COMMANDS[name]}", __name__)).values()
    command = next(member for member in members if isinstance(member, click.Command) and member.name == name)
    for each in (command, *getattr(command, "commands", {}).values()):
        each.short_help = each.get_short_help_str(sys.maxsize)  # click cuts off a summary unless it was given one.
    return command


class _Commands(click.Group):
    """This group imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing:  # The shell is asking for completions.
                return None
            ctx.fail(f"No such command {cmd_name!r}. {suggestion(cmd_name, _COMMANDS)}")
        return _command(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for task, names in _TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), _command(name).get_short_help_str()) for name in names])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="dsprebuild")
def dsprebuild() -> None:
    """Compile DeepSpeed's ops once, so that no node compiles at train time.

    \b
    Examples:
      dsprebuild fix --log slurm-1234.out
      dsprebuild build --arch '7.0;7.5;8.0' --cache /shared/ops
      dsprebuild init --cache /shared/ops
      dsprebuild status
    """


def main() -> None:
    run(partial(dsprebuild, prog_name="dsprebuild"))


def run(command: Callable[[], object]) -> None:
    """Exit with 0 when done, 1 on a failure or a miss, and 2 on bad usage."""
    # A scheduler's SIGTERM then cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with only_our_errors("Please report it, with the traceback that DSPREBUILD_LOG=info adds."):
            _explaining_disk_faults(command)
    except DsprebuildError as error:
        if error.__cause__ and os.environ.get("DSPREBUILD_LOG") == "info":
            sys.excepthook(type(error.__cause__), error.__cause__, error.__cause__.__traceback__)
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)


def _explaining_disk_faults(command: Callable[[], object]) -> None:
    try:
        command()
    except OSError as error:
        where = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, (str, bytes, os.PathLike)) else ""
        fix = "Check the path, its rights and the free space." if where else "Check the free space, also in TMPDIR."
        raise DiskError(f"{error.strerror or error}{where}.", fix=fix) from None
