"""The matrix pairs each environment with each type of node, and says what each pair needs and would load."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..accelerators import ACCELERATORS, accelerator_with, has_gpus
from ..accelerators.arch import Arch
from ..builder.targets import check_request, with_newer_gpus
from ..errors import DsprebuildError, UsageError
from ..lookups import Lookup, look_up, usual_ops
from ..machines import HOST
from ..messages import say
from ..model.manifest import Artifact
from ..model.ops import ALL, OpChoice
from ..model.providers import kind_of
from ..model.request import BuildRequest, targets_to_build
from ..node.environment import Environment
from ..node.facts import Description
from ..node.finding import find_environment
from ..package_lookups import look_up_packages
from ..providers.catalog import available_ops, choose_ops, require_support, training_set, unasked_ops
from ..resolver.packages import published_packages
from ..resolver.resolver import open_resolver
from ..settings import Settings, load_settings, variable_name
from ..text import suggestion
from .described import install_described, interpreter_of
from .file import Fleet, FleetEnvironment, NodeType, read_fleet
from .requirements import Requirements


class Cell(NamedTuple):
    """A cell is one environment on one type of node."""

    name: str  # of the environment
    node: NodeType
    environment: Environment
    request: BuildRequest  # for this type of node alone
    settings: Settings


class Gap(NamedTuple):
    """A gap is an environment and a type of node for which nothing can be built or checked."""

    environment: str
    node: str
    reason: str


class Job(NamedTuple):
    """A job is one run of the builder."""

    name: str
    environment: Environment
    request: BuildRequest
    settings: Settings
    compilers: int | None = None  # how many run at once


def lay_out(fleet: Fleet, cache: str | None, *, may_install: bool) -> tuple[list[Cell], list[Gap]]:
    """Return the cells and the gaps of the matrix. A broken environment spoils only its own row."""
    cache = cache or (None if os.environ.get(variable_name("cache")) else fleet.cache)
    cells, environments = [], {}
    gaps: list[Gap] = []
    entries = [part for entry in fleet.environments for part in _by_machine(entry)]
    for entry in entries:
        try:
            environment = environments[entry] = _environment(entry, may_install)
            # An environment that was installed from its versions has no settings of its own.
            prefix = Path(sys.prefix) if entry.requirements else environment.prefix
            settings = load_settings(prefix, environment.path, cache=cache)
        except DsprebuildError as error:
            gaps.extend(Gap(entry.name, node.name, str(error)) for node in entry.nodes)
            continue
        # An environment that exists is for one type of machine. It is a gap only if it has no node of that type.
        own_nodes = [node for node in entry.nodes if node.machine == environment.machine]
        for node in own_nodes or entry.nodes:
            try:
                request = _request(environment, entry.ops, node)
                # An environment holds one wheel of a package, and one with GPU code also serves its other nodes.
                if request.archs or not (environment.cuda and any(each.gpus for each in own_nodes)):
                    request = request._replace(packages=entry.packages)
                cells.append(Cell(entry.name, node, environment, request, settings))
            except UsageError as error:
                gaps.append(Gap(entry.name, node.name, str(error)))
    if len(environments) == len(entries) and cells:
        _check_op_names(fleet, [cell.environment for cell in cells])
    served = {*(cell.node.name for cell in cells), *(gap.node for gap in gaps)}
    for node in dict.fromkeys(node for each in entries for node in each.nodes if node.name not in served):
        say(f"Warning: {node.name} is {node.machine}, and no environment of this fleet is for that machine.")
    for warning in dict.fromkeys(warning for cell in cells for warning in _warnings(cell)):
        say(f"Warning: {warning}")
    # An environment with no op on any node would pass every check.
    with_ops = {cell.name for cell in cells if cell.request.ops.names or cell.request.packages}
    gaps += [_gap_for_no_ops(cell) for cell in cells if cell.name not in with_ops]
    return [cell for cell in cells if cell.name in with_ops], gaps


def jobs_of(cells: Sequence[Cell], toolchain: str, compilers: int | None) -> Iterator[Job]:
    """Yield one job for each environment, accelerator and machine, so that types of node share what they can."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        machine = f"-{cell.node.machine}" if cell.node.machine != HOST else ""
        groups.setdefault(f"{cell.name}-{cell.request.accelerator}{machine}", []).append(cell)
    for name, group in groups.items():
        targets = tuple(dict.fromkeys(target for cell in group for target in cell.request.targets))
        if group[0].request.ops.names or group[0].request.packages:
            request = group[0].request._replace(targets=targets, toolchain=toolchain)
            yield Job(name, group[0].environment, request, group[0].settings, compilers)


def coverage_of(cell: Cell) -> list[Lookup]:
    """Look up each op for such a node. An op is missing even if only a job on some of its GPUs lacks it."""
    lookups: dict[str, Lookup] = {}
    for target in reversed(with_newer_gpus(cell.request.targets)):  # The whole node comes first.
        for lookup in _look_up_for(cell, target.gpus or cell.node.gpus):
            if lookups.setdefault(lookup.op, lookup).artifact and not lookup.artifact:
                lookups[lookup.op] = lookup
    described = Description(driver=cell.node.driver, glibc=cell.node.glibc)
    resolver = open_resolver(cell.environment, cell.settings, other_node=described)
    return [*lookups.values(), *look_up_packages(resolver, cell.request)]


