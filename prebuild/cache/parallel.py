"""Work on several of a storage's files at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .storage.base import Storage

_REQUESTS_AT_ONCE = 8
Item = TypeVar("Item")
Result = TypeVar("Result")


def for_each(storage: Storage, action: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Use threads only if the storage is remote, where most of the time goes to waiting."""
    if not storage.is_remote:
        return list(map(action, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(action, items))
