"""Simulated empty nodes, which start within a minute and then keep running.

Each asks as much as a hook can. Every rank asks for the list of ops while it imports DeepSpeed, and then each op is
fetched by another rank. Each hangs up when it has its answers.
"""

import asyncio
import ipaddress
import random
import re
import resource
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from dsprebuild.cache import layout
from dsprebuild.cache.storage.base import ATTEMPTS
from support.artifacts import open_cache, publish, settings

NODES, RANKS, WITHIN_SECONDS = 10_000, 8, 60
OPS = {"fused_adam": 176_000, "cpu_adam": 85_000}  # the bytes of their real wheels on cu124
_FLAGS = {"cxx": ["-DSOME_LONG_DEFINITION"] * 80}  # These give an index the 3 kB of a real one.
_WRAPPING_BYTES = 2000  # what a wheel holds besides the binary
_PROBE_SECONDS = 2  # the hook's time-out for the list of ops during the import
_FIRST_ADDRESS = ipaddress.IPv4Address("127.1.0.0")  # Each node has its own, since one address has too few ports.


class Outcome(NamedTuple):
    failures: int  # nodes
    retries: int
    requests: int
    bytes: int  # with the headers
    slowest: float  # the seconds that one node took
    seconds: float


def publish_ops(root, scratch, sizes=OPS):
    cache = open_cache(root)
    return [
        publish(cache, scratch, op, binary=random.Random(op).randbytes(size - _WRAPPING_BYTES), flags=_FLAGS)
        for op, size in sizes.items()
    ]


def start_cluster(url, root, records, nodes=NODES, within=WITHIN_SECONDS):
    """The server at `url` must answer with the files that `root` has."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return asyncio.run(_Cluster(urlsplit(url).port, root, records).run(nodes, within))


class _Cluster:
    def __init__(self, port, root, records):
        self._server = "127.0.0.1", port
        self._listing = layout.ops_index(records[0].artifact.stack.key)
        self._fetches = [
            [layout.op_index(artifact.stack.key, artifact.op), layout.wheel(wheel), self._listing]
            for artifact, wheel in records
        ]
        self._files = {path: (root / path).read_bytes() for paths in self._fetches for path in paths}
        self._timeout = settings().timeout
        self._failed, self._faults = set(), Counter()
        self._requests, self._bytes, self._slowest = 0, 0, 0.0

    async def run(self, nodes, within):
        started, running = time.monotonic(), []
        for number, moment in enumerate(sorted(random.Random(0).choices(range(within * 1000), k=nodes))):
            if (early := started + moment / 1000 - time.monotonic()) > 0:
                await asyncio.sleep(early)
            running.append(asyncio.create_task(self._node(str(_FIRST_ADDRESS + number))))
        await asyncio.gather(*running)
        for cause, times in self._faults.items():  # One thread plays all nodes, so a busy machine causes some itself.
            print(f"{times} attempts failed with {cause}", file=sys.stderr)
        counts = len(self._failed), self._faults.total(), self._requests, self._bytes
        return Outcome(*counts, self._slowest, time.monotonic() - started)

    async def _node(self, address):
        started = time.monotonic()
        await asyncio.gather(*(self._probe(address) for _ in range(RANKS)))
        for paths in self._fetches:
            if connection := await self._ask(address, paths, self._timeout):
                connection.close()
        self._slowest = max(self._slowest, time.monotonic() - started)

    async def _probe(self, address):
        if connection := await self._ask(address, [self._listing], _PROBE_SECONDS):
            connection.close()

    async def _ask(self, address, paths, timeout):
        """Make one rank's requests, with the hook's attempts and pauses. Return its connection, if that is open."""
        connection = None
        for path in paths:
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    connection = connection or self._connect(address)
                    is_kept = await self._get(connection, path, timeout)
                    break
                except (OSError, AssertionError) as error:
                    self._faults[repr(error)[:100]] += 1
                    connection = connection and connection.close()
                    await asyncio.sleep(random.uniform(0.1, 0.4) * 2**attempt)
            else:
                self._failed.add(address)
                return None
            if not is_kept:
                connection = connection.close()
        return connection

    def _connect(self, address):
        connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        connection.bind((address, 0))
        connection.connect_ex(self._server)  # Sending waits for the outcome.
        return connection

    async def _get(self, connection, path, timeout):
        """Tell whether the server keeps the connection. The time-out covers the whole request, unlike a node's."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(timeout, _cut, connection)  # `wait_for` would cost as much as the request.
        try:
            await loop.sock_sendall(connection, f"GET /{quote(path)} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
            head, _, body = bytearray(await loop.sock_recv(connection, 2**16)).partition(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), bytes(head) or "no answer"
            length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
            while len(body) < length and (chunk := await loop.sock_recv(connection, length)):
                body += chunk
        finally:
            timer.cancel()
        assert body == self._files[path], f"{path} is not whole"
        self._requests, self._bytes = self._requests + 1, self._bytes + len(head) + length
        return b"connection: close" not in head.lower()


def _cut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
