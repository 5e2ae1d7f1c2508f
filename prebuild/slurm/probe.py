"""The probe asks Slurm's nodes what they are, by running a very short job on each."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..accelerators.arch import format_archs
from ..accelerators.cuda.archs import parse_archs
from ..accelerators.cuda.devices import find_gpus
from ..backports import removesuffix
from ..errors import DsprebuildError, UsageError
from ..machines import HOST, MACHINES
from ..model import document
from ..model.cpu import LEVELS_BY_NAME, level_name, parse_levels
from ..node.facts import Description, cpu_level
from ..node.libraries import glibc_version
from ..versions import dotted, parse_version
from .commands import SlurmError, ask

_IN_SERVICE = ("idle", "mixed", "allocated", "completing", "planned")
_AT_ONCE = 64
_RUN_SECONDS = 30


class Host(NamedTuple):
    name: str
    partition: str
    state: str
    gres: str

    @property
    def gpu_request(self) -> str:
        """Ask for one GPU of each kind, because a job sees only those that it was given."""
        kinds = re.findall(r"(?:^|,)(gpu(?::[^:,(]+)?):\d+", self.gres)
        return ",".join(f"{kind}:1" for kind in dict.fromkeys(kinds))


class ProbedNodes(NamedTuple):
    answers: dict[str, Description]  # by node
    silent: dict[str, str]  # by node, why it did not answer


def facts_of(node: Description) -> dict[str, str]:
    """Describe a node in the words of a fleet file."""
    return {
        "arch": format_archs(node.gpus or ()),
        "driver": dotted(node.driver or ()),
        "cpu": level_name(node.cpu_level or 1),
        "glibc": dotted(node.glibc or ()),
    }


def describe_this_node() -> dict[str, str]:
    gpus, machine = find_gpus(), HOST
    facts = facts_of(Description(gpus.archs, None, gpus.driver, glibc_version()))
    return {**facts, "cpu": level_name(cpu_level()) if machine in MACHINES else machine}


def probe_nodes(partition: str | None, nodes: str | None, options: Mapping[str, str], seconds: float) -> ProbedNodes:
    """Ask each node, with these options for srun. A node with no room for a job within `seconds` is silent."""
    hosts, deadline = _hosts(partition, nodes), time.monotonic() + seconds
    probed = ProbedNodes({}, {})

    def visit(host: Host) -> None:
        if host.state.endswith("~") and not nodes:
            probed.silent[host.name] = "it is powered down; name it with --nodes to wake it"
            return
        try:
            probed.answers[host.name] = _ask_node(host, options, deadline - time.monotonic())
        except DsprebuildError as error:
            probed.silent[host.name] = str(error)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        # Busy nodes come last, so that they keep no thread from those that would answer.
        list(pool.map(visit, sorted(hosts, key=lambda host: host.state != "idle")))
    return ProbedNodes(dict(sorted(probed.answers.items())), dict(sorted(probed.silent.items())))


def host_list(names: list[str]) -> str:
    """Return the names as Slurm writes them, such as `gpu[01-16]`."""
    return ask("scontrol", "show", "hostlistsorted", ",".join(names)).strip()


def _hosts(partition: str | None, nodes: str | None) -> list[Host]:
    filters = [f"--{name}={value}" for name, value in (("partition", partition), ("nodes", nodes)) if value]
    lines = ask("sinfo", "--Node", "--noheader", "--format=%N|%P|%T|%G", *filters).split()
    hosts = [Host(*line.split("|", 3)) for line in lines if line.count("|") >= 3]
    if not hosts:
        raise UsageError("Slurm lists no such nodes.", fix="`sinfo` shows the partitions and their nodes.")
    # Of a node's partitions, the default one, marked with a star, is the likeliest to let us in.
    hosts.sort(key=lambda host: host.partition.endswith("*"))
    return list({host.name: host._replace(partition=host.partition.rstrip("*")) for host in hosts}.values())


def _ask_node(host: Host, options: Mapping[str, str], seconds: float) -> Description:
    if host.state.endswith("*") or not host.state.startswith(_IN_SERVICE):
        raise SlurmError(f"it is {host.state.replace('*', ' and not responding')}")
    if seconds <= 0:
        raise SlurmError("the time ran out before its turn")
    chosen = {"job-name": "dsprebuild-probe", "partition": host.partition, "time": "1"}
    chosen.update({"gres": host.gpu_request} if host.gpu_request else {})
    chosen.update(
        {**options, "nodelist": host.name, "nodes": "1", "ntasks": "1", "immediate": f"{max(seconds, 2):.0f}"}
    )
    flags = [removesuffix(f"--{name}={value}", "=") for name, value in chosen.items()]
    describe = [sys.executable, "-I", "-m", "dsprebuild", "slurm", "describe"]
    output = ask("srun", "--quiet", "--chdir=/", *flags, *describe, seconds=seconds + _RUN_SECONDS)
    # A site's task prolog may have printed before it.
    with document.reading(output.strip().rpartition("\n")[2].encode(), "its answer") as fields:
        facts = {name: document.printable(fields[name]) for name in ("arch", "driver", "cpu", "glibc")}
    if facts["cpu"] not in LEVELS_BY_NAME:
        raise SlurmError(f"it is {facts['cpu']}, which dsprebuild does not support")
    if host.gpu_request and not facts["arch"]:
        raise SlurmError("Slurm lists GPUs for it, but no NVIDIA driver there shows one")
    gpus, level = parse_archs(facts["arch"]) if facts["arch"] else (), parse_levels(facts["cpu"])[0]
    return Description(gpus, level, parse_version(facts["driver"]) or None, parse_version(facts["glibc"]) or None)
