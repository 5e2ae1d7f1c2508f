"""Building one package: get its source, capture its `setup.py`, compile, check, and publish its whole wheel."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

from ...accelerators.arch import Arch, format_archs
from ...cache.contents import listing_of
from ...cache.publisher import Publisher, describe_wheel
from ...errors import BuildError, UsageError
from ...installer.programs import Installer, find_installer
from ...load.store import content_of
from ...machines import HOST
from ...messages import say
from ...model import trust
from ...model.document import fingerprint
from ...model.manifest import Artifact, Identity, Manifest, Provenance
from ...model.package import GPUS, PACKAGES, SOURCE, VARIABLES, Spec, op_of
from ...model.recipe import Recipe
from ...model.recipe import Source as SourceFile
from ...model.request import BuildRequest
from ...model.revocation import ids_among
from ...model.toolchain import is_cuda_header, is_cuda_library
from ...model.wheel import Record
from ...node.environment import Environment
from ...node.facts import Description, Node
from ...providers.loading import Unservable
from ...providers.package.known import known
from ...providers.package.steps import Changes, Step, cpu_level_of, listed_for
from ...resolver.packages import digest_of, files_in, find_package, next_generation
from ...resolver.resolver import Resolver
from ...settings import Settings
from ...text import count
from ...versions import parse_version
from ..build import keys_of_builder
from ..build_folder import BuildFolder
from ..capacity import default_jobs
from ..dependencies import Dependencies, DependencyFinder
from ..packing import pack_whole
from ..plan import Build, Failure, Outcome, Plan
from ..toolchain import Toolchain, ToolchainChooser
from ..toolchain.conda import Conda
from ..tree import CRYPT_HEADER, lent_headers
from .capture import Captured, Setup
from .compile import Objects, Tools
from .finishing import audit_all, files_of, import_all, release_of
from .source import Source, fetch_source, setup_tools

Compile = Callable[[Tools, "Sequence[Step]", int], None]  # The last is the memory that one file may take, in bytes.
_MISSING_HEADER = re.compile(r"fatal error: (\S+): No such file")


def compile_here(jobs: int | None) -> Compile:
    def compile_files(tools: Tools, steps: Sequence[Step], memory: int) -> None:
        tools.compile(steps, jobs or default_jobs(bytes_per_job=memory))

    return compile_files


class PackageBuilder:
    def __init__(
        self,
        environment: Environment,
        spec: Spec,
        request: BuildRequest,
        settings: Settings,
        compile_files: Compile,
        installer_for: Callable[[Environment], Installer] = find_installer,
    ) -> None:
        self._environment, self._spec, self._request, self._settings = environment, spec, request, settings
        self._compile_files, self._installer_for = compile_files, installer_for
        self._signing_key, trusted = keys_of_builder(settings)
        described = Description(needs_portable=request.toolchain == "managed")
        self._resolver = Resolver(settings._replace(upstream=()), Node(environment, trusted, described))
        self._stack = environment.stack(PACKAGES.name)
        self._build_folder = BuildFolder(settings.build_dir, self._stack, spec.name or fingerprint(spec.source, 8))
        self._conda = None if request.toolchain == "system" else Conda(settings)

    def run(self, *, dry_run: bool = False) -> Outcome:
        """A dry run gets no source, and runs no `setup.py`."""
        spec, request = self._spec, self._request
        if (dry_run or not spec.can_change) and (cached := self._cached(digest_of(spec.path) if spec.path else "")):
            return cached
        recipe = Recipe(op_of(spec.name) if spec.name else str(spec), "setup.py", (), (), (), (), (), (), None)
        build = Build(recipe, self._identity(recipe.op, "", request.archs), tuple(request.archs), False, 0)
        if dry_run:
            return Outcome(Plan([], [build], []), [], [])
        if self._environment.machine != HOST:
            raise UsageError(f"{spec} can be built only on an {self._environment.machine} host.", fix="Run this there.")
        log = self._build_folder.log
        with self._build_folder.occupied():
            try:
                source = fetch_source(spec, self._environment, self._build_folder.fresh_folder())
                # A run that we waited for may have built it.
                return self._cached(source.digest) or Outcome(Plan([], [build], []), [self._build(source)], [], log)
            except (BuildError, Unservable) as error:
                failure = Failure(str(spec), build.hardware, str(error))
                return Outcome(Plan([], [build], []), [], [failure], log if log.exists() else None)

    def _cached(self, digest: str) -> Outcome | None:
        found = find_package(self._resolver, self._spec, self._request, digest)
        return Outcome(Plan([found], [], []), [], []) if isinstance(found, Record) else None

    def _identity(self, op: str, digest: str, gpus: Sequence[Arch]) -> Identity:
        inputs = {SOURCE: digest, VARIABLES: fingerprint(self._spec.variables), GPUS: format_archs(gpus)}
        return Identity(op, self._request.accelerator, "setup.py", self._stack, inputs)

    def _build(self, source: Source) -> Record:
        environment, request, folder = self._environment, self._request, self._build_folder
        chooser = ToolchainChooser(environment, request, Conda(self._settings))
        toolkit = chooser.toolkit() if request.archs else None
        toolchain, root = Toolchain(chooser.compiler(toolkit), toolkit), folder.fresh_folder().resolve()
        modules = setup_tools(source, environment, self._settings, self._installer_for)
        say(f"Running the setup.py of {self._spec} (source {source.digest[:12]}), with no network.")
        setup = Setup(self._spec, source, environment.python, modules, toolchain, root, folder.log)
        captured = setup.capture(request.archs)
        name, version = release_of(captured)
        if self._spec.name not in ("", name):
            raise BuildError(f"its setup.py makes another package, {name}.")
        gpus, names = self._gpus_for(name), files_in(source.folder)
        _require_code(captured, gpus, files_in(source.project))
        cpu_level = cpu_level_of(captured.steps, min(request.cpu_levels))
        captured = self._changed(captured, name, gpus)

        resolver = Resolver(self._settings, self._resolver.node)
        revocations = len(ids_among(resolver.revoked(op_of(name))))
        tools = self._compile(Tools(environment, toolchain, folder, root, [names, revocations]), captured.steps, name)
        say(f"Linking and checking {name} {version}.")
        objects = Objects(tools)
        for binary, link in captured.binaries.items():
            tools.link(link, objects).replace(captured.folder / binary)
        requirements = audit_all(captured, cpu_level, toolchain, self._resolver.node)
        import_all(captured, environment, tools.libraries.get("cuda"))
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
        if unlisted:
            say(
                f"Warning: {name} lists no arch for GPU {format_archs(unlisted)}, so its authors may not have tried it."
            )
        torch = parse_version(self._environment.torch_version)
        changes = Changes(tuple(gpus), unlisted, known(name).avoided, min(self._request.cpu_levels), torch)
        return captured._replace(binaries={binary: changes.applied(link) for binary, link in captured.binaries.items()})

    def _compile(self, tools: Tools, steps: Sequence[Step], name: str) -> Tools:
        """Compile all files, and return the tools with the headers and libraries that this took."""
        environment, lent = self._environment, tools.root / "lent"  # Any other place would differ in the next run.
        lent.mkdir()
        own_headers = environment.base_prefix / "include" / f"python{environment.python_version}"
        finder = DependencyFinder(environment, tools.toolchain, own_headers, self._conda)
        (lent / "crypt.h").write_bytes(CRYPT_HEADER)
        for entry in lent_headers(tools.toolchain, finder.python_headers):
            (lent / entry.name).symlink_to(entry)
        files = [step for step in steps if step.source]
        sought: set[str] = set()
        while True:
            cuda = _from_cuda(finder, steps, sought) if tools.toolchain.toolkit else Dependencies((), {}, (), ())
            folders = [finder.python_headers, *cuda.include_folders, lent]
            tools = tools._replace(include_folders=folders, libraries=cuda.libraries)
            if not (missing := tools.missing(files)):
                return tools
            amount = f"{len(missing)} of {count(len(files), 'file')}"
            say(f"Compiling {amount} with {tools.toolchain}. Log: {tools.build_folder.log}")
            try:
                self._compile_files(tools, missing, known(name).gigabytes * 2**30)
                return tools
            except BuildError as error:
                # NVIDIA packages some headers apart from nvcc. They are installed only once a compile has missed them.
                header = _MISSING_HEADER.search(error.cause)
                if not header or not is_cuda_header(header[1]) or header[1] in sought:
                    raise
                sought.add(header[1])

    def _publish(self, manifest: Manifest, captured: Captured) -> Record:
        files = files_of(captured, manifest, self._environment)
        listing = listing_of((name, content_of(file.data), file.is_executable) for name, file in files.items())
        artifact = Artifact.of(manifest._replace(files={manifest.main_file: content_of(listing)}))
        artifact = trust.sign(artifact, self._signing_key) if self._signing_key else artifact
        wheel = pack_whole(artifact, files, listing, self._build_folder.scratch())
        Publisher(self._resolver.cache).publish(record := Record(artifact, describe_wheel(wheel)), wheel)
        return record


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


def _from_cuda(finder: DependencyFinder, steps: Sequence[Step], headers: set[str]) -> Dependencies:
    """Return what the steps need of CUDA. All else is the package's own to bring."""
    linked = {flag for step in steps for flag in step.flags if flag.startswith("-l") and is_cuda_library(flag[2:])}
    source = SourceFile("", (), frozenset(headers), False)
    return finder.find(Recipe("", "", (), (), (source,), (), ("-c",), tuple(sorted(linked)), None))
