"""The server beside pypiserver and nginx, one worker each, and under a whole cluster's cold start."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from urllib.parse import quote

import lab
from benchmarks.cluster import NODES, OPS, RANKS, WITHIN_SECONDS, publish_ops, start_cluster
from benchmarks.row import Row
from dsprebuild.cache import layout
from support.processes import free_port, run, start
from support.server import running_server, stop, wait_for_port

_ROUNDS, _SECONDS, _CONNECTIONS = 3, 3, 64
_USUAL_SOFT_LIMIT = 1024  # open files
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


def measure(scratch: Path) -> Iterator[Row]:
    root, wheels = scratch / "served", scratch / "served-wheels"
    large, *records = publish_ops(root, wheels, {"transformer_inference": 5_000_000, **OPS})
    with running_server(root) as server:
        yield _pages(server.url, wheels, large)
        yield _files(server.url, scratch, root, large)
    with running_server(root, open_files=f"{_USUAL_SOFT_LIMIT}:") as server:  # Its peak memory is this row's alone.
        yield _cold_start(server, root, records)


def _pages(url, wheels, record):
    with _pypiserver(wheels) as peer:
        ours, theirs = _rates(f"/simple/{record.wheel.project}/", url, peer)
    figures = f"{ours:,.0f} requests/s", f"{theirs:,.0f} requests/s", f"{ours / theirs:.1f} times"
    return Row("server: index pages", "pypiserver", *figures)


def _files(url, scratch, root, record):
    with _nginx(scratch / "nginx", root) as peer:
        rates = _rates("/" + quote(layout.wheel(record.wheel)), url, peer)
    ours, theirs = (rate * record.wheel.content.size / 1e6 for rate in rates)
    figures = f"{ours:,.0f} MB/s", f"{theirs:,.0f} MB/s", f"{ours / theirs:.2f} of it"
    return Row("server: 5 MB files", "nginx", *figures)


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


def _cold_start(server, root, records):
    outcome = start_cluster(server.url, root, records)
    status = Path(f"/proc/{server.process.pid}/status").read_text()  # The server is one process.
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
    return Row(
        f"{NODES:,} simulated empty nodes of {RANKS} ranks that start within {WITHIN_SECONDS} s and keep running",
        "",
        f"{outcome.requests:,} requests and {outcome.bytes / 1e9:.1f} GB in {outcome.seconds:.0f} s; "
        f"the slowest node took {outcome.slowest:.1f} s",
        "",
        f"{outcome.failures} failures, {outcome.retries} repeated requests, {peak:.0f} MB",
    )
