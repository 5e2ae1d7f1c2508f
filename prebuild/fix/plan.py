"""What `fix` will do. Making the plan reads files and the cache, and changes nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..accelerators import has_gpus
from ..accelerators.arch import format_archs
from ..builder.capacity import default_jobs
from ..builder.support import check_request
from ..builder.toolchain import ToolchainChooser
from ..builder.toolchain.conda import Conda
from ..cache.reader import Cache
from ..cache.storage.location import without_credentials
from ..errors import CorruptError, UsageError
from ..installer.wheels import installed_artifacts, unwanted_projects
from ..lookups import Lookup, look_up_mended
from ..machines import HOST
from ..misses.explain import alike_stacks
from ..model.cpu import level_name
from ..model.defects import lacking_mends
from ..model.providers import kind_of
from ..model.request import BuildRequest
from ..model.wheel import Record
from ..node.environment import Environment
from ..node.facts import Description
from ..providers.catalog import training_set, warnings_about
from ..resolver.resolver import open_resolver
from ..settings import Settings
from ..text import count, size
from .room import has_half_hook, require_room
from .wanted import Earlier

# These are CPU seconds for `cpu_adam`, with a margin for slower hosts: see docs/reference/performance.md.
_SECONDS_PER_OP, _SECONDS_PER_FURTHER_TARGET = 25, 12


class FixPlan(NamedTuple):
    environment: Environment
    settings: Settings
    request: BuildRequest  # all that the job needs
    to_build: list[str]  # the ops that some target lacks, both in the environment and in the cache
    to_install: list[Record]  # the builds that the cache has and the environment lacks
    to_remove: list[str]  # the installed wheels that are outdated or revoked

    @property
    def installs_hook(self) -> bool:
        """An older hook is replaced, since it may not serve all that is installed now."""
        return not self.environment.has_hook or bool(self.environment.older_hook)

    @property
    def is_empty(self) -> bool:
        return not (self.installs_hook or self.to_build or self.to_install or self.to_remove)


def find_earlier(environment: Environment, settings: Settings) -> Earlier:
    """Return the installed ops.

    An environment with the hook and no op wheels took its ops from the cache. It gets those of the nearest stack there.
    """
    if installed := [each for each in installed_artifacts(environment) if not kind_of(each.op).is_optional]:
        return Earlier(installed, is_installed=True)
    cache, stack = Cache.open(settings), environment.stack(environment.providers[0].name)
    for key in alike_stacks(stack, cache)[:1] if environment.has_hook else ():
        artifacts = [artifact for op in cache.ops(key) for artifact in cache.index(key, op).artifacts]
        kind = (stack.python, stack.machine)
        return Earlier([each for each in artifacts if (each.stack.python, each.stack.machine) == kind])
    return Earlier()


def make_plan(environment: Environment, settings: Settings, request: BuildRequest) -> FixPlan:
    """Whatever would make the work pointless is raised now, before the user is asked."""
    check_request(environment, request)
    if (machine := environment.machine) != HOST:
        build = request._replace(python=environment.python).command(without_credentials(settings.cache))
        raise UsageError(
            f"{environment.python} is for {machine}, so this machine cannot install into its environment.",
            fix=f"Run this command on an {machine} node. To spare that node the compiling, first run here:\n  {build}",
        )
    lookups = look_up_everywhere(environment, settings, request)
    for lookup in lookups:
        if lookup.fault:
            raise CorruptError(lookup.fault)
        if lookup.miss and not lookup.miss.is_curable:
            raise lookup.miss.error()
    to_build = sorted(
        {lookup.op for lookup in lookups if not lookup.artifact or lacking_mends(lookup.artifact.manifest)}
    )
    to_remove = unwanted_projects(open_resolver(environment, settings))
    environment = environment._replace(has_hook=environment.has_hook and not has_half_hook(environment))
    plan = FixPlan(environment, settings, request, to_build, records_in(lookups), to_remove)
    if not plan.is_empty:
        require_room(environment)
    return plan


def look_up_everywhere(environment: Environment, settings: Settings, request: BuildRequest) -> list[Lookup]:
    """Say what a node of each target would find. This node's stores don't count, since other nodes lack them."""
    portable = request.toolchain == "managed"  # A node whose system is older than this one's asks for that.
    nodes = [Description(target.gpus, target.cpu_level, needs_portable=portable) for target in request.targets]
    resolvers = [open_resolver(environment, settings, other_node=node) for node in nodes]
    return [lookup for each in resolvers for lookup in look_up_mended(each, request.accelerator, request.ops.names)]


def records_in(lookups: Sequence[Lookup]) -> list[Record]:
    return list({each.found.artifact.id: each.found for each in lookups if isinstance(each.found, Record)}.values())


def describe(plan: FixPlan) -> Iterator[tuple[str, str]]:
    """Yield the plan's lines, each with its label."""
    environment, request = plan.environment, plan.request
    gpus = f"GPU {format_archs(request.archs)}" if request.archs else "no GPU"
    yield "Environment", f"{environment.python} ({environment})"
    yield "Hardware", f"{gpus}, CPU {', '.join(map(level_name, request.cpu_levels))}"
    yield "Ops", ", ".join(request.ops.names)
    yield "Cache", without_credentials(plan.settings.cache)
    if plan.to_build:
        chooser = ToolchainChooser(environment, request, Conda(plan.settings))
        with_toolkit = has_gpus(request.accelerator)
        yield "Compile", f"{', '.join(plan.to_build)}, with {chooser.forecast(with_toolkit=with_toolkit)}"
        if downloads := chooser.downloads(with_toolkit=with_toolkit):
            tools = " and ".join(f"{name} (about {taken / 1e6:.0f} MB)" for name, taken in downloads.items())
            yield "Download", f"{tools} into {plan.settings.build_dir}, once"
        is_whole_set = set(plan.to_build).issuperset(training_set(environment, request.accelerator))
        hint = "; --from-config FILE builds only what it needs" if is_whole_set else ""
        yield "Time", f"about {count(_minutes(plan), 'minute')}{hint}"
    if plan.to_install:
        total = size(sum(record.wheel.content.size for record in plan.to_install))
        yield "Take", f"{count(len(plan.to_install), 'build')} from the cache ({total})"
    if plan.to_build or plan.to_install or not environment.has_hook:
        hook = "" if environment.has_hook else " and dsprebuild's hook, with the few packages that it requires,"
        yield "Install", f"the ops{hook} into the environment; its other packages stay as they are"
    if environment.has_hook and environment.older_hook:
        yield "Upgrade", f"the environment's dsprebuild {environment.older_hook} to this release"
    if plan.to_remove:
        yield "Remove", f"{count(len(plan.to_remove), 'op wheel')}, outdated or revoked"
    for cause, fix in warnings_about(environment):
        yield "Warning", f"{cause}. {fix}"


def _minutes(plan: FixPlan) -> int:
    """The first minute is for the checks, the install and the load."""
    further_targets = len(plan.request.cpu_levels) - 1 + max(len(plan.request.archs) - 1, 0)
    seconds = len(plan.to_build) * (_SECONDS_PER_OP + _SECONDS_PER_FURTHER_TARGET * further_targets)
    return 1 + math.ceil(seconds / min(default_jobs(), 2 * len(plan.to_build)) / 60)
