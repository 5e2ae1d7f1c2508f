"""The `dsprebuild slurm` commands."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from pathlib import Path

import click

from ..errors import DsprebuildError, UsageError
from ..messages import say
from ..model import document
from ..node.environment import Environment
from ..node.finding import environment_at, find_environment
from ..providers.catalog import choose_ops
from ..settings import SITE_FILE
from ..slurm import scripts
from ..slurm.commands import parse_options
from ..slurm.prolog import log_line, run_prolog
from ..slurm.setup import Setup, set_up_for_site, set_up_for_user
from ..slurm.task_prolog import Task, run_task_prolog
from ..text import count, table
from . import options
from .json_output import print_json, warn_of_missing_hook

_LOG = Path("/var/log/dsprebuild-prolog.log")
_SCRIPT = click.Path(exists=True, dir_okay=False, path_type=Path)
_SECONDS = click.FloatRange(0, 3600, min_open=True)

_site_options = options.together(
    click.option(
        "--env", "prefixes", metavar="DIR", type=options.PATH, multiple=True, help="An environment. Repeat for more."
    ),
    click.option(
        "--config", metavar="FILE", type=options.PATH, default=SITE_FILE, show_default=True, help="Root's settings."
    ),
    click.option("--log", metavar="FILE", type=options.PATH, default=_LOG, show_default=True, help="The prolog's log."),
)
_job_options = options.together(
    click.option("--ops", metavar="LIST", help="The ops that jobs need. Default: all that were built."),
    click.option("--require", "must_hit", is_flag=True, help="Fail the job at once if one of them is missing."),
)


@click.group()
def slurm() -> None:
    """Stage ops before a job starts, and ask the nodes what they are.

    \b
    Examples:
      dsprebuild slurm setup /etc/slurm/dsprebuild --env /opt/train
      dsprebuild slurm setup ~/bin --user
      dsprebuild slurm probe --python /opt/train/bin/python
    """


@slurm.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@_site_options
@click.option("--user", "is_user", is_flag=True, help="Write only a task prolog, for your own jobs.")
@click.option(
    "--task-prolog",
    "wants_task_prolog",
    is_flag=True,
    help="Print the TaskProlog line too, which needs a mount in Pyxis containers. "
    "--ops, --require and --existing-task-prolog imply this.",
)
@_job_options
@click.option("--existing-prolog", metavar="FILE", type=_SCRIPT, help="The site's own prolog, to be run too.")
@click.option("--existing-task-prolog", metavar="FILE", type=_SCRIPT, help="Likewise for its task prolog.")
@click.option("--drop-existing", is_flag=True, help="Stop running the site's scripts that an earlier setup chained.")
def setup(
    folder: Path,
    prefixes: tuple[Path, ...],
    config: Path,
    log: Path,
    is_user: bool,
    wants_task_prolog: bool,
    ops: str | None,
    must_hit: bool,
    existing_prolog: Path | None,
    existing_task_prolog: Path | None,
    drop_existing: bool,
) -> None:
    """Write the scripts into FOLDER, and print the lines that make Slurm run them. Slurm's files stay as they are.

    Every node must have FOLDER, the environments and this dsprebuild at the same paths.

    \b
    Examples:
      dsprebuild slurm setup /etc/slurm/dsprebuild --env /opt/train --existing-prolog /etc/slurm/prolog.sh
      dsprebuild slurm setup ~/bin --user --require --ops fused_adam
    """
    if is_user and (len(prefixes) > 1 or existing_prolog):
        raise UsageError(
            "--user writes only a task prolog.", fix="Give it at most one --env, and no --existing-prolog."
        )
    if not is_user and not prefixes:
        raise UsageError(
            "Name the site's environments, as in --env /opt/train.", fix="Without admin rights, use --user."
        )
    prefixes = tuple(Path(os.path.abspath(prefix)) for prefix in prefixes)
    _check_environments(prefixes, ops)
    wanted = Setup(folder, prefixes, ops, must_hit, existing_task_prolog, drop_existing)
    if is_user:
        click.echo(set_up_for_user(wanted))
        return
    steps = set_up_for_site(
        wanted, config.absolute(), log.absolute(), existing_prolog, wants_task_prolog=wants_task_prolog
    )
    for advice, line in steps:
        say(advice)
        if line:
            click.echo(line)


def _check_environments(prefixes: tuple[Path, ...], ops: str | None) -> None:
    """Refuse a wrong environment or op now, since the scripts run unattended."""
    for environment in map(environment_at, prefixes) if prefixes else _own_environment():
        if ops is not None:
            choose_ops(environment, environment.default_accelerator, ops)
        warn_of_missing_hook(environment)


def _own_environment() -> list[Environment]:
    """Return the environment that we run in, if it has torch."""
    with suppress(UsageError):
        return [find_environment()]
    return []


@slurm.command()
@_site_options
@click.option("--time-limit", metavar="SECONDS", type=_SECONDS, default=scripts.PROLOG_SECONDS, show_default=True)
def prolog(prefixes: tuple[Path, ...], config: Path, log: Path, time_limit: float) -> None:
    """Stage this node's ops into the site store, as root. Whatever happens, it logs and exits with 0.

    \b
    Example:
      dsprebuild slurm prolog --env /opt/train
    """

    def tell(message: str) -> None:
        log_line(log, message)
        with suppress(OSError):
            say(message)

    run_prolog(prefixes, config, time_limit, tell)


@slurm.command("task-prolog")
@click.option("--python", type=options.LOCATION, help="The job's Python. Default: the first on PATH.")
@_job_options
@click.option("--time-limit", metavar="SECONDS", type=_SECONDS, default=scripts.TASK_PROLOG_SECONDS, show_default=True)
def task_prolog(python: str | None, ops: str | None, must_hit: bool, time_limit: float) -> None:
    """Stage the job's ops as its owner, and print `export` lines for Slurm. Only --require can fail the job.

    \b
    Example:
      dsprebuild slurm task-prolog --require --ops fused_adam
    """
    raise SystemExit(not run_task_prolog(Task(python, ops, must_hit, time_limit), click.echo))


@slurm.command()
@click.option(
    "--python", "pythons", type=options.LOCATION, multiple=True, help="An environment to list. Repeat for more."
)
@click.option("--partition", metavar="NAMES", help="Ask only these partitions' nodes.")
@click.option("--nodes", metavar="LIST", help="Ask only these nodes, as in gpu[01-04].")
@click.option("--wait", metavar="SECONDS", type=_SECONDS, default=60, show_default=True, help="For busy nodes.")
@click.option("--srun", metavar="NAME=VALUE", multiple=True, help="An option for srun, such as account=ml.")
@click.option("-o", "--output", metavar="FILE", type=options.PATH, default="dsprebuild.toml", show_default=True)
@options.as_json
def probe(
    pythons: tuple[str, ...],
    partition: str | None,
    nodes: str | None,
    wait: float,
    srun: tuple[str, ...],
    output: Path,
    as_json: bool,
) -> None:
    """Ask the nodes for their GPU arch, driver, CPU level and glibc, and write a fleet file.

    Each node runs this dsprebuild in a job of a moment. Nodes that are down, asleep or stay busy are left out.

    \b
    Example:
      dsprebuild slurm probe --python /opt/train/bin/python --partition gpu
      dsprebuild build --fleet dsprebuild.toml
    """
    from ..fleet.file import draft, node_types
    from ..slurm.probe import probe_nodes

    if os.path.lexists(output):
        raise UsageError(f"{output} exists, and may hold your edits.", fix="Move it, or choose another with --output.")
    environments = [find_environment(python) for python in pythons] or _own_environment()
    say(f"Asking the nodes, and waiting at most {wait:g} s for busy ones.")
    probed = probe_nodes(partition, nodes, parse_options(srun), wait)
    for host, reason in probed.silent.items():
        say(f"Left out {host}: {reason}")
    if not (types := node_types(probed)):
        raise DsprebuildError("No node answered.", fix="Try a longer --wait, or give what Slurm asks for with --srun.")
    with output.open("x", encoding="utf-8") as file:
        file.write(draft(environments, types, probed))
    if as_json:
        print_json(file=output, nodes=types, left_out=probed.silent)
        return
    columns = ("arch", "driver", "cpu", "glibc", "hosts")
    rows = [(name, *(facts.get(column, "-") for column in columns)) for name, facts in types.items()]
    click.echo(table([("TYPE", *map(str.upper, columns)), *rows]))
    step = "Next" if environments else "Add your environments to it, then"
    command = shlex.join(["dsprebuild", "build", "--fleet", str(output)])
    say(f"Wrote {count(len(types), 'node type')} to {output}. {step}: {command}")


@slurm.command(hidden=True)
def describe() -> None:
    """Print what this node is. `probe` runs it on each."""
    from ..slurm.probe import describe_this_node

    click.echo(document.dump(**describe_this_node()), nl=False)
