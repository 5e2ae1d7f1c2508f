"""Files, simple pages and metrics."""

import hashlib
import random
import socket
import time
from urllib.parse import urljoin, urlsplit

import pytest
import requests

from dsprebuild.cache import layout
from dsprebuild_server import downloads
from support.artifacts import open_cache, publish
from support.processes import run

PIP_ACCEPTS = f"{downloads.JSON}, application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01"


@pytest.fixture(scope="module")
def record(site, tmp_path_factory):
    """Published behind the server's back, and large enough to fill a connection's buffers."""
    binary = random.Random(0).randbytes(12_000_000)
    return publish(open_cache(site.root), tmp_path_factory.mktemp("wheels"), binary=binary, arch="8.0")


def test_a_wheel_is_immutable_with_an_etag(site, record):
    path = layout.wheel(record.wheel)
    response = site.get(path)
    assert hashlib.sha256(response.content).hexdigest() == record.wheel.content.sha256
    assert "immutable" in response.headers["Cache-Control"]
    assert site.get(path, if_none_match=response.headers["ETag"]).status_code == 304
    head = requests.head(f"{site.url}/{path}")
    assert (head.content, int(head.headers["Content-Length"])) == (b"", record.wheel.content.size)


def test_ranges(site, record):
    path = layout.wheel(record.wheel)
    data, etag = (site.root / path).read_bytes(), site.get(path).headers["ETag"]
    part = site.get(path, range="bytes=10-19", if_range=etag)
    assert (part.status_code, part.content) == (206, data[10:20])
    assert site.get(path, range="bytes=-22").content == data[-22:]
    assert site.get(path, range="bytes=10-19", if_range='"other"').content == data
    assert site.get(path, range=f"bytes={len(data)}-").status_code == 416


def test_clients_that_hang_up_leave_no_file_open(site, record):
    for _ in range(10):
        with socket.create_connection(("127.0.0.1", urlsplit(site.url).port), timeout=60) as connection:
            connection.sendall(f"GET /{layout.wheel(record.wheel)} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
            assert connection.recv(12) == b"HTTP/1.1 200"

    def has_a_wheel_open():
        return ".whl" in run("ls", "-l", f"/proc/{site.server.process.pid}/fd", status=None).stdout

    deadline = time.monotonic() + 60
    while has_a_wheel_open() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not has_a_wheel_open()


def test_an_index_is_never_stale(site, record, tmp_path):
    path = layout.op_index(record.artifact.stack.key, record.artifact.op)
    etag = site.get(path).headers["ETag"]
    assert site.get(path, if_none_match=etag).status_code == 304
    added = publish(open_cache(site.root), tmp_path, arch="9.0")
    assert added.artifact.id in site.get(path, if_none_match=etag).text


@pytest.mark.parametrize("path", [".drafts/x.json", "index/.x/y.json", "site.key", "index/%2e%2e/notes.json"])
def test_only_the_layout_is_served(site, record, path):
    file = site.root / path.replace("%2e", ".")
    file.parent.mkdir(exist_ok=True)
    file.write_text("private")
    assert site.get(path.replace("%2e%2e/", "..%2f")).status_code == 404


@pytest.mark.parametrize("path", ["wheels/", "manifests", "index/", f"index/{'x' * 300}.json", "index/a%00.json"])
def test_there_are_no_listings_and_odd_paths_are_absent(site, record, path):
    assert site.get(path).status_code == 404


@pytest.mark.parametrize("name", ["torch", "dsprebuild-unknown", "Zope.Interface", "%00", "é", "dsprebuild-" * 40])
def test_unknown_projects_are_404(site, name):
    assert site.get(f"simple/{name}/", accept=PIP_ACCEPTS).status_code == 404


def test_a_project_in_html_and_json(site, record):
    wheel = record.wheel
    page = site.get(f"simple/{wheel.project}/", accept=PIP_ACCEPTS)
    assert (page.headers["Content-Type"], page.headers["Vary"]) == (downloads.JSON, "Accept")
    [file] = page.json()["files"]
    assert (file["filename"], file["hashes"]) == (wheel.filename, {"sha256": wheel.content.sha256})
    metadata = requests.get(urljoin(page.url, file["url"]) + ".metadata").content
    assert file["core-metadata"] == {"sha256": hashlib.sha256(metadata).hexdigest()}
    for spelling in (f"{wheel.project}/", f"{wheel.project}/index.html", wheel.project.upper().replace("-", "_")):
        html = site.get(f"simple/{spelling}")
        assert html.headers["Content-Type"].startswith("text/html")
        assert f'href="{file["url"]}#sha256={wheel.content.sha256}"' in html.text


def test_the_list_of_projects(site, record):
    assert {"name": record.wheel.project} in site.get("simple/", accept=PIP_ACCEPTS).json()["projects"]
    assert f'href="{record.wheel.project}/"' in site.get("simple").text


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("", "text/html"),
        ("*/*", "text/html"),
        ("image/png;q=x", "text/html"),
        (PIP_ACCEPTS, downloads.JSON),
        (f"{downloads.JSON}, */*", downloads.JSON),
        (f"{downloads.JSON};q=0.2, text/html", "text/html"),
        (f"{downloads.JSON};q=0", "text/html"),
        ("application/vnd.pypi.simple.latest+json", downloads.JSON),
        ("application/vnd.pypi.simple.v1+html", "application/vnd.pypi.simple.v1+html"),
    ],
)
def test_negotiation(accept, chosen):
    assert downloads.negotiate(accept) == chosen


def test_metrics_count_hits_and_misses_but_not_other_packages(site, record):
    names = ('dsprebuild_hits_total{kind="index"}', 'dsprebuild_misses_total{kind="index"}', "dsprebuild_misses_total")
    before = [site.metric(name) for name in names]
    for op in ("fused_adam", "fused_adam", "absent"):
        site.cache.index(record.artifact.stack.key, op)
    site.get("simple/torch/")
    assert [site.metric(name) - was for name, was in zip(names, before, strict=True)] == [2, 1, 1]
