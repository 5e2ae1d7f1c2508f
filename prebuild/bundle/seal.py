"""Checking a bundle's installer, which no manifest covers: its script, dsprebuild, its requirements and pip."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from ..errors import CorruptError, UntrustedError
from ..load.store import content_of
from ..model import trust
from .label import FOLDER, LABEL, SCRIPT, Label

_MAKE_AGAIN = "Make the bundle again, with DSPREBUILD_SIGNING_KEY set to a trusted key."


def require_sealed(bundle: Path, trusted_keys: Collection[bytes]) -> None:
    """With trusted keys, raise unless one of them has signed the label, and the files are just those of the label."""
    if not trusted_keys or not any((bundle / name).exists() for name in (SCRIPT, FOLDER)):
        return  # A plain cache has no installer.
    if not (bundle / FOLDER / LABEL).is_file():
        raise CorruptError(f"{bundle} has an installer, but no {FOLDER}/{LABEL} that vouches for it.", fix=_MAKE_AGAIN)
    label = Label.read(bundle)
    if reason := trust.distrust(label.signed, trusted_keys):
        raise UntrustedError(f"The installer of the bundle in {bundle} is refused: {reason}.", fix=_MAKE_AGAIN)
    signed = {bundle / SCRIPT: label.script, **{bundle / FOLDER / name: each for name, each in label.wheels.items()}}
    # pip takes any package that it finds in the folder. What a file server adds there starts with a dot.
    present = set((bundle / FOLDER).glob("[!.]*")) - {bundle / FOLDER / LABEL}
    for file in sorted({*signed, *present}):
        if not file.is_file() or content_of(file).sha256 != signed.get(file):
            raise CorruptError(f"{file} is not as it was when the bundle was signed.", fix=_MAKE_AGAIN)
