"""Files that people write by hand, read however their editor saved them."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..text import suggestion

VERSION = 1

# tomllib's memory grows with the square of a dotted key's length.
_MAX_KEY_PARTS = 32
_DEEP_KEY = rf"""\.(?:[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*\.){{{_MAX_KEY_PARTS - 1}}}"""


def read_text(path: Path, max_mib: int = 1) -> str:
    """Read UTF-8 or UTF-16, with or without a byte order mark, and with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(max_mib * 2**20 + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", fix="Check the path and its rights.") from None
    if len(data) > max_mib * 2**20:
        raise UsageError(f"{path} is larger than the limit of {max_mib} MiB.", fix="Is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text.", fix="Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, max_mib: int = 1) -> dict[str, Any]:
    """Read a TOML file, and check and remove its `version` key."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = read_text(path, max_mib)
    if text.count(".") >= _MAX_KEY_PARTS and re.search(_DEEP_KEY, text):
        raise UsageError(f"{path} has a key of over {_MAX_KEY_PARTS} parts.", fix="No key needs more than three.")
    try:
        table: dict[str, Any] = tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.", fix="No value needs more than three levels.") from None
    except ValueError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}.", fix='Lines look like `name = "text"`, with the quotes.'
        ) from None
    for key in [key for key in table if key.lower() == "version"]:
        if str(version := table.pop(key)) != str(VERSION):
            raise UsageError(
                f"{path} has version {version!r}, and this dsprebuild reads version {VERSION}.",
                fix="Correct the number, or upgrade dsprebuild.",
            )
    return table


def our_spelling(key: str) -> str:
    return key.lower().replace("-", "_")


def known_keys(table: dict[str, Any], valid: Collection[str], where: str) -> dict[str, Any]:
    """Return `table` with its keys in our spelling: lower case, with underscores. Any other key is an error."""
    result: dict[str, Any] = {}
    for key, value in table.items():
        name = our_spelling(key)
        if name not in valid:
            raise UsageError(f"{where}: unknown key {key[:64]!r}.", fix=suggestion(name, valid))
        if name in result:
            raise UsageError(f"{where}: {name!r} is set twice.", fix="Remove one.")
        result[name] = value
    return result
