"""What a revocation withdraws: an id, and that binary under every other id.

Both are kept as names in one set. A binary's name is a digest of its bytes and requirements, with the generation of
the revoked build. Signing, copying and reusing a binary keep its generation. Only a new compile raises it, so `build`
can replace a revoked artifact even if the compiler writes the same bytes again.
"""

from __future__ import annotations

from collections.abc import Collection

from .document import fingerprint
from .manifest import Artifact

ID_PATTERN = r"[0-9a-f]{20}"
NAME_PATTERN = rf"{ID_PATTERN}(-[0-9]{{1,30}})?"


def binary_name(artifact: Artifact) -> str:
    """Return the name by which a revocation of this artifact bars its binary."""
    return f"{_digest(artifact)}-{_generation(artifact)}"


def revoked_generation(artifact: Artifact, revoked: Collection[str]) -> int:
    """Return the latest generation in which this binary was revoked, or -1."""
    digest = _digest(artifact) if revoked else ""
    parts = (name.partition("-") for name in revoked)
    return max((int(number) for start, _, number in parts if start == digest and number.isdecimal()), default=-1)


def is_revoked(artifact: Artifact, revoked: Collection[str]) -> bool:
    return artifact.id in revoked or _generation(artifact) <= revoked_generation(artifact, revoked)


def ids_among(revoked: Collection[str]) -> list[str]:
    return [name for name in revoked if "-" not in name]


def _digest(artifact: Artifact) -> str:
    manifest = artifact.manifest
    return fingerprint([manifest.files[manifest.main_file].sha256, artifact.signed["requirements"]])


def _generation(artifact: Artifact) -> int:
    return max(artifact.manifest.provenance.generation, 0)
