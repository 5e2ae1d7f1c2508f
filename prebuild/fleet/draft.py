"""A first fleet file, from what the nodes said."""

import re
from collections.abc import Collection, Sequence

from ..node.installation import Installation
from ..slurm.census import Census, host_list
from .file import fleet_text


def node_types(census: Census) -> dict[str, dict[str, str]]:
    """Nodes that gave the same answer are one type, with a name such as `sm80-v3`."""
    groups: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for host, facts in census.answers.items():
        groups.setdefault(tuple(facts.items()), []).append(host)
    types: dict[str, dict[str, str]] = {}
    for items, hosts in groups.items():
        facts = dict(items)
        gpus = [f"sm{arch.replace('.', '')}" for arch in facts.get("arch", "").split(";") if arch]
        name = "-".join([*(gpus or ["cpu"]), facts["cpu"].removeprefix("x86-64").lstrip("-") or "v1"])
        types[_unused(name, types)] = {**facts, "hosts": host_list(hosts)}
    return types


def draft(installations: Sequence[Installation], types: dict[str, dict[str, str]], census: Census) -> str:
    environments: dict[str, dict[str, str]] = {}
    for installation in installations:
        name = re.sub(r"[^A-Za-z0-9]+", "-", installation.prefix.name).strip("-")[:50] or "train"
        environments[_unused(name, environments)] = {"python": installation.python}
    return fleet_text(environments, types, [f"Left out {host}: {reason}" for host, reason in census.silent.items()])


def _unused(name: str, taken: Collection[str]) -> str:
    candidates = [name, *(f"{name}-{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)
