"""Reads a configuration's text as Hjson or as YAML, within limits that keep any file from stalling a command."""

from __future__ import annotations

import base64
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ....errors import UsageError, needing_extra
from ....settings.textfile import read_text

with needing_extra("build", "--from-config"):
    import hjson
    import yaml  # type: ignore[import-untyped]

_MAX_LINE = 32_768  # Hjson's time grows with the square of a line's length.
_MAX_YAML_CHARACTERS = 262_144
_MAX_YAML_DEPTH = 64
_MAX_YAML_VALUES = 100_000  # An alias counts as all the values that it stands for.


class Document(NamedTuple):
    source: str  # It is a file's name, or the text itself in base64.
    table: dict[str, Any]  # It is empty if the file holds anything but keys and their values.
    is_yaml: bool = False

    def __str__(self) -> str:
        return self.source[:200]


def read_source(source: str) -> str:
    """Return the text of a file, or text in base64 as DeepSpeed takes it."""
    return _decoded(source) or read_text(Path(source))


def parse_document(source: str, text: str) -> Document:
    """Parse a text as YAML or as Hjson. The file's name decides which, or else its braces do."""
    suffix = Path(source).suffix.lower()
    is_yaml = suffix in (".yaml", ".yml") or (suffix not in (".json", ".hjson") and "{" not in text)
    content = _yaml(text, source[:200]) if is_yaml else _hjson(text, source[:200])
    return Document(source, content if isinstance(content, dict) else {}, is_yaml)


def read_document(source: str) -> Document:
    return parse_document(source, read_source(source))


def _decoded(source: str) -> str | None:
    if not os.path.exists(source):
        with suppress(ValueError):
            text = base64.urlsafe_b64decode(source).decode()
            return text if text.lstrip().startswith("{") else None
    return None


def _hjson(text: str, name: str) -> object:
    if max(map(len, text.split("\n"))) > _MAX_LINE:
        raise UsageError(
            f"{name} has a line of over {_MAX_LINE:,} characters.",
            fix="Put each key on a line of its own; `python -m json.tool` does that.",
        )
    try:
        return hjson.loads(text, object_pairs_hook=_unique)
    except RecursionError:
        raise UsageError(f"{name} is nested too deeply to be a configuration.", fix="Is it the right file?") from None
    except (ValueError, IndexError, OverflowError) as error:
        raise UsageError(
            f"DeepSpeed could not read {name}: {error}.",
            fix="Correct the file or, if it is YAML, end its name in .yaml.",
        ) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key that is there twice, as DeepSpeed does."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key[:64]!r} is there twice")
        table[key] = value
    return table


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Trainers define tags of their own, such as `!include`. Nothing of them runs: the value is the tag's name."""


_Loader.add_multi_constructor("", lambda loader, tag, node: f"<{tag}>")


def _yaml(text: str, name: str) -> object:
    try:
        if excess := _yaml_excess(text):
            raise UsageError(f"{name} has {excess}.", fix="Give the DeepSpeed configuration alone, or use --ops.")
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # PyYAML raises those for a bad `!!int`.
        if text.lstrip().startswith(("{", "/")):
            with suppress(UsageError):
                return _hjson(text, name)  # DeepSpeed reads Hjson whatever the file is called.
        mark = getattr(error, "problem_mark", None)
        reason = " ".join(str(getattr(error, "problem", error)).split())[:200]
        place = f"{name}, line {mark.line + 1}," if mark else name
        raise UsageError(f"{place} is not valid YAML: {reason}.", fix="Correct the file.") from None


def _yaml_excess(text: str) -> str:
    """Return the limit that a text exceeds. It is measured before loading, where merged aliases would multiply."""
    if len(text) > _MAX_YAML_CHARACTERS:
        return f"over {_MAX_YAML_CHARACTERS:,} characters"
    total = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []  # Each is a collection's anchor, and the total before it began.
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            sizes[event.anchor] = _MAX_YAML_VALUES  # An alias inside its own collection stands for endless values.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = total - before
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else isinstance(event, yaml.NodeEvent)
        if len(unclosed) > _MAX_YAML_DEPTH:
            return f"over {_MAX_YAML_DEPTH} levels of nesting"
        if total > _MAX_YAML_VALUES:
            return f"over {_MAX_YAML_VALUES:,} values, counting those that its aliases repeat"
    return ""
