"""One parser for each kind of setting. Each takes text or a TOML value, and the folder it is relative to."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Callable

from ..text import suggestion

Parser = Callable[[object, Path], object]
YES = ("1", "true", "yes", "on")
NO = ("0", "false", "no", "off")
NAME_KEYS = "Name the public key files, or remove the setting to accept unsigned ops."


class BadValue(ValueError):
    """What is wrong with a value. `cause` is the rest of a sentence that starts with the setting's name."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".strip())
        self.cause, self.fix = cause, fix


def text(value: object, base: Path) -> str:
    if not isinstance(value, str) or not value.strip().isprintable() or not value.strip():
        raise BadValue("must be one line of text, in quotes.")
    return value.strip()


def token(value: object, base: Path) -> str:
    secret = text(value, base)
    if not secret.isascii() or " " in secret:
        raise BadValue("must be ASCII, with no spaces.")
    return secret


def path(value: object, base: Path) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(os.path.expandvars(text(value, base)))))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def unset_variable(given: str) -> str | None:
    """Return the unset variable that a path starts with. It would turn the path into a relative one."""
    found = re.match(r"\$\{?(\w+)", given)
    return found[1] if found and found[1] not in os.environ else None


def node_path(value: object, base: Path) -> Path | None:
    """Fill in `{node}`. A path that starts with an unset variable, as $TMPDIR is outside a job, gives None."""
    if unset_variable(text(value, base)):
        return None
    return Path(str(path(value, base)).replace("{node}", node_name().replace("/", "_")))


def paths(value: object, base: Path) -> tuple[Path, ...]:
    if isinstance(value, str):
        value = [item for item in value.replace(",", ":").split(":") if item.strip()]
    if not isinstance(value, list):
        raise BadValue('must be a list of files, as in ["a.pub", "b.pub"].')
    if not value:  # An unset shell variable gives this, and it must not turn the check of signatures off.
        raise BadValue("is empty.", NAME_KEYS)
    return tuple(path(item, base) for item in value)


def location(value: object, base: Path) -> str:
    """Keep a URL as it is, and make a directory's path absolute."""
    given = text(value, base)
    if given.startswith("/") and "://" not in given:
        return str(path(given, base))
    if unset_variable(given):
        return given  # It fails only when the cache is opened, which a warm node never does.
    given = os.path.expandvars(given) if given.startswith("$") else given
    if re.match(r"(?i)(s3|https?|file):(?!//)", given):
        raise BadValue("needs two slashes after the colon, as in s3://BUCKET/PREFIX.")
    if re.fullmatch(r"(?i)(s3|https?)://(/.*)?", given):
        raise BadValue("is not a cache location.", "It needs a bucket or a host, as in s3://BUCKET/PREFIX.")
    if "://" in given:
        return given
    if re.match(r"(?i)[^/]*[:@]|(s3|https?)//", given):  # This would otherwise pass for a new folder.
        raise BadValue("looks like an address.", "Start it with https:// or s3://, or with ./ if it is a folder.")
    return str(path(given, base))


def locations(value: object, base: Path) -> tuple[str, ...]:
    """A variable separates them by commas. An empty list lets a stronger file switch off a weaker one's."""
    if isinstance(value, str):
        value = [item for item in value.split(",") if item.strip()]
    if not isinstance(value, list):
        raise BadValue('must be a list of caches, as in ["/shared/ops", "https://ops.example.org"].')
    return tuple(location(item, base) for item in value)


def switch(value: object, base: Path) -> bool:
    word = str(value).strip().lower()
    if word not in YES + NO:
        raise BadValue("must be true or false (1 or 0).")
    return word in YES


def seconds(value: object, base: Path) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = 0
    if not 0 < number <= 7 * 86400:
        raise BadValue("must be a number of seconds, above 0 and at most a week.")
    return number


def choice(*valid: str) -> Parser:
    def parse(value: object, base: Path) -> str:
        word = str(value).strip().lower()
        if word not in valid:
            raise BadValue(f"cannot be {word[:40]!r}.", suggestion(word, valid))
        return word

    return parse


def shown_channel(channel: str) -> str:
    """Hide a conda channel's token, which can be in its path as well as before its host."""
    return re.sub(r"://.*@", "://", re.sub(r"/t/[^/]+", "/t/***", channel)).partition("?")[0]
