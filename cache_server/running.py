"""Run the app on granian, in this one process, until a signal stops it."""

import asyncio
import errno
import os
import resource
import signal
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from granian.constants import HTTPModes, Interfaces, SSLProtocols
from granian.http import HTTP1Settings
from granian.log import LogLevels
from granian.net import SocketSpec  # type: ignore[attr-defined]
from granian.server.embed import Server

from dsprebuild.cache import layout
from dsprebuild.errors import DsprebuildError, UnreachableError, UsageError

from .app import Site, make_app
from .spool import scratch_folder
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


class Listener(NamedTuple):
    address: str
    port: int
    certificate: Path | None
    key: Path | None

    @property
    def url(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{'https' if self.certificate else 'http'}://{host}:{self.port}"


def plan_listener(host: str, port: int, certificate: Path | None, key: Path | None) -> Listener:
    """Check the address and the certificate before the server starts, since granian's own errors give no fix."""
    if bool(certificate) != bool(key):
        raise UsageError("TLS needs both --tls-cert and --tls-key.")
    if certificate and key:
        _check_certificate(certificate, key)
    return Listener(*_free_address(host, port), certificate, key)


def _check_certificate(certificate: Path, key: Path) -> None:
    def refuse_password() -> NoReturn:
        raise UsageError(
            f"The key in {key} has a password.", fix="Remove it with `openssl pkey -in KEY -out PLAIN_KEY`."
        )

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        problem = (error.reason or "one is not PEM").lower().replace("_", " ")
        raise UsageError(
            f"Cannot use {certificate} with {key} for TLS ({problem}).",
            fix="--tls-cert takes a PEM certificate chain, and --tls-key the private key of its first certificate.",
        ) from None


def _free_address(host: str, port: int) -> tuple[str, int]:
    """granian sets SO_REUSEPORT, so two servers would silently share a port. A plain bind notices."""
    try:
        # Taking the least makes `localhost` mean IPv4.
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        raise UsageError(f"--host {host!r} is not an address.", fix="Give one of this machine's, or 0.0.0.0.") from None
    try:
        with socket.create_server(address[:2], family=family) as probe:
            return probe.getsockname()[0], probe.getsockname()[1]
    except OSError as error:
        problem, fix = {
            errno.EADDRINUSE: ("it is in use", "Stop what listens there, or choose another --port."),
            errno.EACCES: ("ports below 1024 need root", "Choose another --port."),
            errno.EADDRNOTAVAIL: ("that is not an address of this machine", "Choose another --host."),
        }.get(error.errno or 0, (error.strerror, "Check --host and --port."))
        raise DsprebuildError(f"Cannot listen on {host}, port {port}: {problem}.", fix=fix) from None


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
