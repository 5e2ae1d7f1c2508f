"""A bundle's own files. Its label, `bundle.json`, says what it was made for, and `scripts/install.py` reads it too."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ..model import document, trust

SCRIPT = "install.py"
FOLDER = "bundle"  # It holds the label and the wheels that no cache has.
LABEL = "bundle.json"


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

    @property
    def signed(self) -> trust.Signed:
        """A signature covers all the other fields."""
        fields = self._replace(signatures=None)._asdict()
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
