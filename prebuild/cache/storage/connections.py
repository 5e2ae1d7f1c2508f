"""Keep each process's connections apart, and let it give them up."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from urllib3 import PoolManager

from .watch import on_abandon

Client = TypeVar("Client")


def interruptible(pool_classes: dict[str, Any]) -> dict[str, Any]:
    """Return a manager's classes of pools, changed so that a call that is given up shuts its socket.

    A server that trickles its headers, or an error's body, would otherwise hold a thread for as long as it likes.
    """

    def adapted(pool: Any) -> type:
        class Connection(pool.ConnectionCls):  # type: ignore[misc]
            def connect(self) -> None:
                super().connect()
                on_abandon(partial(_shut, self.sock))  # A request that was given up meanwhile is not sent.

            def getresponse(self, *arguments: object, **options: object) -> object:
                on_abandon(partial(_shut, self.sock))
                return super().getresponse(*arguments, **options)

        return type(pool.__name__, (pool,), {"ConnectionCls": Connection})

    return {scheme: adapted(pool) for scheme, pool in pool_classes.items()}


def _shut(connection: Any) -> None:
    with suppress(OSError):  # TLS inside a proxy's TLS has the real socket as an attribute.
        getattr(connection, "socket", connection).shutdown(socket.SHUT_RDWR)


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
