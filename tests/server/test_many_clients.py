"""More clients than the server has connections for."""

import asyncio
import resource
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

from starlette.responses import Response

from dsprebuild_server import keep_alive
from support.server import running_server


def test_clients_that_never_hang_up_leave_room_for_the_others(tmp_path):
    """These limits allow 80 connections at once."""
    with running_server(tmp_path / "cache", open_files="240:240") as server, ExitStack() as clients:

        def is_kept(client):
            client.request("GET", "/healthz")
            with client.getresponse() as response:
                assert response.read() == b"ok\n"
                return not response.will_close

        everyone = [clients.enter_context(closing(HTTPConnection(urlsplit(server.url).netloc))) for _ in range(200)]
        kept = [client for client in everyone if is_kept(client)]
        assert kept[:20] == everyone[:20]
        assert everyone[20] not in kept


def test_a_client_that_ignores_the_last_answer_is_cut_off(tmp_path):
    with running_server(tmp_path / "cache", open_files="240:240") as server, ExitStack() as clients:
        for _ in range(200):
            client = clients.enter_context(closing(HTTPConnection(urlsplit(server.url).netloc)))
            client.request("GET", "/healthz")
            if b"connection: close" in client.sock.recv(4096):
                while client.sock.recv(4096):
                    pass
                return
    raise AssertionError("Every connection was kept.")


def test_the_soft_limit_on_open_files_is_raised(tmp_path):
    with running_server(tmp_path / "cache", open_files="256:1024") as server:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (1024, 1024)


def test_a_connection_keeps_its_place_until_it_has_been_idle_for_too_long(monkeypatch):
    clock = SimpleNamespace(monotonic=None)
    monkeypatch.setattr(keep_alive, "time", clock)
    app = keep_alive.LimitedKeepAlive(Response(), 1)

    def is_kept(port, moment):
        async def send(message):
            headers.extend(message.get("headers", ()))

        headers, clock.monotonic = [], lambda: moment * keep_alive.IDLE_SECONDS
        asyncio.run(app({"type": "http", "client": ("127.0.0.1", port)}, None, send))
        return (b"connection", b"close") not in headers

    requests = [(1, 0), (2, 0.5), (1, 0.9), (2, 1.5), (2, 2), (1, 2.5)]
    assert [is_kept(*each) for each in requests] == [True, False, True, False, True, False]
