"""What the standard library gained after Python 3.8, which many training environments still have."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from pathlib import PurePath

_A = TypeVar("_A")
_B = TypeVar("_B")

cache = lru_cache(maxsize=None)


def removeprefix(text: str, prefix: str) -> str:
    return text[len(prefix) :] if text.startswith(prefix) else text


def removesuffix(text: str, suffix: str) -> str:
    return text[: len(text) - len(suffix)] if text.endswith(suffix) else text


def is_relative_to(path: PurePath, folder: PurePath) -> bool:
    return folder == path or folder in path.parents


def zip_strict(left: Iterable[_A], right: Iterable[_B]) -> Iterator[tuple[_A, _B]]:
    firsts, seconds = list(left), list(right)
    if len(firsts) != len(seconds):
        raise ValueError(f"{len(firsts)} items cannot be paired with {len(seconds)}.")
    return zip(firsts, seconds)