def _look_up_for(cell: Cell, gpus: tuple[Arch, ...]) -> list[Lookup]:
    """Look up the ops for these GPUs. Except for glibc, the node's libraries are taken to be this machine's."""
    environment, accelerator, choice = cell.environment, cell.request.accelerator, cell.request.ops
    described = Description(gpus, cell.node.cpu_level, cell.node.driver, cell.node.glibc)
    resolver, ops = open_resolver(environment, cell.settings, other_node=described), choice.names
    if choice.is_everything:  # Some ops cannot be built for some nodes, and `build` calls that no error.
        expected = {*usual_ops(resolver, accelerator), *training_set(environment, accelerator)}
        ops = tuple(sorted(expected | choice.named))
    return look_up(resolver, accelerator, ops)


def _warnings(cell: Cell) -> Iterator[str]:
    """Yield the reasons why jobs could fail even when the cache has every op that the cell lists."""
    accelerator, choice = cell.request.accelerator, cell.request.ops
    if cell.node.gpus and accelerator == "cpu":
        yield f"{cell.name} has a CPU-only torch, so it gets no GPU ops for {cell.node.name}."
    for op in unasked_ops(cell.environment, accelerator):
        if choice.names and op not in choice.names:
            yield f"{kind_of(op).title} loads {op} in every {accelerator} job of {cell.name}. Add it to 'ops'."


def _gap_for_no_ops(cell: Cell) -> Gap:
    cause = "It has none of the listed ops for these nodes."
    return Gap(cell.name, cell.node.name, f"{cause} Check its torch, or give it 'ops' of its own.")


def _by_machine(entry: FleetEnvironment) -> list[FleetEnvironment]:
    """An environment that is named by its versions is installed once for each type of machine among its nodes."""
    machines = dict.fromkeys(node.machine for node in entry.nodes) if entry.requirements else ()
    parts = [tuple(node for node in entry.nodes if node.machine == machine) for machine in machines]
    return [entry._replace(nodes=nodes) for nodes in parts] or [entry]


def _environment(entry: FleetEnvironment, may_install: bool) -> Environment:
    if not entry.requirements:
        return find_environment(entry.python)
    settings, machine = load_settings(Path(sys.prefix)), entry.nodes[0].machine
    version, python = interpreter_of(entry.python)
    index = (f"--extra-index-url {entry.index_url}",) if entry.index_url else ()
    wanted, own = Requirements(entry.requirements, index_options=index), python if machine == HOST else None
    prefix = install_described(wanted, version, machine, settings, python=own, may_install=may_install)
    return find_environment(str(prefix))


def _request(environment: Environment, ops: Sequence[str] | None, node: NodeType) -> BuildRequest:
    accelerator = accelerator_with(node.gpus and environment.cuda)
    targets = targets_to_build((node.cpu_level,), node.gpus if has_gpus(accelerator) else (), mixed=True)
    request = BuildRequest(_offered_ops(environment, accelerator, ops), targets, accelerator)
    require_support(environment, accelerator)
    check_request(environment, request)
    return request


def _offered_ops(environment: Environment, accelerator: str, ops: Sequence[str] | None) -> OpChoice:
    """One list serves the whole fleet, so an op is left out for an environment that does not have it."""
    if ops is None:
        return OpChoice()
    if not ops:
        return choose_ops(environment, accelerator, None)
    available = [ALL, *available_ops(environment, accelerator)]
    offered = [op for op in ops if op in available]
    return choose_ops(environment, accelerator, " ".join(offered)) if offered else OpChoice(())


def _check_op_names(fleet: Fleet, environments: Sequence[Environment]) -> None:
    known = {op for each in environments for name in ACCELERATORS for op in available_ops(each, name)}
    for op in (op for entry in fleet.environments for op in entry.ops or ()):
        if op != ALL and op not in known:
            raise UsageError(f"{fleet.file}: no environment has an op {op[:64]!r}.", fix=suggestion(op, known))


def ids_needed(file: Path, cache: str) -> set[str]:
    """Return what each type of node would load from this cache, also for a job that gets only some of its GPUs."""
    cells, gaps = lay_out(read_fleet(file), cache, may_install=False)
    if gaps:
        gap = gaps[0]
        raise DsprebuildError(
            f"Nothing was removed, since it can't be told what {gap.environment} needs on {gap.node}. {gap.reason}",
            fix=f"Correct that, or take it out of {file}.",
        )
    ids: set[str] = set()
    for cell in cells:
        for target in with_newer_gpus(cell.request.targets):
            for lookup in coverage_of(cell._replace(request=cell.request._replace(targets=(target,)))):
                # This host may just lack a library that the nodes have, so after a miss every build stays.
                ids.update(each.id for each in ([lookup.artifact] if lookup.artifact else _builds_of(lookup, cell)))
    return ids


def _builds_of(lookup: Lookup, cell: Cell) -> list[Artifact]:
    """Return all builds of a missed op. A folder or an address does not tell its package's name, so it may be any."""
    resolver = open_resolver(cell.environment, cell.settings)
    if lookup.miss and (specs := lookup.miss.request.packages):
        return [record.artifact for record in published_packages(resolver, specs[0].name)]
    return resolver.index(lookup.op).artifacts
