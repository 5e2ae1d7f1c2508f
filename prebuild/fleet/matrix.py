"""The matrix pairs each environment with each type of node, and says what each pair needs and would load."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..builder.build_folder import mark_used
from ..builder.support import check_request
from ..builder.targets import with_newer_gpus
from ..errors import DsprebuildError, UsageError
from ..machines import HOST
from ..messages import say
from ..model.gpu import Arch
from ..model.ops import ALL, OpChoice
from ..model.request import BuildRequest
from ..model.target import ACCELERATORS, targets_to_build
from ..model.words import suggestion
from ..node.facts import Description
from ..node.installation import Installation
from ..providers import choose_ops, find_installation
from ..resolver.lookups import Lookup, look_up, usual_ops
from ..resolver.resolver import open_resolver
from ..settings import Settings, load_settings, variable_name
from .described import install_described, version_of
from .file import Fleet, FleetEnvironment, NodeType
from .install import install, is_installed, prefix_of
from .requirements import Requirements


class Cell(NamedTuple):
    """A cell is one environment on one type of node."""

    environment: str
    node: NodeType
    installation: Installation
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
    installation: Installation
    request: BuildRequest
    settings: Settings
    compilers: int | None = None  # how many run at once


def lay_out(fleet: Fleet, cache: str | None, *, may_install: bool) -> tuple[list[Cell], list[Gap]]:
    """Return the cells and the gaps of the matrix. A broken environment spoils only its own row."""
    cache = cache or (None if os.environ.get(variable_name("cache")) else fleet.cache)
    cells, installations = [], {}
    gaps: list[Gap] = []
    environments = [part for environment in fleet.environments for part in _by_machine(environment)]
    for environment in environments:
        try:
            installation = installations[environment] = _installation(environment, may_install)
            settings = load_settings(installation.prefix, installation.path, cache=cache)
        except DsprebuildError as error:
            gaps.extend(Gap(environment.name, node.name, str(error)) for node in environment.nodes)
            continue
        # An environment that exists is for one type of machine. It is a gap only if it has no node of that type.
        own_nodes = [node for node in environment.nodes if node.machine == installation.stack.machine]
        for node in own_nodes or environment.nodes:
            try:
                request = _request(installation, environment.ops, node)
                cells.append(Cell(environment.name, node, installation, request, settings))
            except UsageError as error:
                gaps.append(Gap(environment.name, node.name, str(error)))
    if len(installations) == len(environments) and cells:
        _check_op_names(fleet, {cell.installation for cell in cells})
    served = {*(cell.node.name for cell in cells), *(gap.node for gap in gaps)}
    for node in dict.fromkeys(node for each in environments for node in each.nodes if node.name not in served):
        say(f"Warning: {node.name} is {node.machine}, and no environment of this fleet is for that machine.")
    for warning in dict.fromkeys(warning for cell in cells for warning in _warnings(cell)):
        say(f"Warning: {warning}")
    # An environment with no op on any node would pass every check.
    with_ops = {cell.environment for cell in cells if cell.request.ops.names}
    gaps += [_gap_for_no_ops(cell) for cell in cells if cell.environment not in with_ops]
    return [cell for cell in cells if cell.environment in with_ops], gaps


def jobs_of(cells: Sequence[Cell], toolchain: str, compilers: int | None) -> Iterator[Job]:
    """Yield one job for each environment, accelerator and machine, so that types of node share what they can."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        machine = f"-{cell.node.machine}" if cell.node.machine != HOST else ""
        groups.setdefault(f"{cell.environment}-{cell.request.accelerator}{machine}", []).append(cell)
    for name, group in groups.items():
        targets = tuple(dict.fromkeys(target for cell in group for target in cell.request.targets))
        if group[0].request.ops.names:
            request = group[0].request._replace(targets=targets, toolchain=toolchain)
            yield Job(name, group[0].installation, request, group[0].settings, compilers)


def coverage_of(cell: Cell) -> list[Lookup]:
    """Look up each op for such a node. An op is missing even if only a job on some of its GPUs lacks it."""
    lookups: dict[str, Lookup] = {}
    for target in reversed(with_newer_gpus(cell.request.targets)):  # The whole node comes first.
        for lookup in _look_up_for(cell, target.gpus or cell.node.gpus):
            if lookups.setdefault(lookup.op, lookup).artifact and not lookup.artifact:
                lookups[lookup.op] = lookup
    return list(lookups.values())


