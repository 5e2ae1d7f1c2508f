"""A bundle's own files. Its label, `bundle.json`, says what it was made for, and `scripts/install.py` reads it too."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import CorruptError, UntrustedError
from ..model import document, trust
from ..node.hashing import content_of

SCRIPT = "install.py"
FOLDER = "bundle"  # It holds the label and the wheels that no cache has.
LABEL = "bundle.json"
_MAKE_AGAIN = "Make the bundle again, with DSPREBUILD_SIGNING_KEY set to a trusted key."


class Label(NamedTuple):
    python: str  # such as 3.8
    machine: str
    accelerator: str
    ops: list[str]
    source: str  # the cache that it was copied from, with no credentials
    destination: str  # its own folder, as it was named outside
    wheels: dict[str, str]  # the SHA-256 of dsprebuild's wheel, its requirements' and pip's, by file name
    script: str = ""  # the SHA-256 of the script
    signatures: object = None
    packages: Sequence[str] = ()  # the ids of the packages' wheels

    @property
    def signed(self) -> trust.Signed:
        """A signature covers all the other fields. A label with no packages is signed without that field."""
        fields = self._replace(signatures=None)._asdict()
        if not self.packages:
            del fields["packages"]
        return trust.Signed.of(b"dsprebuild bundle 1\n" + document.canonical(fields), self.signatures)

    def dump(self) -> bytes:
        return document.dump(**self._asdict())

    @classmethod
    def read(cls, bundle: Path) -> Label:
        file = bundle / FOLDER / LABEL
        with document.reading(file.read_bytes(), file) as fields:
            return cls(**{name: fields[name] for name in cls._fields if name in fields})


def pip_in(folder: Path, python: str) -> tuple[str, ...]:
    """Return the command that runs the pip wheel in this folder. A bundle has one, since uv's environments lack pip."""
    return python, str(next(folder.glob("pip-*.whl")) / "pip")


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
