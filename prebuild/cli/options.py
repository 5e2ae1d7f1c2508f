"""The options that several commands share, and what they come to."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, NamedTuple, TypeVar

import click

from ..errors import UsageError
from ..machines import HOST
from ..messages import say
from ..model.cpu import parse_levels, parse_machine, require_levels_of
from ..model.gpu import Arch, parse_archs
from ..model.ops import OpChoice
from ..model.target import ACCELERATORS
from ..node.installation import Installation
from ..providers import ANY, active_environment, choose_ops, find_installation
from ..resolver.lookups import resolvers_for
from ..resolver.resolver import Resolver
from ..settings import Settings, load_settings

Command = TypeVar("Command", bound=Callable[..., Any])


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


# These check nothing. They make shells complete file names.
LOCATION = click.Path(readable=False)
PATH = click.Path(readable=False, path_type=Path)

python = click.option(
    "--python", type=LOCATION, help="The training environment's Python. Default: our own, else the active one."
)
described = together(
    click.option(
        "--requirements",
        metavar="FILE",
        type=PATH,
        help="In place of --python: an environment that is not here, as `pip freeze` or `uv export` lists it.",
    ),
    click.option("--python-version", metavar="X.Y", help="That environment's Python. Default: our own."),
    click.option("--machine", metavar="TYPE", help="That environment's machine: x86_64 or aarch64. Default: this one."),
)
cache = click.option(
    "--cache", metavar="LOCATION", type=LOCATION, help="A directory, or a file://, s3:// or http(s):// URL."
)
store = click.option("--store", metavar="DIR", type=LOCATION, help="Where this node keeps unpacked ops.")
toolchain = click.option(
    "--toolchain",
    type=click.Choice(["auto", "system", "managed"], case_sensitive=False),
    default="auto",
    help="system never downloads, and honours CUDA_HOME and CXX. managed installs from conda-forge.",
)
executor = together(
    click.option("-j", "--jobs", type=click.IntRange(1), help="Compilers at once. Default: by cores and memory."),
    click.option(
        "--executor",
        type=click.Choice(["local", "slurm"], case_sensitive=False),
        default="local",
        help="slurm compiles in a job array, with an array task for each op.",
    ),
    click.option(
        "--sbatch", metavar="NAME=VALUE", multiple=True, help="An option for that array, such as partition=cpu."
    ),
)
logs = together(
    click.option(
        "--log", type=click.File("rb"), multiple=True, help="A failed job's output. Use - for standard input."
    ),
    click.argument("more", metavar="[FILE]...", type=click.File("rb"), nargs=-1),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
ops = together(
    click.option("--ops", metavar="LIST", multiple=True, help="Op names such as fused_adam,cpu_adam, or all."),
    click.option(
        "--from-config",
        metavar="FILE",
        type=LOCATION,
        multiple=True,
        help="Take the ops that this DeepSpeed configuration needs.",
    ),
    click.option(
        "--accelerator",
        type=click.Choice(ACCELERATORS, case_sensitive=False),
        help="Default: DS_ACCELERATOR, else cuda for a CUDA torch.",
    ),
)
hardware = together(
    click.option("--arch", metavar="LIST", multiple=True, help="GPU archs, quoted: '7.0;8.0', A100, 9.0a, 12.0+PTX."),
    click.option("--cpu", metavar="LIST", multiple=True, help="CPU levels, such as x86-64-v3,x86-64-v4 or neon,sve."),
    click.option("--mixed", is_flag=True, help="The archs sit together in one node."),
)


class Scope(NamedTuple):
    """The environment, ops and hardware that a command is about. What was not given is None or empty."""

    installation: Installation
    settings: Settings
    accelerator: str
    ops: OpChoice | None
    archs: tuple[Arch, ...]
    levels: tuple[int, ...]
    mixed: bool

    def resolvers(self) -> list[Resolver]:
        return resolvers_for(self.installation, self.settings, self.levels, self.archs, mixed=self.mixed)


def scope_of(
    *,
    python: str | None,
    cache: str | None,
    ops: tuple[str, ...],
    from_config: tuple[str, ...] | None,
    accelerator: str | None,
    store: str | None = None,
    arch: tuple[str, ...] = (),
    cpu: tuple[str, ...] = (),
    mixed: bool = False,
    **described: Any,
) -> Scope:
    archs, levels = hardware_of(arch, cpu, accelerator)
    if described.get("requirements"):  # This is refused before the environment is installed.
        require_levels_of(parse_machine(described.get("machine") or HOST), levels)
    installation = find_installation(python_of(python, **described) or default_python(), ANY)
    accelerator = accelerator or ("cuda" if archs else installation.default_accelerator)
    installation.require_support(accelerator)
    require_levels_of(installation.environment.machine, levels)
    choice = ops_of(installation, accelerator, ops, from_config)
    # An environment that was installed from requirements has no settings of its own.
    prefix = Path(sys.prefix) if described.get("requirements") else installation.prefix
    settings = load_settings(prefix, cache=cache, store=store)
    return Scope(installation, settings, accelerator, choice, archs, levels, mixed)


def python_of(
    python: str | None, requirements: Path | None = None, python_version: str | None = None, machine: str | None = None
) -> str | None:
    """Return `--python`, or the environment that `--requirements` describes, which is installed the first time."""
    if not requirements:
        if python_version:
            raise UsageError("--python-version describes the environment of --requirements.", fix="Give that too.")
        if machine and parse_machine(machine) != find_installation(python or default_python()).environment.machine:
            raise UsageError(
                f"This environment is not for {parse_machine(machine)}.",
                fix="Describe the one that is with --requirements FILE, or name its folder with --python.",
            )
        return python
    if python:
        raise UsageError("--python and --requirements each name an environment.", fix="Leave out one of the two.")
    from ..fleet.described import install_described, python_version_of
    from ..fleet.requirements import read_requirements

    version, machine = python_version_of(python_version), parse_machine(machine or HOST)
    wanted = read_requirements(requirements, version, machine)
    return str(install_described(wanted, version, machine, load_settings(Path(sys.prefix))))


def default_python() -> str | None:
    """Under uvx or pipx, or in a venv of our own, we have no torch, so the active environment is meant."""
    return None if find_spec("torch") else active_environment()


def hardware_of(
    arch: tuple[str, ...], cpu: tuple[str, ...], accelerator: str | None
) -> tuple[tuple[Arch, ...], tuple[int, ...]]:
    if arch and accelerator == "cpu":
        raise UsageError("--arch names GPUs, and --accelerator cpu uses none.", fix="Leave out one of the two.")
    return parse_archs(" ".join(arch)) if arch else (), parse_levels(" ".join(cpu)) if cpu else ()


def sbatch_options_of(executor: str, sbatch: tuple[str, ...]) -> dict[str, str] | None:
    """Return the job array's options, or None if the compiling is to happen here."""
    from ..slurm.commands import parse_options

    if sbatch and executor != "slurm":
        raise UsageError("--sbatch is for builds on the cluster.", fix="Add --executor slurm.")
    return parse_options(sbatch) if executor == "slurm" else None


