"""The server beside pypiserver and nginx, one worker each, and under a whole cluster's cold start."""

import asyncio
import hashlib
import random
import re
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from urllib.parse import quote, urlsplit

import lab
from benchmarks.row import Row
from dsprebuild.cache import layout
from support.artifacts import open_cache, publish, settings
from support.processes import free_port, run, start
from support.server import running_server, stop, wait_for_port

_ROUNDS, _SECONDS, _CONNECTIONS = 3, 3, 64
NODES = 1000
OPS = {"fused_adam": 5_000_000, "cpu_adam": 300_000, "async_io": 300_000}  # the bytes of each binary
_NGINX = """
daemon off;
master_process off;
pid {folder}/nginx.pid;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    sendfile on;
    tcp_nopush on;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen 127.0.0.1:{port}; root {root}; }}
}}
"""


def measure(scratch: Path) -> list[Row]:
    root, wheels = scratch / "served", scratch / "served-wheels"
    cache = open_cache(root)
    records = [publish(cache, wheels, op, binary=random.Random(op).randbytes(size)) for op, size in OPS.items()]
    with _ours(root) as server:
        rows = [_pages(server.url, wheels, records[0]), _files(server.url, scratch, root, records[0])]
    with _ours(root) as server:  # a new one, whose peak memory is this row's alone
        return [*rows, _cold_start(server, records)]


def _ours(root):
    return running_server(root, variables={"DSPREBUILD_READ_TOKENS": None})


def _pages(url, wheels, record):
    with _pypiserver(wheels) as peer:
        ours, theirs = _rates(f"/simple/{record.wheel.project}/", url, peer)
    figures = f"{ours:,.0f} requests/s", f"{theirs:,.0f} requests/s", f"{ours / theirs:.1f} times"
    return Row("server: index pages", "pypiserver", "10 times its requests", *figures, ours >= 10 * theirs)


def _files(url, scratch, root, record):
    with _nginx(scratch / "nginx", root) as peer:
        rates = _rates("/" + quote(layout.wheel(record.wheel)), url, peer)
    ours, theirs = (rate * record.wheel.content.size / 1e6 for rate in rates)
    figures = f"{ours:,.0f} MB/s", f"{theirs:,.0f} MB/s", f"{ours / theirs:.2f} of it"
    return Row("server: 5 MB files", "nginx", "0.7 of its throughput", *figures, ours >= 0.7 * theirs)


def _rates(path, *servers):
    """Each server's median of requests a second. They take turns, so that a busy moment hits both."""
    rounds = [[_wrk(server + path) for server in servers] for _ in range(_ROUNDS)]
    return [median(rates) for rates in zip(*rounds, strict=True)]


def _wrk(url):
    report = run("wrk", "-t1", f"-c{_CONNECTIONS}", f"-d{_SECONDS}s", "--timeout", "10s", url).stdout
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec:\s*([0-9.]+)", report)[1])


def _pypiserver(wheels):
    def make(prefix):
        lab.run(sys.executable, "-m", "venv", "--without-pip", prefix)
        lab.install(prefix, "pypiserver[cache]")

    program, port = lab.once(lab.ROOT / "peers/pypiserver", make) / "bin/pypi-server", free_port()
    return _peer(port, program, "run", "--host", "127.0.0.1", "--port", port, "--disable-fallback", wheels)


def _nginx(folder, root):
    port, file = free_port(), folder / "nginx.conf"
    folder.mkdir(exist_ok=True)
    file.write_text(_NGINX.format(folder=folder, port=port, root=root))
    return _peer(port, shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-c", file)


@contextmanager
def _peer(port, *command):
    with start(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for_port(port, process)
            yield f"http://127.0.0.1:{port}"
        finally:
            stop(process)


def _cold_start(server, records):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    started = time.monotonic()
    failures = asyncio.run(failures_of_cluster(urlsplit(server.url).port, records))
    seconds = time.monotonic() - started
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
    return Row(
        f"{NODES:,} simulated empty nodes fetching at once",
        "",
        "no failure, server under 300 MB",
        f"{sum(OPS.values()) / 1e6:.1f} MB each in {seconds:.0f} s",
        "",
        f"{failures} failures, {peak:.0f} MB",
        failures == 0 and peak < 300,
    )


async def failures_of_cluster(port, records):
    outcomes = await asyncio.gather(*(_node(port, records) for _ in range(NODES)), return_exceptions=True)
    causes = Counter(repr(outcome)[:100] for outcome in outcomes if isinstance(outcome, Exception))
    for cause, times in causes.items():  # One thread plays all nodes, so a busy machine can cause time-outs by itself.
        print(f"{times} nodes failed with {cause}", file=sys.stderr)
    return causes.total()


async def _node(port, records):
    """The requests of an empty node, over one connection. It has a node's time-out, but none of its retries."""
    timeout = settings().timeout
    reader, writer = await asyncio.wait_for(asyncio.open_connection("127.0.0.1", port), timeout)

    async def digest_of(path):
        writer.write(f"GET /{quote(path)} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), timeout)
        assert head.startswith(b"HTTP/1.1 200"), head
        digest, remaining = hashlib.sha256(), int(re.search(rb"(?i)content-length: (\d+)", head)[1])
        while remaining:
            chunk = await asyncio.wait_for(reader.read(remaining), timeout)
            assert chunk, f"{path} was cut short"
            digest.update(chunk)
            remaining -= len(chunk)
        return digest.hexdigest()

    try:
        for artifact, wheel, _ in records:
            await digest_of(layout.op_index(artifact.environment.key, artifact.op))
            assert await digest_of(layout.wheel(wheel)) == wheel.content.sha256
            await digest_of(layout.ops_index(artifact.environment.key))
    finally:
        writer.close()
