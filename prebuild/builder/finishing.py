"""A linked binary is finished here: it is audited, checked, signed, packed into a wheel and published."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..backports import zip_strict
from ..cache.contents import unpack
from ..cache.index import OpIndex
from ..errors import BuildError, DsprebuildError
from ..messages import say
from ..model.defects import checks_for
from ..model.manifest import MANIFEST_FILE, Artifact, Manifest, Provenance, Requirements
from ..model.revocation import is_revoked, revoked_generation
from ..model.selection import OpRequest, select
from ..model.wheel import Record
from ..node.hashing import content_of
from ..providers.base import Provider
from .audit import audit, read_binary
from .checks import BuiltOp, check
from .dependencies import Dependencies
from .packing import add_licence, pack_artifact
from .plan import Build, Failure, Outcome
from .toolchain import Toolchain
from .workshop import Workshop


class Linked(NamedTuple):
    build: Build
    binary: Path
    dependencies: Dependencies
    toolchain: Toolchain


class Finisher:
    """It adds each op that it publishes to `outcome`, and each failure."""

    def __init__(self, workshop: Workshop, provider: Provider, outcome: Outcome) -> None:
        self._workshop, self._provider, self._outcome = workshop, provider, outcome
        self._reused: set[Path] = set()

    def audit(self, linked: Linked) -> BuiltOp | None:
        """Gather a binary and the libraries that travel with it in a new folder, unless the audit refuses it."""
        build, binary, dependencies, toolchain = linked
        folder = self._workshop.folder.fresh_folder()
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
            needs = audit(file, companions, build.archs, build.recipe.cpu_level, nvcc, self._workshop.host, **options)
        except BuildError as error:
            self._outcome.failures.append(Failure(build.op, build.hardware, f"it failed its audit: {error}"))
            return None
        built = self._describe(build, folder, needs, str(toolchain.compiler), str(toolkit or ""))
        return built._replace(spare_libraries=list(dependencies.libraries.values()))

    def reuse(self, build: Build, record: Record) -> BuiltOp:
        """A reused binary keeps its generation, so that a revocation of it also bars the new artifact."""
        old = record.artifact.manifest
        self._reused.add(folder := self._unpacked(record))
        build = build._replace(generation=old.provenance.generation)
        return self._describe(build, folder, old.requirements, old.provenance.compiler, old.provenance.nvcc)

    def finish(self, built: Sequence[BuiltOp]) -> None:
        """Check and publish the ops. Prerequisites go first, because an op is checked together with them."""
        self._finish([each for each in built if not each.manifest.loads_first])
        self._finish([each for each in built if each.manifest.loads_first])

    def _finish(self, built: Sequence[BuiltOp]) -> None:
        ready, proven = [], []
        for each in built:
            try:
                binaries = [self._published_binary(op, each.manifest) for op in each.manifest.loads_first]
                ready.append(each._replace(loads_first=binaries))
            except BuildError as error:
                self._fail(each.manifest, str(error))
        for each, verdict in zip_strict(ready, check(self._workshop.host, ready, self._workshop.conda)):
            if verdict.error:
                self._fail(each.manifest, f"it failed its check: {verdict.error}")
                continue
            provenance = each.manifest.provenance._replace(checks=(*each.manifest.provenance.checks, *verdict.passed))
            proven.append(each._replace(manifest=each.manifest._replace(provenance=provenance)))
        with ThreadPoolExecutor(self._workshop.jobs()) as pool:
            for artifact, wheel in pool.map(self._pack, proven):
                self._outcome.published.append(self._workshop.publish(artifact, wheel))

    def _fail(self, manifest: Manifest, reason: str) -> None:
        self._outcome.failures.append(Failure(manifest.identity.op, manifest.requirements.hardware, reason))

    def _describe(self, build: Build, folder: Path, requirements: Requirements, compiler: str, nvcc: str) -> BuiltOp:
        """Write the manifest for `folder`, which must hold an audited binary, what goes with it, and nothing else."""
        recipe, provider = build.recipe, self._provider
        provenance = Provenance(
            version=provider.version,
            recipe=build.recipe_digest,
            compiler=compiler,
            nvcc=nvcc,
            flags={"cxx": [*recipe.cxx_flags], "nvcc": [*recipe.nvcc_flags], "link": [*recipe.link_flags]},
            checks=("audited", *checks_for(build.identity, provider.version, recipe.mends, provider.root)),
            mixed=build.mixed,
            generation=build.generation,
        )
        files = {file.name: content_of(file) for file in sorted(folder.iterdir())}
        # A launcher's name covers its sources, and a node that only fetches it has no way to find them.
        has_own_inputs = provider.job or not provider.kind.is_recorded(build.op)
        identity = build.identity if has_own_inputs else build.identity._replace(inputs={})
        return BuiltOp(Manifest(identity, requirements, provenance, files, recipe.loads_first), folder)

    def _published_binary(self, op: str, user: Manifest) -> Path:
        index = self._index(op)
        artifact = select(OpRequest(op, user.identity.accelerator), self._workshop.host, index.artifacts).choice
        if not artifact:
            raise BuildError(f"it loads {op} first, and there is no artifact of that op to check it with")
        return self._unpacked(index.record_of(artifact)) / artifact.manifest.main_file

    def _unpacked(self, record: Record) -> Path:
        """Download a published artifact, and return a new folder that holds its files."""
        folder = self._workshop.folder.fresh_folder()
        wheel = folder.with_suffix(".whl")
        self._workshop.cache.download(record.wheel, wheel)
        unpack(wheel, record.artifact, folder)
        (folder / MANIFEST_FILE).unlink()
        return folder

    def _pack(self, built: BuiltOp) -> tuple[Artifact, Path]:
        artifact = (self._workshop.signed if built.folder in self._reused else self._sealed)(built.manifest)
        return artifact, pack_artifact(artifact, built.folder, self._workshop.folder.scratch("wheels"))

    def _sealed(self, manifest: Manifest) -> Artifact:
        """Sign a new compile's manifest, in a generation that no revocation reaches."""
        op, artifact = manifest.identity.op, self._workshop.signed(manifest)
        revoked = set(self._index(op).barred)
        with suppress(DsprebuildError):  # An upstream cache's fault must not cost the build.
            revoked |= self._workshop.resolver.revoked(op)
        if (last := revoked_generation(artifact, revoked)) >= 0:
            say(f"Note: the compiler wrote the same {op} as in a revoked build. If that was wrong, so is this one.")
        while is_revoked(artifact, revoked):
            later = manifest.provenance._replace(generation=max(manifest.provenance.generation, last) + 1)
            artifact = self._workshop.signed(manifest := manifest._replace(provenance=later))
        return artifact

    def _index(self, op: str) -> OpIndex:
        return self._workshop.cache.index(self._workshop.environment.key_of(op), op)
