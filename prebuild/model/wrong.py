"""The builds of earlier releases that may compute wrongly. They are listed, verified and copied, but never loaded."""

from __future__ import annotations

from .defects import lacking_mends
from .manifest import Manifest


def why_wrong(manifest: Manifest) -> str | None:
    """Return why no node may load this build, or None."""
    identity = manifest.identity
    if identity.stack.provider == "extension" and not identity.inputs:
        return "dsprebuild 0.2.0 recorded it, and may have compiled it otherwise than torch does"
    if spoiling := [defect.name for defect in lacking_mends(manifest) if defect.is_ordinary]:
        return f"an earlier dsprebuild built it with a defect of DeepSpeed's that gives wrong steps ({spoiling[0]})"
    return None


def verdict_on(manifest: Manifest) -> str:
    """Return what a build has passed, and what is known against it."""
    notes = [f"lacks a mend: {defect.name}" for defect in lacking_mends(manifest)]
    return "; ".join([manifest.provenance.proof, *notes, *(["never loaded"] if why_wrong(manifest) else [])])
