"""Keep each process's connections apart, and let it give them up."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

from urllib3 import PoolManager

Client = TypeVar("Client")


class Connections(Generic[Client]):
    """Each process gets its own client, since a forked child would otherwise take its parent's answers."""

    def __init__(self, make: Callable[[], Client], managers_of: Callable[[Client], Iterable[PoolManager]]) -> None:
        self._make = make
        self._managers_of = managers_of
        # A child never touches its parent's client, not even to free it, since its locks may be held for good.
        self._clients: dict[int, Client] = {}

    @property
    def client(self) -> Client:
        return self._clients.get(os.getpid()) or self._clients.setdefault(os.getpid(), self._make())

    def forget(self) -> None:
        """The next request gets a new client."""
        self.close()
        self._clients.pop(os.getpid(), None)

    def close(self) -> None:
        """The clients' own `close` leaves the sockets to the garbage collector, which a kept error can hold up."""
        client = self._clients.get(os.getpid())
        for manager in self._managers_of(client) if client else ():
            for key in manager.pools.keys():  # noqa: SIM118 (this mapping can't be iterated)
                with suppress(KeyError):
                    manager.pools.pop(key).close()
