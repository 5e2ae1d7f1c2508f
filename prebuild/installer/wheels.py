"""The op wheels that go into an environment, and those that have to come out."""

from __future__ import annotations

from pathlib import Path

from ..cache.contents import check_wheel
from ..cache.reader import Cache
from ..load.local import LocalOps
from ..messages import say
from ..model.manifest import Artifact
from ..model.revocation import is_revoked
from ..model.selection import OpRequest, fits_environment
from ..model.wheel import Record
from ..node.environment import Environment
from ..resolver.resolver import FAULTS_OF_ONE_OP, Resolver


def download_checked(cache: Cache, record: Record, folder: Path) -> Path:
    """Download a wheel and check it, since an installer checks no signature and takes whatever a wheel holds."""
    cache.download(record.wheel, file := folder / record.wheel.filename)
    check_wheel(file, record)
    return file


def installed_artifacts(environment: Environment) -> list[Artifact]:
    local = LocalOps(environment)
    return [each.artifact for op in sorted(local.names()) for each in local.artifacts(op)]


def unwanted_projects(resolver: Resolver) -> list[str]:
    """Return the installed op wheels that are for other versions, wrong or revoked."""

    def is_wanted(artifact: Artifact) -> bool:
        request = OpRequest(artifact.op, artifact.manifest.identity.accelerator)
        return fits_environment(request, resolver.node, artifact.manifest) and not _is_revoked(artifact, resolver.cache)

    return sorted(
        {artifact.project for artifact in installed_artifacts(resolver.environment) if not is_wanted(artifact)}
    )


def _is_revoked(artifact: Artifact, cache: Cache) -> bool:
    try:
        return is_revoked(artifact, cache.index(artifact.stack.key, artifact.op).barred)
    except FAULTS_OF_ONE_OP as error:
        say(f"Warning: keeping {artifact}, although it may have been revoked. {error}")
        return False