def _look_up_for(cell: Cell, gpus: tuple[Arch, ...]) -> list[Lookup]:
    """Look up the ops for these GPUs. Except for glibc, the node's libraries are taken to be this machine's."""
    installation, accelerator, choice = cell.installation, cell.request.accelerator, cell.request.ops
    described = Description(gpus, cell.node.cpu_level, cell.node.driver, cell.node.glibc)
    resolver, ops = open_resolver(installation, cell.settings, other_node=described), choice.names
    if choice.is_everything:  # Some ops cannot be built for some nodes, and `build` calls that no error.
        expected = {*usual_ops(resolver, accelerator), *installation.provider.default_ops(accelerator)}
        ops = tuple(sorted(expected | choice.named))
    return look_up(resolver, accelerator, ops)


def _warnings(cell: Cell) -> Iterator[str]:
    """Yield the reasons why jobs could fail even when the cache has every op that the cell lists."""
    provider, accelerator, choice = cell.installation.provider, cell.request.accelerator, cell.request.ops
    if cell.node.gpus and accelerator == "cpu":
        yield f"{cell.environment} has a CPU-only torch, so it gets no GPU ops for {cell.node.name}."
    for op in provider.unasked_ops(accelerator):
        if op not in choice.names:
            yield f"{provider.title} loads {op} in every {accelerator} job of {cell.environment}. Add it to 'ops'."


def _gap_for_no_ops(cell: Cell) -> Gap:
    cause = f"Its {cell.installation.provider.title} has none of the listed ops for these nodes."
    return Gap(cell.environment, cell.node.name, f"{cause} Check its torch, or give it 'ops' of its own.")


def _by_machine(environment: FleetEnvironment) -> list[FleetEnvironment]:
    """An environment that is named by its versions is installed once for each type of machine among its nodes."""
    machines = dict.fromkeys(node.machine for node in environment.nodes) if environment.requirements else ()
    parts = [tuple(node for node in environment.nodes if node.machine == machine) for machine in machines]
    return [environment._replace(nodes=nodes) for nodes in parts] or [environment]


def _installation(environment: FleetEnvironment, may_install: bool) -> Installation:
    if not environment.requirements:
        return find_installation(environment.python)
    settings, machine = load_settings(Path(sys.prefix)), environment.nodes[0].machine
    if machine == HOST:
        prefix = prefix_of(environment, settings.build_dir)
    else:
        index = (f"--extra-index-url {environment.index_url}",) if environment.index_url else ()
        wanted = Requirements(environment.requirements, index_options=index)
        prefix = install_described(wanted, version_of(environment.python), machine, settings, may_install=may_install)
    if not is_installed(prefix):
        if not may_install:
            raise DsprebuildError(
                f"It is not installed in {prefix.parent} yet.", fix="`dsprebuild build --fleet` does that."
            )
        install(environment, prefix)
    mark_used(prefix)
    return find_installation(str(prefix))


def _request(installation: Installation, ops: Sequence[str], node: NodeType) -> BuildRequest:
    accelerator = "cuda" if node.gpus and installation.stack.cuda else "cpu"
    targets = targets_to_build((node.cpu_level,), node.gpus if accelerator == "cuda" else (), mixed=True)
    request = BuildRequest(_offered_ops(installation, accelerator, ops), targets, accelerator)
    check_request(installation, request)
    return request


def _offered_ops(installation: Installation, accelerator: str, ops: Sequence[str]) -> OpChoice:
    """One list serves the whole fleet, so an op is left out for an environment that does not have it."""
    if not ops:
        return choose_ops(installation, accelerator, None)
    available = [ALL, *installation.available_ops(accelerator)]
    offered = [op for op in ops if op in available]
    return choose_ops(installation, accelerator, " ".join(offered)) if offered else OpChoice(())


def _check_op_names(fleet: Fleet, installations: set[Installation]) -> None:
    known = {op for each in installations for name in ACCELERATORS for op in each.available_ops(name)}
    for op in (op for environment in fleet.environments for op in environment.ops):
        if op != ALL and op not in known:
            raise UsageError(f"{fleet.file}: no environment has an op {op[:64]!r}.", fix=suggestion(op, known))
