"""What `fix` will do. Making the plan reads files and the cache, and changes nothing."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..accelerators import has_gpus
from ..accelerators.arch import format_archs
from ..builder.capacity import default_jobs
from ..builder.targets import check_request
from ..cache.chain import open_chain
from ..cache.storage.location import without_credentials
from ..errors import CorruptError, UntrustedError, UsageError
from ..installer.packages import packages_in
from ..installer.wheels import installed_artifacts, unwanted_projects
from ..lookups import Lookup, look_up_mended
from ..machines import HOST
from ..misses.explain import alike_stacks
from ..model.cpu import level_name
from ..model.defects import lacking_mends
from ..model.ops import OpChoice
from ..model.package import Spec
from ..model.providers import kind_of
from ..model.request import BuildRequest
from ..model.trust import key_id
from ..model.wheel import Record
from ..node.compiler import compilers_folder
from ..node.environment import Environment
from ..node.facts import Description
from ..providers.catalog import warnings_about
from ..resolver.resolver import FAULTS_OF_ONE_OP, open_resolver
from ..settings import Settings, fix_file
from ..text import count, size
from .caches import settings_to_save
from .compiled import PackagePlan
from .keys import keys_of_site, would_pass
from .project import FOLDER, has_our_wheel, locks_hook, project_of
from .receipt import Build, Receipt
from .room import has_half_hook, require_room, require_room_for_hook
from .tools import TOOLS_BYTES, has_tools
from .wanted import Earlier

# These are CPU seconds for `cpu_adam`, with a margin for slower hosts: see docs/reference/performance.md.
_SECONDS_PER_OP, _SECONDS_PER_FURTHER_TARGET = 25, 12


class FixPlan(NamedTuple):
    environment: Environment
    settings: Settings
    first: BuildRequest = BuildRequest()  # the ops that the job needs to start
    request: BuildRequest = BuildRequest()  # those and the rest, which is built only if the first has to be
    to_build: Sequence[str] = ()  # the ops of `first` that some target lacks
    to_build_later: Sequence[str] = ()  # the ops that some other target or job would lack
    to_take: Sequence[Record] = ()  # the cache's builds that are new to the environment
    to_remove: Sequence[str] = ()  # the installed op wheels that are outdated or revoked
    packages: Sequence[PackagePlan] = ()
    adds_compiler: bool = False  # torch.compile gets the managed one.
    needs_hook: bool = True  # Packages alone need none.
    keys: frozenset[bytes] = frozenset()  # the site's, which the environment comes to trust
    lacks_keys: bool = False  # The site has keys, but they have not signed all that the job needs.

    @property
    def has_ops(self) -> bool:
        """Whether the plan is about ops. If not, it saves no cache, so that no miss comes to stop a job."""
        return bool(self.first.targets)

    @property
    def installs_hook(self) -> bool:
        """Whether the hook is lacking or older than ours. A site's always stays, since it holds the site's keys."""
        environment = self.environment
        is_outdated = bool(environment.older_hook) and not environment.site_wheel
        return self.needs_hook and (is_outdated or not environment.has_hook)

    @property
    def project(self) -> Path | None:
        """The uv project that has to get our wheel, since `uv sync` would otherwise remove or replace the hook."""
        if not self.needs_hook or not (folder := project_of(self.environment)) or self.environment.site_wheel:
            return None
        is_ours_outdated = self.environment.older_hook and has_our_wheel(folder)
        return folder if is_ours_outdated or not locks_hook(folder) else None

    @property
    def saves_cache(self) -> bool:
        return self.has_ops and bool(settings_to_save(self.environment, [self.settings.cache]))

    @property
    def is_empty(self) -> bool:
        changes = self.installs_hook or self.project or self.saves_cache or self.adds_compiler
        return not (changes or self.packages or self.to_build or self.to_take or self.to_remove)


def find_earlier(environment: Environment, settings: Settings) -> Earlier:
    """Return the ops that are installed, and those that `fix` gave the environment before.

    An environment with the hook and neither of those took its ops from the cache. It gets the nearest stack's.
    """
    cache, own, builds = open_chain(settings), installed_artifacts(environment), Receipt.read(environment).builds
    for place in sorted({(build.stack, build.op) for build in builds}):
        with suppress(*FAULTS_OF_ONE_OP):
            own += [artifact for artifact in cache.index(*place).artifacts if Build.of(artifact) in builds]
    if own := [each for each in own if not kind_of(each.op).is_optional]:
        return Earlier(own, is_own=True)
    stack = environment.stack(environment.providers[0].name)
    listed = cache.ops(stack.key)
    for key in alike_stacks(stack, cache)[:1] if environment.has_hook else ():
        artifacts = [artifact for op in cache.ops(key) for artifact in cache.index(key, op).artifacts]
        kind = (stack.python, stack.machine)
        return Earlier([each for each in artifacts if (each.stack.python, each.stack.machine) == kind], listed=listed)
    return Earlier(listed=listed)


def make_plan(environment: Environment, settings: Settings, first: BuildRequest, request: BuildRequest) -> FixPlan:
    """Plan for the ops. Whatever would make the work pointless is raised now, before the user is asked."""
    check_request(environment, request)
    if (machine := environment.machine) != HOST:
        build = request._replace(python=environment.python).command(without_credentials(settings.cache))
        raise UsageError(
            f"{environment.python} is for {machine}, so this machine cannot install into its environment.",
            fix=f"Run this command on an {machine} node. To spare that node the compiling, first run here:\n  {build}",
        )
    lookups = look_up_everywhere(environment, settings, first)
    for lookup in lookups:
        if lookup.fault:
            raise CorruptError(lookup.fault)
        if lookup.miss and not lookup.miss.is_curable:
            raise lookup.miss.error()
    to_build, later = _lacking(lookups), []
    at_hand = tuple(op for op in first.ops.names if op not in to_build)
    if not to_build or (at_hand and all(kind_of(op).is_optional and op not in first.ops.named for op in to_build)):
        # An op that jobs may compile, and that nobody asked for, is worth no toolchain unless it is the only one.
        first = request = first._replace(ops=first.ops._replace(names=at_hand))
        to_build = []
    else:
        _require_key(environment, settings, first._replace(ops=OpChoice.of(*to_build)))
        others = request._replace(targets=tuple(each for each in request.targets if each not in first.targets))
        more = request._replace(ops=OpChoice(tuple(op for op in request.ops.names if op not in first.ops.names)))
        later = _lacking([each for part in (others, more) for each in look_up_everywhere(environment, settings, part)])
        later = [op for op in later if not (op in to_build and kind_of(op).is_optional)]  # One build serves all nodes.
    known = Receipt.read(environment).builds
    to_take = [record for record in records_in(lookups) if Build.of(record.artifact) not in known]
    to_remove = unwanted_projects(open_resolver(environment, settings))
    plan = FixPlan(environment, settings, first, request, to_build, later, to_take, to_remove)
    if plan.saves_cache and (keys := keys_of_site(settings)):
        # Keys hold for all of an environment's caches, so they would bar the builds in one that stays its first.
        becomes_first = "cache" in settings_to_save(environment, [settings.cache])
        passes = becomes_first and would_pass(keys, settings, lookups, builds=bool(to_build))
        plan = plan._replace(keys=keys) if passes else plan._replace(lacks_keys=True)
    return _with_room(plan)


def plan_without_ops(environment: Environment, settings: Settings, *, needs_hook: bool = True) -> FixPlan:
    """Return a plan to which a compiler or packages can be added."""
    environment.require_support("cpu")
    if (machine := environment.machine) != HOST:
        raise UsageError(f"{environment.python} is for {machine}.", fix=f"Run this command on an {machine} node.")
    return _with_room(FixPlan(environment, settings, needs_hook=needs_hook))


def _with_room(plan: FixPlan) -> FixPlan:
    """Count half a hook as none, and raise if the environment can't take the plan's changes."""
    environment = plan.environment._replace(has_hook=plan.environment.has_hook and not has_half_hook(plan.environment))
    plan = plan._replace(environment=environment)
    if plan.installs_hook:
        require_room_for_hook(environment)
    if plan.installs_hook or plan.to_remove:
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


def _lacking(lookups: Sequence[Lookup]) -> list[str]:
    return sorted({each.op for each in lookups if not each.artifact or lacking_mends(each.artifact.manifest)})


def _require_key(environment: Environment, settings: Settings, request: BuildRequest) -> None:
    if settings.signing_key or not settings.trusted_keys:
        return
    origin, cache = settings.origins["trusted_keys"], without_credentials(settings.cache)
    fix = "A job's miss reaches the site's worker, if there is one. Otherwise ask a key's holder to run"
    command = request._replace(python=environment.python).command(cache)
    if origin == str(fix_file(environment.prefix)) and settings_to_save(environment, [cache]):
        fix = "Those keys were adopted for another cache. To give both up, first run"
        command = shlex.join(["dsprebuild", "fix", "--undo", "--python", environment.python])
    raise UntrustedError(
        f"This environment loads only signed ops, since {origin} sets trusted_keys, "
        f"and its cache has no {', '.join(request.ops.names)} for it.",
        fix=f"{fix}:\n  {command}",
    )


def describe(plan: FixPlan) -> Iterator[tuple[str, str]]:
    """Yield the plan's lines, each with its label."""
    environment = plan.environment
    yield "Environment", f"{environment.python} ({environment})"
    if plan.has_ops:
        yield "Hardware", hardware_in(plan.first)
        yield "Ops", ", ".join(plan.first.ops.names)
        yield "Cache", without_credentials(plan.settings.cache)
    if plan.adds_compiler:
        place = compilers_folder(environment.prefix)
        yield "Compiler", f"the managed g++ (about 700 MB) into {place}, for torch.compile on nodes that have none"
        yield "Download", f"that compiler into {plan.settings.build_dir}, unless it is there already"
    if plan.packages:
        yield from _describe_packages(plan)
    if plan.to_take:
        total = size(sum(record.wheel.content.size for record in plan.to_take))
        yield "Take", f"{count(len(plan.to_take), 'build')} from the cache ({total})"
    if plan.to_build:
        yield from _describe_compiling(plan)
    if not plan.needs_hook:
        return
    if not environment.has_hook:
        yield "Install", "dsprebuild's hook and the few packages that it requires; no other package changes"
    elif plan.installs_hook:
        yield "Upgrade", f"the environment's dsprebuild {environment.older_hook} to this release"
    if plan.saves_cache:
        yield "Save", f"the cache's address in {fix_file(environment.prefix)}"
    if plan.keys:
        yield "Trust", f"only what the site's key {', '.join(sorted(map(key_id, plan.keys)))} has signed"
    elif plan.saves_cache and plan.settings.trusted_keys:
        yield "Trust", f"as before, only what the keys from {plan.settings.origins['trusted_keys']} have signed"
    if plan.lacks_keys:
        yield "Warning", "jobs will check no signatures, since they need builds that the site has not signed"
    if plan.project:
        yield "Project", f"add dsprebuild to {plan.project}/pyproject.toml and uv.lock, with its wheel in {FOLDER}/"
    if plan.to_remove:
        yield "Remove", f"{count(len(plan.to_remove), 'op wheel')}, outdated or revoked"
    if plan.to_build_later:
        ops, minutes = ", ".join(plan.to_build_later), _minutes(plan.request, plan.to_build_later)
        yield "Afterwards", f"while your job runs, {ops} for {hardware_in(plan.request)}, in {minutes}"
    if environment.site_wheel and (folder := project_of(environment)) and not locks_hook(folder):
        yield "Warning", "`uv sync` would remove the site's wheel. Add the site's line with `uv add --index`."
    for cause, fix in warnings_about(environment):
        yield "Warning", f"{cause}. {fix}"


