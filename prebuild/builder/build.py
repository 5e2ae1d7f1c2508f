"""The builder plans a build request, compiles what the cache lacks, and then checks and publishes it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

from ..accelerators.arch import format_archs
from ..cache.publisher import Publisher
from ..cache.reader import Cache
from ..errors import BuildError, UsageError
from ..messages import say
from ..model.cpu import level_name
from ..model.document import fingerprint
from ..model.package import PACKAGES
from ..model.providers import kind_of
from ..model.recipe import Capture
from ..model.request import BuildRequest
from ..node.environment import Environment
from ..providers.base import Provider
from ..providers.catalog import providers_in
from ..providers.loading import Unservable
from ..settings import Settings
from ..text import count
from .compile import compile_all, variables_for
from .finishing import Finisher, Linked
from .graph import Graph
from .observed import ObservedCompiler
from .package.build import PackageBuilder, Spread
from .plan import Build, Failure, Outcome, Plan, Planner, Refusal, plan_table, required_ops
from .site import publish_own_wheel
from .targets import check_request
from .toolchain import Toolchain
from .tree import Tree
from .workshop import Workshop


class Builder:
    def __init__(
        self,
        environment: Environment,
        request: BuildRequest,
        settings: Settings,
        *,
        jobs: int | None = None,
        name: str = "",
        dry_run: bool = False,
        is_quiet: bool = False,
        recorded: Provider | None = None,
        spread: Spread | None = None,
    ) -> None:
        """Refuse a bad request before any work. Builders with different names use different build folders.

        `recorded` is the provider that has read a job's call, for a request of that op. `spread` compiles a package's
        files elsewhere. A quiet builder leaves it to its caller to show a plan.
        """
        check_request(environment, request)
        self._environment, self._request, self._cache = environment, request, Cache.open(settings)
        self._dry_run, self._is_quiet = dry_run, is_quiet
        self._parts: list[_OpBuilder | PackageBuilder] = [
            _OpBuilder(Workshop(each.environment, part, settings, each.kind.name, name, jobs), each, is_quiet)
            for each, part in _by_provider([recorded] if recorded else providers_in(environment), request)
        ]
        for spec in request.packages:
            own_folder = spec.name or fingerprint(spec.source, 8)
            workshop = Workshop(environment, request, settings, PACKAGES.name, own_folder, jobs)
            self._parts.append(PackageBuilder(workshop, spec, spread))
        if not dry_run:
            Publisher(self._cache).prepare()

    def run(self) -> Outcome:
        request = self._request
        levels = ",".join(map(level_name, request.cpu_levels))
        gpus = f"GPU {format_archs(request.archs)}, " if request.archs else ""
        if not self._is_quiet:
            say(f"Environment: {self._environment} ({self._environment.python})")
            say(f"Targets:     {request.accelerator} accelerator, {gpus}CPU {levels}\nCache:       {self._cache}")
        try:
            return reduce(Outcome.merged, (part.run(dry_run=self._dry_run) for part in self._parts))
        except KeyboardInterrupt:
            say("Interrupted. What was compiled is kept: the same command goes on from there.")
            raise


def _by_provider(providers: list[Provider], request: BuildRequest) -> Iterator[tuple[Provider, BuildRequest]]:
    """Yield each provider's part of a request. A request for no op has one part, which publishes the hook."""
    ops = request.ops
    for provider in providers if ops.names else providers[:1]:
        names = tuple(op for op in ops.names if kind_of(op) is provider.kind)
        if names or not ops.names:
            yield provider, request._replace(ops=ops._replace(names=names, named=ops.named.intersection(names)))


