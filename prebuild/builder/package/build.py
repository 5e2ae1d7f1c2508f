"""Building one package: get its source, capture its `setup.py`, compile, check, and publish its whole wheel."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

from ...accelerators.arch import Arch, format_archs
from ...cache.contents import listing_of
from ...errors import BuildError, UsageError
from ...machines import HOST
from ...messages import say
from ...model.document import fingerprint
from ...model.manifest import Identity, Manifest, Provenance
from ...model.package import GPUS, PACKAGES, SOURCE, VARIABLES, Spec, op_of
from ...model.recipe import Recipe
from ...model.revocation import ids_among
from ...model.toolchain import is_cuda_header
from ...model.wheel import Record
from ...node.facts import Description, Node
from ...node.hashing import content_of
from ...providers.loading import Unservable
from ...providers.package.known import known
from ...providers.package.steps import Changes, Step, cpu_level_of, listed_for
from ...providers.sources import python_headers
from ...resolver.packages import digest_of, files_in, find_package, next_generation
from ...resolver.resolver import Resolver
from ...text import count
from ...versions import parse_version
from ..packing import pack_whole
from ..plan import Build, Failure, Outcome, Plan
from ..toolchain import Toolchain
from ..tree import CRYPT_HEADER, lent_headers
from ..workshop import Workshop
from .capture import Captured, Setup
from .compile import Objects, StepRunner
from .finishing import audit_all, files_of, import_all, release_of
from .source import Source, fetch_source, setup_tools

# It has steps compiled on other nodes. Its last argument is the memory that one file may take, in bytes.
Spread = Callable[[StepRunner, "Sequence[Step]", int], None]
_MISSING_HEADER = re.compile(r"fatal error: (\S+): No such file")


class PackageBuilder:
    def __init__(self, workshop: Workshop, spec: Spec, spread: Spread | None) -> None:
        self._workshop, self._spec, self._spread = workshop, spec, spread
        self._environment, self._request = workshop.environment, workshop.request

    def run(self, *, dry_run: bool) -> Outcome:
        """A dry run gets no source, and runs no `setup.py`."""
        spec, request, folder = self._spec, self._request, self._workshop.folder
        if (dry_run or not spec.can_change) and (cached := self._cached(digest_of(spec.path) if spec.path else "")):
            return cached
        recipe = Recipe(op_of(spec.name) if spec.name else str(spec), "setup.py")
        build = Build(recipe, self._identity(recipe.op, "", request.archs), tuple(request.archs), False, 0)
        outcome = Outcome(Plan(builds=[build]))
        if dry_run:
            return outcome
        if self._environment.machine != HOST:
            raise UsageError(f"{spec} can be built only on an {self._environment.machine} host.", fix="Run this there.")
        with self._workshop.occupied():
            try:
                source = fetch_source(spec, self._environment, folder.fresh_folder())
                if cached := self._cached(source.digest):  # A run that we waited for may have built it.
                    return cached
                outcome.published.append(self._build(source))
            except (BuildError, Unservable) as error:
                outcome.failures.append(Failure(str(spec), build.hardware, str(error)))
        outcome.log = folder.log if folder.log.exists() else None
        return outcome

    def _cached(self, digest: str) -> Outcome | None:
        described = Description(needs_portable=self._request.toolchain == "managed")
        node = Node(self._environment, self._workshop.trusted_keys, described)
        resolver = Resolver(self._workshop.settings._replace(upstream=()), node)
        found = find_package(resolver, self._spec, self._request, digest)
        return Outcome(Plan([found])) if isinstance(found, Record) else None

    def _identity(self, op: str, digest: str, gpus: Sequence[Arch]) -> Identity:
        inputs = {SOURCE: digest, VARIABLES: fingerprint(self._spec.variables), GPUS: format_archs(gpus)}
        return Identity(op, self._request.accelerator, "setup.py", self._environment.stack(PACKAGES.name), inputs)

    def _build(self, source: Source) -> Record:
        workshop, environment, request = self._workshop, self._environment, self._request
        folder, resolver, lowest = workshop.folder, workshop.resolver, min(request.cpu_levels)
        toolkit = workshop.chooser.toolkit() if request.archs else None
        toolchain, root = Toolchain(workshop.chooser.compiler(toolkit), toolkit), folder.fresh_folder().resolve()
        modules = setup_tools(source, environment, workshop.settings)
        say(f"Running the setup.py of {self._spec} (source {source.digest[:12]}), with no network.")
        setup = Setup(self._spec, source, environment.python, modules, toolchain, lowest, root, folder.log)
        captured = setup.capture(request.archs)
        name, version = release_of(captured)
        if self._spec.name not in ("", name):
            raise BuildError(f"its setup.py makes another package, {name}.")
        gpus, names = self._gpus_for(name), files_in(source.folder)
        _require_code(captured, gpus, files_in(source.project))
        cpu_level = cpu_level_of(captured.steps, lowest)
        captured = self._changed(captured, name, gpus)

        revocations = len(ids_among(resolver.revoked(op_of(name))))
        runner = StepRunner(environment, toolchain, folder, root, [names, revocations])
        runner = self._compile(runner, captured.steps, name)
        say(f"Linking and checking {name} {version}.")
        objects = Objects(runner)
        for binary, link in captured.binaries.items():
            runner.link(link, objects).replace(captured.folder / binary)
        requirements = audit_all(captured, cpu_level, toolchain, workshop.host)
        import_all(captured, environment, runner.libraries.get("cuda"))
        compilers, generation = (str(toolchain.compiler), str(toolkit or "")), next_generation(resolver, name)
        provenance = Provenance(version, str(self._spec), *compilers, {}, ("audited", "loaded"), generation=generation)
        identity = self._identity(op_of(name), source.digest, gpus if requirements.cubins else ())
        return self._publish(Manifest(identity, requirements, provenance, {}), captured)

    def _gpus_for(self, name: str) -> list[Arch]:
        package, asked = known(name), self._request.archs
        gpus = package.supported(asked)
        if asked and not gpus:
            raise BuildError(f"{name} runs only on GPUs of arch {package.oldest_gpu} and newer.")
        if gpus != asked:
            say(f"Note: {name} runs only on GPUs of arch {package.oldest_gpu} and newer, so older ones are left out.")
        return gpus

    def _changed(self, captured: Captured, name: str, gpus: Sequence[Arch]) -> Captured:
        listed = {arch for step in captured.steps for arch in step.archs}
        unlisted = tuple(gpu for gpu in gpus if listed and not listed_for(gpu, listed))
        torch = parse_version(self._environment.torch_version)
        changes = Changes(tuple(gpus), unlisted, known(name).avoided, min(self._request.cpu_levels), torch)
        captured = captured._replace(binaries={file: changes.applied(link) for file, link in captured.binaries.items()})
        built = [arch for step in captured.steps for arch in step.archs]
        if lacking := format_archs(gpu for gpu in unlisted if not listed_for(gpu, built)):
            cause = f"it has code only for {format_archs(sorted(listed))}, which is not written for GPU {lacking}."
            raise BuildError(cause, fix="Name only the other GPUs with --arch.")
        if untried := format_archs(unlisted):
            say(f"Warning: {name} lists no arch for GPU {untried}, so its authors may not have tried it.")
        return captured

    def _compile(self, runner: StepRunner, steps: Sequence[Step], name: str) -> StepRunner:
        """Compile all files, and return the runner with the headers and libraries that this took."""
        (lent := runner.root / "lent").mkdir()  # Any other place would differ in the next run.
        finder = self._workshop.finder(runner.toolchain, python_headers(self._environment))
        (lent / "crypt.h").write_bytes(CRYPT_HEADER)
        for entry in lent_headers(runner.toolchain, finder.python_headers):
            (lent / entry.name).symlink_to(entry)
        files, memory = [step for step in steps if step.source], known(name).gigabytes * 2**30
        sought: set[str] = set()
        while True:
            cuda = finder.cuda_parts(sought, (flag for step in steps for flag in step.flags))
            folders = [finder.python_headers, *cuda.include_folders, lent]
            runner = runner._replace(include_folders=folders, libraries=cuda.libraries)
            if not (missing := runner.missing(files)):
                return runner
            amount = f"{len(missing)} of {count(len(files), 'file')}"
            say(f"Compiling {amount} with {runner.toolchain}. Log: {runner.build_folder.log}")
            try:
                if self._spread:
                    self._spread(runner, missing, memory)
                else:
                    runner.compile(missing, self._workshop.jobs(memory))
                return runner
            except BuildError as error:
                # NVIDIA packages some headers apart from nvcc. They are installed only once a compile has missed them.
                header = _MISSING_HEADER.search(error.cause)
                if not header or not is_cuda_header(header[1]) or header[1] in sought:
                    raise
                sought.add(header[1])

    def _publish(self, manifest: Manifest, captured: Captured) -> Record:
        files = files_of(captured, manifest, self._environment)
        listing = listing_of((name, content_of(file.data), file.is_executable) for name, file in files.items())
        artifact = self._workshop.signed(manifest._replace(files={manifest.main_file: content_of(listing)}))
        return self._workshop.publish(artifact, pack_whole(artifact, files, listing, self._workshop.folder.scratch()))


def _require_code(captured: Captured, gpus: Sequence[Arch], source_files: Sequence[str]) -> None:
    """Some packages leave their binaries out in silence, if they miss something that they look for."""
    if not captured.binaries:
        raise BuildError(
            "its setup.py compiles nothing.", fix="Install it as it is, or give the variables that it needs."
        )
    has_kernels = any(Path(name).suffix == ".cu" for name in source_files)
    if gpus and has_kernels and not any(step.tool == "nvcc" for step in captured.steps):
        fix = "Give the variable that it asks for, as in --package 'FORCE_CUDA=1 SPEC', or use --accelerator cpu."
        raise BuildError("it has CUDA sources, but its setup.py compiles none of them.", fix=fix)