def _describe_packages(plan: FixPlan) -> Iterator[tuple[str, str]]:
    installed = packages_in(plan.environment)
    for each in plan.packages:
        if each.found:
            spec, weight = Spec.of(each.found.artifact.manifest), size(each.found.wheel.content.size)
            yield "Take", f"the wheel of {spec} from {without_credentials(plan.settings.cache)} ({weight})"
        else:
            yield "Build", f"{each.spec} for {hardware_in(each.request)}; that runs its setup.py, and may take hours"
        if (name := each.found.wheel.project if each.found else each.spec.name) in installed:
            yield "Replace", f"the environment's {name} {installed[name].version}"
    packages = count(len(plan.packages), "package")
    yield "Install", f"{packages}, with the requirements that are missing; no other version changes"
    if project_of(plan.environment):
        pin = "dsprebuild pin --urls --package SPEC"
        yield "Warning", f"`uv sync` would undo that. Save what `{pin}` prints, for `uv add -r FILE`."


def hardware_in(request: BuildRequest) -> str:
    gpus = f"GPU {format_archs(request.archs)}" if request.archs else "no GPU"
    return f"{gpus}, CPU {', '.join(map(level_name, request.cpu_levels))}"


def _describe_compiling(plan: FixPlan) -> Iterator[tuple[str, str]]:
    ops, folder = ", ".join(plan.to_build), plan.settings.build_dir
    if has_tools(plan.settings):
        from ..builder.toolchain import ToolchainChooser
        from ..builder.toolchain.conda import Conda

        chooser = ToolchainChooser(plan.environment, plan.first, Conda(plan.settings))
        with_toolkit = has_gpus(plan.first.accelerator)
        yield "Compile", f"{ops}, with {chooser.forecast(with_toolkit=with_toolkit)}"
        downloads = chooser.downloads(with_toolkit=with_toolkit)
    else:
        yield "Compile", f"{ops}, with compilers that are downloaded unless this machine has them"
        downloads = {"dsprebuild's build tools": TOOLS_BYTES}
    if downloads:
        tools = " and ".join(f"{name} (about {taken / 1e6:.0f} MB)" for name, taken in downloads.items())
        yield "Download", f"{tools} into {folder}, once"
    yield "Time", f"{_minutes(plan.first, plan.to_build)} until your job can start"


def _minutes(request: BuildRequest, ops: Sequence[str]) -> str:
    """Estimate the time that a build takes. The first minute is for the checks, the install and the load."""
    further_targets = len(request.cpu_levels) - 1 + max(len(request.archs) - 1, 0)
    seconds = len(ops) * (_SECONDS_PER_OP + _SECONDS_PER_FURTHER_TARGET * further_targets)
    return f"about {count(1 + math.floor(seconds / min(default_jobs(), 2 * len(ops)) / 60), 'minute')}"
