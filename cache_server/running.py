"""Run the app on granian, in this one process, until a signal stops it."""

import asyncio
import os
import resource
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from granian.constants import HTTPModes, Interfaces, SSLProtocols
from granian.http import HTTP1Settings
from granian.log import LogLevels
from granian.net import SocketSpec  # type: ignore[attr-defined]
from granian.server.embed import Server

from dsprebuild.cache import layout
from dsprebuild.errors import DsprebuildError, UnreachableError, UsageError

from .app import Site, make_app
from .listener import Listener
from .scratch import scratch_folder
from .uploads import STALL_SECONDS

_CONNECTIONS = 4096  # at once; as many again wait in the kernel's queue
_BUFFER_BYTES = 2**15  # Each download in flight holds one.
_IDLE_SECONDS = 30  # after which granian closes a connection that sends no request
_GRACE_SECONDS = 10
_LOGGING = {
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "loggers": {
        "_granian": {"handlers": ["stderr"]},
        "dsprebuild_server": {"handlers": ["stderr"], "level": "INFO"},
    },
}


class _Server(Server):
    """The kernel drops a client that stops taking a download, since granian would keep its slot for good."""

    def _init_shared_socket(self) -> None:
        bound: Any = SocketSpec(self.bind_addr, self.bind_port, self.backlog).build()
        self._ssp, self._shd = None, bound
        with socket.socket(fileno=os.dup(bound.get_fd())) as listening:  # Connections inherit the option.
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)


def require_servable(site: Site) -> None:
    """Fail now rather than on the first request."""
    cache = site.cache
    if cache.storage.is_managed:
        raise UsageError(f"{cache} is a server already.", fix="Give --cache a directory or an s3:// bucket.")
    cache.storage.folders(layout.HOOKS)  # A bucket that may not be listed would answer 403 for every miss.
    cache.exists()
    for each in () if site.trusted_keys else (cache, *site.upstream):
        with suppress(UnreachableError):  # A mirror starts while its upstream is down.
            each.storage.require_closed()


def run(site: Site, listener: Listener, on_start: Callable[[], object]) -> None:
    with scratch_folder() as scratch:
        server = _Server(
            make_app(site, scratch),
            address=listener.address,
            port=listener.port,
            interface=Interfaces.ASGINL,
            http=HTTPModes.http1,
            http1_settings=HTTP1Settings(header_read_timeout=_IDLE_SECONDS * 1000, max_buffer_size=_BUFFER_BYTES),
            websockets=False,
            backlog=_CONNECTIONS,
            backpressure=_affordable_connections(),
            ssl_cert=listener.certificate,
            ssl_key=listener.key,
            ssl_protocol_min=SSLProtocols.tls12,
            log_level=LogLevels.error,
            log_dictconfig=_LOGGING,
        )
        server.on_startup(on_start)
        asyncio.run(_serve_until_signal(server))


async def _serve_until_signal(server: Server) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(32))  # They wait for the storage, so there are more than cores.
    serving = asyncio.create_task(server.serve())

    def stop() -> None:
        server.stop()  # type: ignore[no-untyped-call]
        loop.call_later(_GRACE_SECONDS, serving.cancel)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    with suppress(asyncio.CancelledError):
        await serving
    if not server.interrupt_signal:
        raise DsprebuildError(
            "The server stopped by itself.", fix="Check its port and certificate, then start it again."
        )


def _affordable_connections() -> int:
    """A download takes a socket and a file, and the usual soft limit of 1,024 is too low for a cluster."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return min(_CONNECTIONS, hard // 3)
