"""Finding the wheel of a package that compiles in its `setup.py`, and judging those that are installed."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ..accelerators.arch import Arch, format_archs
from ..errors import CorruptError, NewerFormatError, UnreachableError, UsageError
from ..load.store import LocalArtifact
from ..model import document
from ..model.manifest import MANIFEST_FILE, Artifact
from ..model.package import FORMS, GPUS, PACKAGES, SOURCE, Spec, name_of, op_of
from ..model.request import BuildRequest
from ..model.revocation import is_revoked
from ..model.selection import OpRequest, select, standing
from ..model.wheel import Record
from ..node.environment import Environment
from ..node.facts import Node
from ..node.hashing import content_of
from ..providers.package.known import known
from ..versions import parse_version
from .resolver import Resolver

DRIVER_LIBRARY = "libcuda.so.1"
_LEFTOVERS = re.compile(r"dist|\.eggs|build/(lib|temp|bdist)(\..*)?|(.*/)?(__pycache__|[^/]+\.egg-info)")


def published_packages(resolver: Resolver, name: str = "") -> list[Record]:
    """Return the cache's builds of one package, or of all, for this environment."""
    ops = [op_of(name)] if name else resolver.cache.ops(resolver.environment.stack(PACKAGES.name).key)
    return [record for op in ops for record in resolver.unrevoked(op, resolver.index(op))]


def find_package(resolver: Resolver, spec: Spec, request: BuildRequest, digest: str = "") -> Record | str:
    """Return the wheel that serves all of the request's hardware or, if it names none, this node. Or say why none."""
    digest = digest or digest_at(spec)
    fitting, reason = [], f"{resolver.cache} has no build of it for {resolver.environment.stack(PACKAGES.name)}"
    for record in published_packages(resolver, spec.name):
        if not spec.names(record.artifact.manifest, digest):
            continue
        if misfit := why_misfit(record.artifact, resolver.node, request):
            reason = misfit
        else:
            fitting.append(record)
    return max(fitting, key=lambda record: _merit(record, fitting)) if fitting else reason


def next_generation(resolver: Resolver, name: str) -> int:
    """Return the number of a package's next build. It follows those of all earlier builds, revoked or not."""
    revoked = [each.partition("-")[2] for each in resolver.revoked(op_of(name))]
    published = [each.artifact.manifest.provenance.generation for each in published_packages(resolver, name)]
    return max([*published, *map(int, filter(None, revoked))], default=-1) + 1


def source_of(artifact: Artifact) -> str:
    """Return the digest of the source that a package was built from."""
    return artifact.manifest.identity.inputs.get(SOURCE, "")


def why_misfit(artifact: Artifact, node: Node, request: BuildRequest) -> str:
    """Return why a wheel does not serve a request, or nothing.

    A `setup.py` may choose its code by the GPU that it sees, so a GPU that merely runs the wheel's code is not served.
    """
    built_for = gpus_of(artifact)
    wanted = known(name_of(artifact.op)).supported(request.archs or node.gpus) or request.archs or node.gpus
    if built_for and (lacking := [arch for arch in wanted if not _is_among(arch, built_for)]):
        return f"it was built for GPU {format_archs(built_for)}, and not for {format_archs(lacking)}"
    return _why_rejected(
        artifact, node.for_hardware(tuple(wanted), min(request.cpu_levels, default=None)), request.accelerator
    )


def _why_rejected(artifact: Artifact, node: Node, accelerator: str) -> str:
    """A package is installed where no GPU is, for nodes that have one, so the driver's library counts as there."""
    needs = artifact.manifest.requirements
    needs = needs._replace(libraries=tuple(name for name in needs.libraries if name != DRIVER_LIBRARY))
    judged = artifact._replace(manifest=artifact.manifest._replace(requirements=needs))
    rejections = select(OpRequest(artifact.op, accelerator), node, [judged]).rejections
    return rejections[0].reason if rejections else ""


def _is_among(arch: Arch, built_for: Collection[Arch]) -> bool:
    return any(arch.gpu == each.gpu and arch.suffix in ("", each.suffix) and arch.ptx <= each.ptx for each in built_for)


def _merit(record: Record, rivals: Collection[Record]) -> tuple[object, ...]:
    """The index's release comes before a fork, then the newest release, the source built last, and the most GPUs."""
    manifest = record.artifact.manifest
    spec, version = Spec.of(manifest), manifest.provenance.version
    origin = bool(spec.name), not spec.variables
    alike = [each.artifact for each in rivals if source_of(each.artifact) == source_of(record.artifact)]
    latest = max(each.manifest.provenance.generation for each in alike)
    return origin, parse_version(version), version, latest, len(gpus_of(record.artifact)), standing(record.artifact)


def gpus_of(artifact: Artifact) -> list[Arch]:
    """Return the GPUs that a package was built for. Its code may be for older archs, which run there."""
    found = re.findall(r"(\d\d?)\.(\d)([af]?)(\+PTX)?", artifact.manifest.identity.inputs.get(GPUS, ""))
    return [Arch(int(major), int(minor), suffix, bool(ptx)) for major, minor, suffix, ptx in found]


def installed_packages(environment: Environment) -> Iterator[LocalArtifact]:
    """Yield the packages in an environment that dsprebuild has built, for whichever torch."""
    newest = environment.stack(PACKAGES.name).format.number
    for file in environment.package_folders(f"*.dist-info/dsprebuild/{MANIFEST_FILE}"):
        with suppress(OSError, CorruptError, NewerFormatError), document.reading(
            file.read_bytes(), file, newest
        ) as fields:
            yield LocalArtifact(Artifact.parse(fields), file.parent, "installed wheel")


def why_unfit(resolver: Resolver, artifact: Artifact) -> str:
    """Return why an installed package would fail or must not be used on the resolver's node, or nothing."""
    gpus = known(name_of(artifact.op)).supported(resolver.node.gpus)
    node = resolver.node.for_hardware(tuple(gpus), resolver.node.cpu_level)
    if reason := _why_rejected(artifact, node, artifact.manifest.identity.accelerator):
        return reason
    with suppress(UnreachableError):  # A job that uses it needs no cache either.
        return "it was revoked" if is_revoked(artifact, resolver.revoked(artifact.op)) else ""
    return ""


def is_leftover(path: Path, source: Path) -> bool:
    """Tell whether a path in a source's folder is an environment, or was left by an earlier build."""
    return bool(_LEFTOVERS.fullmatch(str(path.relative_to(source)))) or os.path.exists(path / "pyvenv.cfg")


def files_in(source: Path) -> list[str]:
    """Return the paths of a source's files. Links are followed, as they are when the folder is copied."""
    files = []
    for parent, folders, names in os.walk(source, followlinks=True):
        folders[:] = [name for name in folders if name != ".git" and not is_leftover(Path(parent, name), source)]
        files += [Path(parent, name) for name in names if name != ".git"]
    return sorted(str(file.relative_to(source)) for file in files if file.is_file())


def digest_at(spec: Spec) -> str:
    """Return the digest of a spec's folder or archive, if it is here. A site's builder may be alone in having it."""
    return digest_of(spec.path) if spec.path and os.access(spec.path, os.R_OK) else ""


def digest_of(source: Path) -> str:
    """Return the SHA-256 of an archive, or one of a folder's names and files."""
    try:
        if not source.is_dir():
            return content_of(source).sha256
        return document.fingerprint({name: content_of(source / name).sha256 for name in files_in(source)}, 64)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.", fix=FORMS) from None
