"""A real `dsprebuild serve`, on loopback."""

import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from support.processes import DSPREBUILD, start

_PATIENCE = 120


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    log: Path


@contextmanager
def serving(cache_location, *flags, variables=None):
    """Yields the base URL. It takes uploads if `variables` has a DSPREBUILD_TOKEN."""
    with running_server(cache_location, *flags, variables=variables) as server:
        yield server.url


@contextmanager
def running_server(cache_location, *flags, variables=None, open_files=None):
    """As `serving`, for those who need the process or its log. Whatever happens, that must show no traceback.

    `open_files` gives the limits that it starts with, as `SOFT:HARD`.
    """
    limited = ["prlimit", f"--nofile={open_files}"] if open_files else []
    command = [*limited, *DSPREBUILD, "serve", "--cache", cache_location, "--port", 0, *flags]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as sink:
        log = Path(sink.name)
        with start(*command, variables={"TMPDIR": folder, **(variables or {})}, stderr=sink) as process:
            try:
                url = process.stdout.readline().strip()
                assert url, log.read_text()
                wait_for_port(urlsplit(url).port, process)
                yield Server(url, process, log)
            finally:
                stop(process)
        assert "Traceback" not in log.read_text(), log.read_text()


def wait_for_port(port, process):
    deadline = time.monotonic() + _PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise AssertionError(f"{process.args} did not listen on port {port}")


def stop(process):
    process.terminate()
    try:
        process.wait(_PATIENCE)
    finally:
        process.kill()
