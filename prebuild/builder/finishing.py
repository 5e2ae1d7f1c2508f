"""An audited binary is finished here: it is checked, signed, packed into a wheel and published."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..backports import zip_strict
from ..cache.contents import unpack
from ..cache.publisher import Publisher, describe_wheel
from ..cache.reader import Cache
from ..errors import BuildError, DsprebuildError
from ..load.store import content_of
from ..messages import say
from ..model import trust
from ..model.defects import checks_for
from ..model.manifest import MANIFEST_FILE, Artifact, Manifest, Provenance, Requirements
from ..model.revocation import is_revoked, revoked_generation
from ..model.selection import OpRequest, select
from ..model.wheel import Record
from ..node.facts import Node
from ..providers.base import Provider
from .build_folder import BuildFolder
from .checks import BuiltOp, check
from .packing import pack_artifact
from .plan import Build, Failure
from .toolchain.conda import Conda


@dataclass
class Finisher:
    provider: Provider
    host: Node
    cache: Cache
    build_folder: BuildFolder
    signing_key: bytes | None
    jobs: int
    revoked_anywhere: Callable[[str], set[str]]  # what the upstream caches and this node know to be revoked of an op
    conda: Conda | None = None
    published: list[Record] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    _reused: set[Path] = field(default_factory=set)

    def reuse(self, build: Build, record: Record) -> BuiltOp:
        """A reused binary keeps its generation, so that a revocation of it also bars the new artifact."""
        old = record.artifact.manifest
        self._reused.add(folder := self._unpacked(record))
        build = build._replace(generation=old.provenance.generation)
        return self.describe(build, folder, old.requirements, old.provenance.compiler, old.provenance.nvcc)

    def _unpacked(self, record: Record) -> Path:
        """Download a published artifact, and return a new folder that holds its files."""
        folder = self.build_folder.fresh_folder()
        wheel = folder.with_suffix(".whl")
        self.cache.download(record.wheel, wheel)
        unpack(wheel, record.artifact, folder)
        (folder / MANIFEST_FILE).unlink()
        return folder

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
        for each, verdict in zip_strict(ready, check(self.host, ready, self.conda)):
            if verdict.error:
                self._fail(each.manifest, f"it failed its check: {verdict.error}")
                continue
            provenance = each.manifest.provenance._replace(checks=(*each.manifest.provenance.checks, *verdict.passed))
            proven.append(each._replace(manifest=each.manifest._replace(provenance=provenance)))
        with ThreadPoolExecutor(self.jobs) as pool:
            for record, file in pool.map(self._pack, proven):
                Publisher(self.cache).publish(record, file)
                self.published.append(record)

    def _fail(self, manifest: Manifest, reason: str) -> None:
        self.failures.append(Failure(manifest.identity.op, manifest.requirements.hardware, reason))

    def describe(self, build: Build, folder: Path, requirements: Requirements, compiler: str, nvcc: str) -> BuiltOp:
        """Write the manifest for `folder`, which must hold an audited binary, what goes with it, and nothing else."""
        recipe, provider = build.recipe, self.provider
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
        index = self.cache.index(self.host.environment.key_of(op), op)
        artifact = select(OpRequest(op, user.identity.accelerator), self.host, index.artifacts).choice
        if not artifact:
            raise BuildError(f"it loads {op} first, and there is no artifact of that op to check it with")
        return self._unpacked(index.record_of(artifact)) / artifact.manifest.binary

    def _pack(self, built: BuiltOp) -> tuple[Record, Path]:
        artifact = self._signed(built.manifest) if built.folder in self._reused else self._sealed(built.manifest)
        file = pack_artifact(artifact, built.folder, self.build_folder.scratch("wheels"))
        return Record(artifact, describe_wheel(file)), file

    def _sealed(self, manifest: Manifest) -> Artifact:
        """Sign a new compile's manifest, in a generation that no revocation reaches."""
        op, artifact = manifest.identity.op, self._signed(manifest)
        revoked = set(self.cache.index(self.host.environment.key_of(op), op).barred)
        with suppress(DsprebuildError):  # An upstream cache's fault must not cost the build.
            revoked |= self.revoked_anywhere(op)
        if (last := revoked_generation(artifact, revoked)) >= 0:
            say(f"Note: the compiler wrote the same {op} as in a revoked build. If that was wrong, so is this one.")
        while is_revoked(artifact, revoked):
            later = manifest.provenance._replace(generation=max(manifest.provenance.generation, last) + 1)
            artifact = self._signed(manifest := manifest._replace(provenance=later))
        return artifact

    def _signed(self, manifest: Manifest) -> Artifact:
        artifact = Artifact.of(manifest)
        return trust.sign(artifact, self.signing_key) if self.signing_key else artifact