class _OpBuilder:
    """This builds the ops of one provider."""

    def __init__(self, workshop: Workshop, provider: Provider, is_quiet: bool) -> None:
        self._workshop, self._provider, self._is_quiet = workshop, provider, is_quiet
        self._capture: Capture | None = None

    def run(self, *, dry_run: bool) -> Outcome:
        plan = self._plan()
        if dry_run:
            if builds := [build for build in plan.builds if not build.reused]:
                self._forecast(builds)
            return Outcome(plan)
        if plan.builds and not self._is_quiet:
            say("\n".join(["Plan:", plan_table(plan), *map(str, plan.refusals)]))
        outcome = self._carry_out() if plan.builds else Outcome(plan)
        publish_own_wheel(self._workshop.cache, self._workshop.signing_key)
        return outcome

    def _forecast(self, builds: list[Build]) -> None:
        """Say which tools would be used. A missing one is only a warning, as the real build may run elsewhere."""
        try:
            tools = self._workshop.chooser.forecast(with_toolkit=any(build.recipe.uses_cuda for build in builds))
            say(f"Toolchain:   {tools}")
        except BuildError as error:
            say(f"Warning: this host cannot compile all of the plan. {error}")

    def _plan(self) -> Plan:
        workshop, provider, request = self._workshop, self._provider, self._workshop.request
        planner = Planner(request, provider, workshop.host, partial(workshop.cache.index, provider.stack.key))
        if not self._capture:
            if plan := planner.without_recipes():
                return plan
            for op in request.ops.names:
                if provider.kind.is_recorded(op) and op != provider.recorded_op:
                    raise UsageError(
                        f"The cache lacks {op} for these targets, and only the job that loads it shows its sources.",
                        fix="Build it with `dsprebuild build --record -- COMMAND`.",
                    )
            asked = request._replace(targets=tuple(planner.targets_to_capture()))
            self._capture = provider.capture(asked, workshop.chooser.cuda_version)
        return planner.with_recipes(self._capture)

    def _carry_out(self) -> Outcome:
        with self._workshop.occupied():
            outcome = Outcome(self._plan())  # We plan again, since a run that we waited for may have done some of it.
            finisher = Finisher(self._workshop, self._provider, outcome)
            built = [finisher.reuse(build, build.reused) for build in outcome.plan.builds if build.reused]
            if builds := [build for build in outcome.plan.builds if not build.reused]:
                compile_builds = self._compile_apart if self._provider.job else self._compile_together
                built += filter(None, map(finisher.audit, compile_builds(builds, outcome)))
            if built:
                say(f"Checking and publishing {count(len(built), 'build')}.")
            finisher.finish(built)
        return outcome

    def _compile_apart(self, builds: list[Build], outcome: Outcome) -> Iterator[Linked]:
        """Compile a job's own code, as that job would."""
        assert self._capture and self._provider.job
        compiler = ObservedCompiler(self._workshop, self._provider.job, self._capture.python_headers)
        outcome.log = self._workshop.folder.log
        for build in builds:
            try:
                yield compiler.compile(build)
            except (BuildError, Unservable) as error:
                outcome.failures.append(Failure(build.op, build.hardware, str(error)))

    def _compile_together(self, builds: list[Build], outcome: Outcome) -> Iterator[Linked]:
        """Compile code that we know, in one graph. An op that lacks a dependency is refused."""
        assert self._capture
        workshop, (toolchain, toolkit_problem) = self._workshop, self._toolchain(builds)
        finder = workshop.finder(toolchain, self._capture.python_headers)
        inputs = {file: digest for build in builds for file, digest in build.source_digests.items()}
        tree = Tree(workshop.folder, self._provider, toolchain, finder.python_headers, inputs)
        graph = Graph(workshop.folder, tree, toolchain)
        queued = []
        for build in builds:
            try:
                if build.recipe.uses_cuda and toolkit_problem:
                    raise toolkit_problem
                dependencies = finder.find(build.recipe)
            except BuildError as error:
                is_error = build.op in required_ops(workshop.environment, workshop.request) or error is toolkit_problem
                if (refusal := Refusal(build.op, "", str(error).rstrip("."), is_error)) not in outcome.plan.refusals:
                    outcome.plan.refusals.append(refusal)
                    say(str(refusal))
                continue
            queued.append((build, dependencies, graph.add(build, dependencies)))
        if not queued:
            return
        outcome.log, jobs = workshop.folder.log, workshop.jobs()
        say(f"Compiling with {toolchain}, {count(jobs, 'job')}. Log: {outcome.log}")
        errors = compile_all(graph, outcome.log, jobs, variables_for(toolchain.compiler, workshop.environment))
        for build, dependencies, binary in queued:
            if reason := next((errors[output] for output in graph.needed_by(binary) if output in errors), None):
                outcome.failures.append(Failure(build.op, build.hardware, reason))
            else:
                yield Linked(build, tree.root / binary, dependencies, toolchain)

    def _toolchain(self, builds: list[Build]) -> tuple[Toolchain, BuildError | None]:
        """Return the tools, and why there is no CUDA toolkit. Without one, the ops that need none are still built."""
        chooser, toolkit, problem = self._workshop.chooser, None, None
        if any(build.recipe.uses_cuda for build in builds):
            try:
                toolkit = chooser.toolkit()
            except BuildError as error:
                if all(build.recipe.uses_cuda for build in builds):
                    raise
                problem = error
        return Toolchain(chooser.compiler(toolkit), toolkit), problem
