"""The builds of earlier releases that may compute wrongly. They are listed, verified and copied, but never loaded."""

from __future__ import annotations

from .manifest import Manifest


def why_wrong(manifest: Manifest) -> str | None:
    """Return why no node may load this build, or None."""
    identity = manifest.identity
    if identity.environment.provider == "extension" and not identity.inputs:
        return "dsprebuild 0.2.0 recorded it, and may have compiled it otherwise than torch does"
    return None