def ops_of(
    installation: Installation, accelerator: str, ops: tuple[str, ...], configs: tuple[str, ...] | None
) -> OpChoice | None:
    if not ops and not configs:
        return None
    implied = _implied_ops(configs, installation, accelerator) if configs else None
    return choose_ops(installation, accelerator, " ".join(ops) if ops else None, implied)


def _implied_ops(configs: tuple[str, ...], installation: Installation, accelerator: str) -> set[str]:
    implied = {op for config in configs for op in installation.provider.ops_in_config(config)}
    needs = ", ".join(sorted(implied)) or "no op"
    say(f"The configuration needs {needs}. If your script creates an optimizer of DeepSpeed's, add its op with --ops.")
    if lacking := implied.difference(installation.provider.available_ops(accelerator)):
        say(f"Warning: this DeepSpeed has no {', '.join(sorted(lacking))} on the {accelerator} accelerator.")
    return implied


def settings_of(python: str | None, **flags: object) -> Settings:
    """Load the settings for a command that needs no torch. `--python` only says whose configuration file to read."""
    return load_settings(find_installation(python, ANY).prefix if python else Path(sys.prefix), **flags)


filters = together(
    click.option("--python", type=LOCATION, help="Only the builds for this Python's environment."),
    click.option("--ops", metavar="LIST", multiple=True, help="Only these ops, such as fused_adam,cpu_adam."),
)


class Filter(NamedTuple):
    prefix: Path  # whose configuration file counts
    environment: str | None
    ops: str | None
    installation: Installation | None = None

    @classmethod
    def of(cls, python: str | None, ops: tuple[str, ...]) -> Filter:
        names = " ".join(ops) if ops else None
        if python is None:
            return cls(Path(sys.prefix), None, names)
        installation = find_installation(python, ANY)
        return cls(installation.prefix, installation.environment.key, names, installation)

    def settings(self, cache: str | None) -> Settings:
        return load_settings(self.prefix, cache=cache)
