"""This module reads the fleet file, `dsprebuild.toml`, which `slurm probe` writes and people edit."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tomlkit
from packaging.requirements import Requirement

from ..accelerators.arch import Arch
from ..accelerators.cuda.archs import parse_archs
from ..backports import removeprefix
from ..errors import UsageError
from ..model.cpu import machine_of, parse_levels, parse_machine, short_name
from ..model.package import Spec
from ..node.environment import Environment
from ..node.facts import Description
from ..settings import values
from ..settings.textfile import VERSION, known_keys, read_toml
from ..slurm.probe import ProbedNodes, facts_of, host_list
from ..text import split_list, suggestion
from ..versions import Version, parse_version

T = TypeVar("T")

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
_MAX_ENTRIES = 200
_INSTALL_KEYS = ("torch", "deepspeed", "packages", "index_url")


class NodeType(NamedTuple):
    name: str
    cpu_level: int
    gpus: tuple[Arch, ...] = ()  # several if one node mixes them
    driver: Version | None = None
    glibc: Version | None = None

    @property
    def machine(self) -> str:
        return machine_of(self.cpu_level).name


class FleetEnvironment(NamedTuple):
    name: str
    python: str | None  # the environment's own or, with requirements, the one to make it from
    requirements: tuple[str, ...]  # empty for an environment that exists
    index_url: str | None
    ops: tuple[str, ...] | None  # empty for the training set, and None in a fleet of packages alone
    nodes: tuple[NodeType, ...]
    packages: tuple[Spec, ...] = ()  # those to build


class Fleet(NamedTuple):
    file: Path
    cache: str | None
    environments: tuple[FleetEnvironment, ...]


def read_fleet(file: Path) -> Fleet:
    top = _Table(read_toml(file), ("cache", "ops", "packages", "environments", "nodes"), str(file), file.parent)
    node_tables = top.tables("nodes", ("arch", "cpu", "machine", "driver", "glibc", "hosts"), 'cpu = "x86-64-v3"')
    nodes = {name: _node_type(name, table) for name, table in node_tables.items()}
    tables = top.tables(
        "environments", ("python", "machine", "ops", "nodes", *_INSTALL_KEYS), 'python = "/opt/train/bin/python"'
    )
    ops = None if top.given.get("ops") == [] and "packages" in top.given else top.get("ops", _ops) or ()
    packages = top.setting("packages", _specs) or ()
    environments = tuple(
        _environment(name, table, ops, nodes)._replace(packages=packages) for name, table in tables.items()
    )
    return Fleet(file, top.setting("cache", values.location), environments)


class _Table:
    """This reads one table of the file, and its errors say which table they are about."""

    def __init__(self, given: dict[str, Any], keys: Collection[str], where: str, folder: Path) -> None:
        self.given = known_keys(given, keys, where)
        self.where = where
        self._folder = folder

    def get(self, key: str, parse: Callable[[Any], T]) -> T | None:
        try:
            return parse(self.given[key]) if key in self.given else None
        except ValueError as error:
            raise UsageError(f"{self.where}: {key!r} {error}") from None
        except UsageError as error:
            raise UsageError(f"{self.where}, key {key!r}: {error.cause}", fix=error.fix) from None

    def setting(self, key: str, parse: Callable[[object, Path], T]) -> T | None:
        return self.get(key, lambda value: parse(value, self._folder))

    def tables(self, kind: str, keys: Collection[str], example: str) -> dict[str, _Table]:
        found = self.given.get(kind)
        if not found or not isinstance(found, dict) or not all(isinstance(each, dict) for each in found.values()):
            raise UsageError(
                f"{self.where} needs one or more tables like this, each with a name:\n[{kind}.NAME]\n{example}"
            )
        if len(found) > _MAX_ENTRIES:
            raise UsageError(
                f"{self.where} has {len(found)} {kind}, and the limit is {_MAX_ENTRIES}.", fix="Split the file."
            )
        if odd := [name for name in found if not re.fullmatch(_NAME, name)]:
            raise UsageError(
                f"{self.where}: {odd[0][:64]!r} is not a name.", fix="Use up to 64 letters, digits, _, . and -."
            )
        return {name: _Table(found[name], keys, f"{self.where}, [{kind}.{name}]", self._folder) for name in found}


def _node_type(name: str, table: _Table) -> NodeType:
    levels = table.get("cpu", lambda value: parse_levels(" ".join(_words(value))))
    if not levels or len(levels) > 1:
        fix = "Give each level a table of its own." if levels else "Add that line."
        raise UsageError(f'{table.where} needs one CPU level, as in cpu = "x86-64-v3".', fix=fix)
    if table.get("machine", _machine) not in (None, machine := machine_of(levels[0]).name):
        raise UsageError(f"{table.where}: its 'cpu' is a level of {machine}.", fix="Correct 'cpu' or 'machine'.")
    driver, glibc = table.get("driver", _version), table.get("glibc", _version)
    if driver and driver[0] >= 100:
        raise UsageError(f'{table.where}: \'driver\' is the "CUDA Version" that nvidia-smi shows, such as "12.4".')
    return NodeType(name, levels[0], table.get("arch", _archs) or (), driver, glibc)


def _environment(name: str, table: _Table, ops: tuple[str, ...] | None, nodes: dict[str, NodeType]) -> FleetEnvironment:
    python = table.setting("python", _interpreter)
    requirements: list[str] = []
    if not python or any(key in table.given for key in _INSTALL_KEYS):
        versions = {package: table.get(package, _release) for package in ("torch", "deepspeed")}
        if not all(versions.values()):
            raise UsageError(
                f"{table.where} needs either 'python' alone, for an environment that exists, or both 'torch' and "
                "'deepspeed', the versions to install."
            )
        requirements = [f"{package}=={version}" for package, version in versions.items()]
        requirements += table.get("packages", _requirements) or ()
    chosen = table.get("nodes", _words) or list(nodes)
    if unknown := [node for node in chosen if node not in nodes]:
        raise UsageError(f"{table.where}: there is no [nodes.{unknown[0][:64]}].", fix=suggestion(unknown[0], nodes))
    types = tuple(nodes[node] for node in dict.fromkeys(chosen))
    if machine := table.get("machine", _machine):
        types = tuple(node for node in types if node.machine == machine)
        if not types:
            raise UsageError(f"{table.where}: none of its nodes is {machine}.", fix="Add one, or correct 'machine'.")
    index_url = table.setting("index_url", values.text)
    return FleetEnvironment(name, python, tuple(requirements), index_url, table.get("ops", _ops) or ops, types)


def _texts(value: object) -> list[str]:
    """Return the items of a list, or a lone value as the only item."""
    items = value if isinstance(value, list) else [value]
    if not all(type(item) in (str, int, float) for item in items):
        raise ValueError('must be text or a list, as in ["a", "b"].')
    return [str(item) for item in items]


def _words(value: object) -> list[str]:
    """Return the words of a list, or of text such as "a, b"."""
    if not (words := [word for text in _texts(value) for word in split_list(text)]):
        raise ValueError("is empty. Fill it in, or remove the line.")
    return words


def _ops(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(word.lower().replace("-", "_") for word in _words(value)))


def _specs(value: object, folder: Path) -> tuple[Spec, ...]:
    return tuple(dict.fromkeys(Spec.parse(text, folder) for text in _texts(value)))


def _archs(value: object) -> tuple[Arch, ...]:
    return () if value in ("", []) else parse_archs(";".join(_texts(value)))


def _machine(value: object) -> str:
    return parse_machine(" ".join(_texts(value)))


def _version(value: object) -> Version:
    if not isinstance(value, str) or not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})+", value.strip()):
        raise ValueError('must be a version in quotes, as in "2.30". Without them, TOML reads that as 2.3.')
    return parse_version(value.strip())


def _release(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(==)?\s*[0-9][0-9A-Za-z.+]{0,60}", value.strip()):
        raise ValueError('must be one exact version in quotes, as in "2.5.1" or "2.5.1+cu124".')
    return removeprefix(value.strip(), "==").strip()


def _requirements(value: object) -> list[str]:
    try:
        return [str(Requirement(item)) for item in ([value] if isinstance(value, str) else value)]  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        raise ValueError('must be a list of requirements, as in ["numpy<2"].') from None


def _interpreter(value: object, folder: Path) -> str:
    """A path is relative to the file, and a bare name such as python3.11 is looked up on PATH."""
    text, path = values.text(value, folder), values.path(value, folder)
    return str(path) if "/" in text or path.exists() else text


def node_types(probed: ProbedNodes) -> dict[str, dict[str, str]]:
    """Nodes that gave the same answer are one type, with a name such as `sm80-v3`."""
    groups: dict[Description, list[str]] = {}
    for host, node in probed.answers.items():
        groups.setdefault(node, []).append(host)
    types: dict[str, dict[str, str]] = {}
    for node, hosts in groups.items():
        gpus = [f"sm{arch.number}" for arch in node.gpus or ()]
        name = "-".join([*(gpus or ["cpu"]), short_name(node.cpu_level or 1)])
        facts = {key: value for key, value in facts_of(node).items() if value}
        types[_unused(name, types)] = {**facts, "hosts": host_list(hosts)}
    return types


def draft(environments: Sequence[Environment], types: dict[str, dict[str, str]], probed: ProbedNodes) -> str:
    named: dict[str, dict[str, str]] = {}
    for environment in environments:
        name = re.sub(r"[^A-Za-z0-9]+", "-", environment.prefix.name).strip("-")[:50] or "train"
        named[_unused(name, named)] = {"python": environment.python}
    lines = ["# `dsprebuild build --fleet` builds every environment for every type of node.", f"version = {VERSION}"]
    lines += ['# ops = ["fused_adam", "cpu_adam"]  # default: the training set']
    if not environments:
        lines += ["", "# [environments.train]", '# python = "/opt/train/bin/python"']
    for kind, tables in (("environments", named), ("nodes", types)):
        for name, table in tables.items():
            lines += ["", f"[{kind}.{name}]", tomlkit.dumps(table).rstrip()]
    if notes := [f"# Left out {host}: {reason}" for host, reason in probed.silent.items()]:
        lines += ["", *("".join(filter(str.isprintable, note)) for note in notes)]
    return "\n".join(lines) + "\n"


def _unused(name: str, taken: Collection[str]) -> str:
    candidates = [name, *(f"{name}-{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)
