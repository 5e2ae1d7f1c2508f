"""The builder plans a build request, compiles what the cache lacks, and then checks and publishes it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path

from ..accelerators.arch import format_archs
from ..cache.publisher import Publisher
from ..cache.reader import Cache
from ..errors import BuildError, UsageError
from ..messages import say
from ..model import trust
from ..model.cpu import level_name
from ..model.providers import kind_of
from ..model.recipe import Capture, Job
from ..model.request import BuildRequest
from ..node.environment import Environment
from ..node.facts import Node
from ..providers.base import Provider
from ..providers.catalog import providers_in
from ..providers.loading import Unservable
from ..resolver.resolver import open_resolver
from ..settings import Settings
from ..settings.keys import read_signing_key
from ..text import count
from .audit import audit, read_binary
from .build_folder import BuildFolder
from .capacity import default_jobs
from .checks import BuiltOp
from .compile import compile_all, variables_for
from .cuda.headers import CudaHeaders
from .dependencies import Dependencies, DependencyFinder
from .finishing import Finisher
from .graph import Graph
from .observed.compile import ObservedCompiler
from .packing import add_licence
from .plan import Build, Failure, Outcome, Plan, Planner, Refusal, plan_table, required_ops
from .site import publish_own_wheel
from .targets import check_request
from .toolchain import Toolchain, ToolchainChooser
from .toolchain.conda import Conda
from .tree import Tree


def keys_of_builder(settings: Settings) -> tuple[bytes | None, list[bytes]]:
    """Return the signing key, and the keys that the builder trusts. What none of them signed is built again."""
    signing_key = read_signing_key(settings.signing_key) if settings.signing_key else None
    trusted = settings.read_keys()
    if not signing_key:
        if trusted:
            raise BuildError(
                "trusted_keys is set and signing_key is not, so nodes would refuse what this build makes.",
                fix="Set DSPREBUILD_SIGNING_KEY to a trusted key, or ask its holder to run this command.",
            )
        return None, []
    own = trust.public_key_of(signing_key)
    if trusted and own not in trusted:
        say(
            f"Warning: the signing key {trust.key_id(own)} is not among trusted_keys, so nodes with these "
            "settings will refuse what it signs. Add its .pub file there."
        )
    return signing_key, [*trusted, own]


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
    ) -> None:
        """Refuse a bad request before any work. Builders with different names use different build folders.

        `recorded` is the provider that has read a job's call, for a request of that op. A quiet builder leaves it to
        its caller to show a plan.
        """
        check_request(environment, request)
        self._environment = environment
        self._request = request
        self._is_quiet = is_quiet
        self._cache = Cache.open(settings)
        self._parts = [
            _ProviderBuilder(each, its_request, settings, jobs or default_jobs(), name, dry_run)
            for each, its_request in _by_provider([recorded] if recorded else providers_in(environment), request)
        ]

    def run(self) -> Outcome:
        request = self._request
        levels = ",".join(map(level_name, request.cpu_levels))
        gpus = f"GPU {format_archs(request.archs)}, " if request.archs else ""
        if not self._is_quiet:
            say(f"Environment: {self._environment} ({self._environment.python})")
            say(f"Targets:     {request.accelerator} accelerator, {gpus}CPU {levels}\nCache:       {self._cache}")
        try:
            return reduce(Outcome.merged, (part.run(self._is_quiet) for part in self._parts))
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


class _ProviderBuilder:
    """This builds the ops of one provider."""

    def __init__(
        self, provider: Provider, request: BuildRequest, settings: Settings, jobs: int, name: str, dry_run: bool
    ) -> None:
        self._provider = provider
        self._environment = environment = provider.environment
        self._request = request
        self._dry_run = dry_run
        self._jobs = jobs
        self._signing_key, trusted = keys_of_builder(settings)
        self._host = Node(self._environment, trusted)
        self._conda = Conda(settings)
        self._downloading = None if request.toolchain == "system" else self._conda
        self._chooser = ToolchainChooser(environment, request, self._conda)
        self._build_folder = BuildFolder(settings.build_dir, provider.stack, name)
        self._capture: Capture | None = None
        self._cache = Cache.open(settings)
        revoked = open_resolver(self._environment, settings).revoked
        self._finisher = Finisher(
            provider, self._host, self._cache, self._build_folder, self._signing_key, jobs, revoked, self._downloading
        )
        if not dry_run:
            Publisher(self._cache).prepare()

    def run(self, is_quiet: bool) -> Outcome:
        plan = self._plan()
        if self._dry_run:
            if builds := [build for build in plan.builds if not build.reused]:
                self._forecast(builds)
            return Outcome(plan, [], [])
        if plan.builds and not is_quiet:
            say("\n".join(["Plan:", plan_table(plan), *map(str, plan.refusals)]))
        outcome = self._carry_out() if plan.builds else Outcome(plan, [], [])
        publish_own_wheel(self._cache, self._signing_key)
        return outcome

    def _forecast(self, builds: list[Build]) -> None:
        """Say which tools would be used. A missing one is only a warning, as the real build may run elsewhere."""
        try:
            tools = self._chooser.forecast(with_toolkit=any(build.recipe.uses_cuda for build in builds))
            say(f"Toolchain:   {tools}")
        except BuildError as error:
            say(f"Warning: this host cannot compile all of the plan. {error}")

    def _plan(self) -> Plan:
        request = self._request
        planner = Planner(request, self._provider, self._host, partial(self._cache.index, self._provider.stack.key))
        if not self._capture:
            if plan := planner.without_recipes():
                return plan
            for op in request.ops.names:
                if self._provider.kind.is_recorded(op) and op != self._provider.recorded_op:
                    raise UsageError(
                        f"The cache lacks {op} for these targets, and only the job that loads it shows its sources.",
                        fix="Build it with `dsprebuild build --record -- COMMAND`.",
                    )
            asked = request._replace(targets=tuple(planner.targets_to_capture()))
            self._capture = self._provider.capture(asked, self._chooser.cuda_version)
        return planner.with_recipes(self._capture)

    def _carry_out(self) -> Outcome:
        with self._build_folder.occupied():
            plan = self._plan()  # We plan again, since a run that we waited for may have done some of it.
            finisher = self._finisher
            built = [finisher.reuse(build, build.reused) for build in plan.builds if build.reused]
            results = self._compile([build for build in plan.builds if not build.reused], plan.refusals)
            built += [result for result in results if isinstance(result, BuiltOp)]
            if built:
                say(f"Checking and publishing {count(len(built), 'build')}.")
            finisher.finish(built)
        failures = [result for result in results if isinstance(result, Failure)] + finisher.failures
        return Outcome(plan, finisher.published, failures, self._build_folder.log if results else None)

    def _compile(self, builds: list[Build], refusals: list[Refusal]) -> list[BuiltOp | Failure]:
        """Compile and audit the builds. An op that lacks a dependency is added to `refusals` instead."""
        if not builds or not self._capture:
            return []
        if job := self._provider.job:
            return [self._compile_for(job, build, self._capture.python_headers) for build in builds]
        toolchain, toolkit_problem = self._toolchain(builds)
        finder = DependencyFinder(self._environment, toolchain, self._capture.python_headers, self._downloading)
        inputs = {file: digest for build in builds for file, digest in build.source_digests.items()}
        tree = Tree(self._build_folder, self._provider, toolchain, finder.python_headers, inputs)
        graph = Graph(self._build_folder, tree, toolchain)
        queued = []
        for build in builds:
            try:
                if build.recipe.uses_cuda and toolkit_problem:
                    raise toolkit_problem
                dependencies = finder.find(build.recipe)
            except BuildError as error:
                is_error = build.op in required_ops(self._environment, self._request) or error is toolkit_problem
                if (refusal := Refusal(build.op, "", str(error).rstrip("."), is_error)) not in refusals:
                    refusals.append(refusal)
                    say(str(refusal))
                continue
            queued.append((build, dependencies, graph.add(build, dependencies)))
        if not queued:
            return []
        say(f"Compiling with {toolchain}, {count(self._jobs, 'job')}. Log: {self._build_folder.log}")
        variables = variables_for(toolchain.compiler, CudaHeaders(self._environment))
        errors = compile_all(graph, self._build_folder.log, self._jobs, variables)
        results: list[BuiltOp | Failure] = []
        for build, dependencies, binary in queued:
            if reason := next((errors[output] for output in graph.needed_by(binary) if output in errors), None):
                results.append(Failure(build.op, build.hardware, reason))
            else:
                results.append(self._audit(build, dependencies, tree.root / binary, toolchain))
        return results

    def _compile_for(self, job: Job, build: Build, python_headers: Path) -> BuiltOp | Failure:
        compiler = ObservedCompiler(
            job, self._environment, self._chooser, python_headers, self._downloading, self._build_folder, self._jobs
        )
        try:
            return self._audit(*compiler.compile(build))
        except (BuildError, Unservable) as error:
            return Failure(build.op, build.hardware, str(error))

    def _toolchain(self, builds: list[Build]) -> tuple[Toolchain, BuildError | None]:
        """Return the tools, and why there is no CUDA toolkit. Without one, the ops that need none are still built."""
        toolkit, problem = None, None
        if any(build.recipe.uses_cuda for build in builds):
            try:
                toolkit = self._chooser.toolkit()
            except BuildError as error:
                if all(build.recipe.uses_cuda for build in builds):
                    raise
                problem = error
        return Toolchain(self._chooser.compiler(toolkit), toolkit), problem

    def _audit(self, build: Build, dependencies: Dependencies, binary: Path, toolchain: Toolchain) -> BuiltOp | Failure:
        folder = self._build_folder.fresh_folder()
        file = Path(shutil.copy(binary, folder))
        companions = []
        for library in dependencies.travelling:
            if (soname := read_binary(library).soname) in read_binary(file).needed:  # A recipe may link more.
                companions.append(Path(shutil.copy(library, folder / soname)))
                add_licence(library, folder)
        toolkit = toolchain.toolkit if build.recipe.nvcc_flags else None
        nvcc, is_jobs = toolkit.version if toolkit else (), bool(self._provider.job)
        # A job's own libraries may need more of a system than our compiler does. The requirements then say so.
        options = {"must_be_portable": toolchain.compiler.is_managed and not is_jobs, "may_search": is_jobs}
        try:
            requirements = audit(file, companions, build.archs, build.recipe.cpu_level, nvcc, self._host, **options)
        except BuildError as error:
            return Failure(build.op, build.hardware, f"it failed its audit: {error}")
        built = self._finisher.describe(build, folder, requirements, str(toolchain.compiler), str(toolkit or ""))
        return built._replace(spare_libraries=list(dependencies.libraries.values()))
