"""The JSON that we store: versioned, canonical, and checked on the way in."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

from ..errors import CorruptError, NewerFormatError, UsageError
from ..formats import Document as Document
from ..formats import canonical as canonical
from ..formats import fingerprint as fingerprint

FORMAT = 1  # of every document but a manifest, which has that of its artifact
MAX_BYTES = 32 * 2**20
RUN_VERIFY = "`dsprebuild verify` checks the whole cache."

T = TypeVar("T")
_compiled = lru_cache(maxsize=None)(re.compile)  # This is quicker to ask than the cache of `re` itself.


def dump(**fields: object) -> bytes:
    return canonical({"format": FORMAT, **fields}) + b"\n"


@contextmanager
def reading(data: bytes, origin: object, newest: int = FORMAT) -> Iterator[Document]:
    """Parse a stored document. A missing or mistyped field met inside the block counts as corruption.

    `newest` is the latest format that this release knows for the document's place.
    """
    try:
        document = json.loads(data)
        if typed(document["format"], int) > newest:
            raise NewerFormatError(
                f"{origin} has format {document['format']}, and this dsprebuild reads up to {newest}.",
                fix="Upgrade dsprebuild.",
            )
        yield document
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, UsageError) as error:
        problem = f"no field {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise CorruptError(f"{origin} is corrupt ({problem}).", fix=RUN_VERIFY) from None


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def matching(value: object, pattern: str) -> str:
    """A string that is safe to use as `pattern` describes: most become part of a path."""
    text = typed(value, str)
    if not _compiled(pattern).fullmatch(text):
        raise ValueError(f"{text[:60]!r} is not allowed here")
    return text


def printable(value: object) -> str:
    """Free text, which may be shown on a terminal."""
    text = typed(value, str)
    if not text.isprintable():
        raise ValueError(f"{text[:60]!r} holds control characters")
    return text


def beyond(known: Document, stored: Document) -> Document:
    """Return the stored fields that `known`, which is what this release made of them, lacks or has otherwise."""
    return {name: value for name, value in stored.items() if name not in known or known[name] != value}
