"""Changing a configuration file without losing what people wrote in it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import tomlkit

from ..errors import DiskError
from ..files import draft_beside, make_public_folder, replacing
from . import PARSERS, merge_settings, read_config_file, values
from .textfile import VERSION, our_spelling, read_text

_HEADER = f"# Settings of dsprebuild. A flag or a DSPREBUILD_* variable overrides them.\nversion = {VERSION}\n"


def write_settings(file: Path, flags: Mapping[str, object]) -> None:
    """Set these in `file`, and keep all else that it says."""
    text = _HEADER
    if os.path.exists(file):
        read_config_file(file)  # A file that is no configuration is refused, and left alone.
        text = read_text(file).rstrip("\n") + "\n"
    table, checked = tomlkit.parse(text), merge_settings(flags, {}, [])
    keys = {our_spelling(key): key for key in table}
    for name, given in flags.items():
        value = _for_each_node(str(given)) if PARSERS[name] is values.node_path else getattr(checked, name)
        table[keys.get(name, name)] = list(map(str, value)) if isinstance(value, tuple) else str(value)
    try:
        _save(file.resolve(), table.as_string())
    except OSError as error:
        raise DiskError(
            f"Cannot write {file}: {error.strerror}.",
            fix="For an environment that is not yours, use --file ~/.config/dsprebuild/config.toml.",
        ) from None


def _save(file: Path, text: str) -> None:
    """Every job must be able to read a new file, and an old one keeps its owner and its rights."""
    make_public_folder(file.parent)
    old = file.stat() if file.exists() else None
    with replacing(file, draft_beside(file), old.st_mode if old else 0o644) as draft:
        draft.write(text.encode())
        if old:
            with suppress(PermissionError):
                os.fchown(draft.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)


def _for_each_node(given: str) -> str:
    """Return an absolute path, but with `{node}` and `$VARIABLES` left for each node and user to fill in."""
    given = given.strip()
    return given if given.startswith("$") else os.path.abspath(os.path.expanduser(given))
