"""The JSON that we store: versioned, canonical, and checked on the way in."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ..errors import CorruptError, NewerFormatError, UsageError

FORMAT = 1
MAX_BYTES = 32 * 2**20
VERIFY_HINT = "`dsprebuild verify` checks the whole cache."  # which itself puts a cure in place of this

Document = dict[str, Any]
T = TypeVar("T")


def canonical(value: object) -> bytes:
    """The one spelling of a value, which is what gets hashed and signed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def fingerprint(value: object, length: int = 20) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()[:length]


def dump(**fields: object) -> bytes:
    return canonical({"format": FORMAT, **fields}) + b"\n"


@contextmanager
def reading(data: bytes, origin: object) -> Iterator[Document]:
    """Parse a stored document. A missing or mistyped field met inside the block counts as corruption."""
    try:
        document = json.loads(data)
        if typed(document["format"], int) > FORMAT:
            raise NewerFormatError(
                f"{origin} has format {document['format']}, and this dsprebuild reads up to {FORMAT}. "
                "Upgrade dsprebuild."
            )
        yield document
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, UsageError) as error:
        problem = f"no field {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise CorruptError(f"{origin} is corrupt ({problem}). {VERIFY_HINT}") from None


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def matching(value: object, pattern: str) -> str:
    """A string that is safe to use as `pattern` describes: most become part of a path."""
    text = typed(value, str)
    if not re.fullmatch(pattern, text):
        raise ValueError(f"{text[:60]!r} is not allowed here")
    return text


def printable(value: object) -> str:
    """Free text, which may be shown on a terminal."""
    text = typed(value, str)
    if not text.isprintable():
        raise ValueError(f"{text[:60]!r} holds control characters")
    return text
