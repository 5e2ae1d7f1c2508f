"""Key files. Each key is one line: its kind with the format's version, then the key in base64."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from ..errors import DiskError, UsageError
from ..model.trust import public_key_of
from .textfile import read_text

_PRIVATE = "dsprebuild-private-key-1"
_PUBLIC = "dsprebuild-public-key-1"
_KEY_BYTES = 32


def generate_keys(path: Path) -> bytes:
    """Write a new private key to `path` and its public key to `path.pub`, and return the public key."""
    private = os.urandom(_KEY_BYTES)
    public = public_key_of(private)
    files = [(path, _PRIVATE, private, 0o600), (Path(f"{path}.pub"), _PUBLIC, public, 0o644)]
    for file, *_ in files:
        if os.path.lexists(file):
            raise UsageError(f"{file} exists, and a key is never overwritten.", fix="Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:  # Half a pair would be useless, and would bar the next attempt.
            for file, kind, key, mode in files:
                with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as stream:
                    undo.callback(file.unlink)
                    os.fchmod(stream.fileno(), mode)  # Every job must be able to read the public key.
                    stream.write(f"{kind} {base64.b64encode(key).decode()}\n")
                    stream.flush()
                    os.fsync(stream.fileno())
            undo.pop_all()
    except OSError as error:
        fix = "No key was made. Free some space there, or choose another folder."
        raise DiskError(f"Cannot write the key {path}: {error.strerror}.", fix=fix) from None
    return public


def public_key_line(key: bytes) -> str:
    return f"{_PUBLIC} {base64.b64encode(key).decode()}"


def dump_trusted_keys(keys: Iterable[bytes]) -> bytes:
    return "".join(f"{public_key_line(key)}\n" for key in sorted(keys)).encode()


def read_signing_key(path: Path) -> bytes:
    return _read(path, _PRIVATE, "signing_key takes the file without .pub")[0]


def read_trusted_keys(paths: Iterable[Path]) -> list[bytes]:
    """A file may hold several keys, one a line."""
    return [key for path in paths for key in _read(path, _PUBLIC, "trusted_keys takes the .pub files")]


def _read(path: Path, kind: str, fix: str) -> list[bytes]:
    lines = [line.split() for line in read_text(path).splitlines()]
    try:
        keys = [
            base64.b64decode(words[1], validate=True) if words[0].lower() == kind else b""
            for words in lines
            if words and not words[0].startswith("#")
        ]
    except (IndexError, ValueError):
        keys = []
    if not keys or any(len(key) != _KEY_BYTES for key in keys):
        raise UsageError(f"{path} is not a {kind} file.", fix=f"{fix} that `dsprebuild keygen` writes.")
    return keys
