"""What a command is about: the environment, settings, ops and hardware that its options name."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ..accelerators import accelerator_with
from ..accelerators.arch import Arch
from ..accelerators.cuda.archs import parse_archs
from ..errors import UsageError
from ..lookups import resolvers_for
from ..machines import HOST
from ..messages import say
from ..model.cpu import parse_levels, parse_machine, require_levels_of
from ..model.ops import OpChoice
from ..model.package import Spec
from ..model.request import BuildRequest, combine
from ..node.environment import Environment
from ..node.finding import active_environment, find_environment
from ..providers.catalog import available_ops, choose_ops, ops_in_config, require_support
from ..resolver.resolver import Resolver
from ..settings import Settings, load_settings


class Scope(NamedTuple):
    """The environment, ops and hardware that a command is about. What was not given is None or empty."""

    environment: Environment
    settings: Settings
    accelerator: str
    ops: OpChoice | None
    archs: tuple[Arch, ...]
    levels: tuple[int, ...]
    mixed: bool
    packages: tuple[Spec, ...] = ()

    @property
    def package_request(self) -> BuildRequest:
        """The request for the packages. An environment holds one wheel of each, which has to serve all hardware."""
        targets = combine(self.levels or (0,), self.archs) if self.levels or self.archs else ()
        return BuildRequest(targets=targets, accelerator=self.accelerator, packages=self.packages)

    @property
    def has_only_packages(self) -> bool:
        return bool(self.packages) and not self.ops

    def resolvers(self) -> list[Resolver]:
        return resolvers_for(self.environment, self.settings, self.levels, self.archs, mixed=self.mixed)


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
    package: tuple[str, ...] = (),
    **described: Any,
) -> Scope:
    archs, levels = hardware_of(arch, cpu, accelerator)
    packages = tuple(dict.fromkeys(map(Spec.parse, package)))
    if described.get("requirements"):  # This is refused before the environment is installed.
        require_levels_of(parse_machine(described.get("machine") or HOST), levels)
    environment = find_environment(python_of(python, **described) or default_python())
    accelerator = accelerator or (accelerator_with(archs) if archs else environment.default_accelerator)
    require_support(environment, accelerator)
    require_levels_of(environment.machine, levels)
    choice = ops_of(environment, accelerator, ops, from_config)
    # An environment that was installed from requirements has no settings of its own.
    prefix = Path(sys.prefix) if described.get("requirements") else environment.prefix
    settings = load_settings(prefix, environment.path, cache=cache, store=store)
    return Scope(environment, settings, accelerator, choice, archs, levels, mixed, packages)


def python_of(
    python: str | None, requirements: Path | None = None, python_version: str | None = None, machine: str | None = None
) -> str | None:
    """Return `--python`, or the environment that `--requirements` describes, which is installed the first time."""
    if not requirements:
        if python_version:
            raise UsageError("--python-version describes the environment of --requirements.", fix="Give that too.")
        if machine and parse_machine(machine) != find_environment(python or default_python()).machine:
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
    """Return the active environment's Python if we have no torch ourselves, as under uvx or pipx."""
    environment = None if find_spec("torch") else active_environment()
    return environment.python if environment else None


def hardware_of(
    arch: tuple[str, ...], cpu: tuple[str, ...], accelerator: str | None
) -> tuple[tuple[Arch, ...], tuple[int, ...]]:
    if arch and accelerator == "cpu":
        raise UsageError("--arch names GPUs, and --accelerator cpu uses none.", fix="Leave out one of the two.")
    return parse_archs(" ".join(arch)) if arch else (), parse_levels(" ".join(cpu)) if cpu else ()


def ops_of(
    environment: Environment, accelerator: str, ops: tuple[str, ...], configs: tuple[str, ...] | None
) -> OpChoice | None:
    if not ops and not configs:
        return None
    implied = _implied_ops(configs, environment, accelerator) if configs else None
    return choose_ops(environment, accelerator, " ".join(ops) if ops else None, implied)


def _implied_ops(configs: tuple[str, ...], environment: Environment, accelerator: str) -> set[str]:
    implied = {op for config in configs for op in ops_in_config(environment, config)}
    needs = ", ".join(sorted(implied)) or "no op"
    say(f"The configuration needs {needs}. If your script creates an optimizer of DeepSpeed's, add its op with --ops.")
    if lacking := implied.difference(available_ops(environment, accelerator)):
        say(f"Warning: this DeepSpeed has no {', '.join(sorted(lacking))} on the {accelerator} accelerator.")
    return implied


def settings_of(python: str | None, **flags: object) -> Settings:
    """Load the settings for a command that needs no torch. `--python` only says whose configuration file to read."""
    return Filter.of(python or None, ()).settings(**flags)


class Filter(NamedTuple):
    """The part of a cache that a command is about. None stands for all stacks, or for all ops."""

    prefix: Path  # whose configuration file counts
    stack: str | None
    ops: str | None
    environment: Environment | None = None

    @classmethod
    def of(cls, python: str | None, ops: tuple[str, ...]) -> Filter:
        names = " ".join(ops) if ops else None
        if python is None:
            return cls(Path(sys.prefix), None, names)
        environment = find_environment(python)
        return cls(environment.prefix, environment.key, names, environment)

    def settings(self, cache: object = None, **flags: object) -> Settings:
        return load_settings(self.prefix, self.environment.path if self.environment else (), cache=cache, **flags)
