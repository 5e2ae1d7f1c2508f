"""This module writes a first fleet file from what the probe found on the nodes."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import tomlkit

from ..model.cpu import short_name
from ..node.environment import Environment
from ..node.facts import Description
from ..settings.textfile import VERSION
from ..slurm.probe import ProbedNodes, facts_of, host_list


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
