"""Starting the server: tokens, keys, TLS, and each way to get that wrong."""

import os
import socket
import sys
from urllib.parse import urlsplit

import pytest
import requests

from dsprebuild.cache import layout
from dsprebuild.errors import CorruptError, ForbiddenError, UnreachableError, UsageError
from dsprebuild.settings.keys import generate_keys, read_signing_key
from dsprebuild_server.access import Access, read_tokens
from dsprebuild_server.running import plan_listener
from support.artifacts import STACK, listed_in, open_cache, publish
from support.processes import dsprebuild, run, start
from support.server import running_server, serving, wait_for_port


def make_certificate(folder, name="tls"):
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    run("openssl", "req", "-x509", *kind, *subject, "-out", certificate, "-keyout", key)
    return certificate, key


def test_by_default_it_is_local_and_read_only_and_stops_cleanly(tmp_path):
    with running_server(tmp_path / "cache") as server:
        assert urlsplit(server.url).hostname == "127.0.0.1"
        assert "Publishing is off" in server.log.read_text()
        for flags in ({}, {"token": "any"}):
            with pytest.raises(ForbiddenError, match="takes no uploads"):
                publish(open_cache(server.url, **flags), tmp_path)
        assert "Nothing is published" in requests.get(server.url).text
        assert not (tmp_path / "cache").exists()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert list(server.log.parent.iterdir()) == [server.log]


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    (folder / "tokens").write_text("# rotating\r\nold-reader\r\n\r\n  new-reader\r\n")
    variables = {"DSPREBUILD_TOKEN": "the-publisher", "DSPREBUILD_READ_TOKENS": "third-reader, fourth-reader"}
    with running_server(folder / "cache", "--read-tokens-file", folder / "tokens", variables=variables) as server:
        here = STACK._replace(python=f"cp3{sys.version_info.minor}", machine=os.uname().machine)
        yield server.url, publish(open_cache(server.url, token="the-publisher"), folder, stack=here)
        assert "-reader" not in server.log.read_text()


def test_reading_needs_one_of_the_tokens(private):
    url, record = private
    paths = ["", "metrics", "simple/", f"simple/{record.wheel.project}/", layout.MARKER, layout.wheel(record.wheel)]
    for path in paths:
        for auth, status in [(None, 401), (("me", "wrong"), 401), (("me", "old-reader"), 200)]:
            assert requests.get(f"{url}/{path}", auth=auth).status_code == status
    for token in ("new-reader", "third-reader", "fourth-reader", "the-publisher"):
        assert listed_in(open_cache(url, token=token)) == [record]
    assert open_cache(url.replace("://", "://old-reader@")).exists()
    assert requests.get(f"{url}/healthz").status_code == 200
    assert requests.get(f"{url}/simple/torch/").status_code == 404


def test_a_read_token_cannot_publish(private, tmp_path):
    with pytest.raises(ForbiddenError, match="HTTP 403"):
        publish(open_cache(private[0], token="old-reader"), tmp_path)


@pytest.mark.parametrize("installer", [("pip", "install"), ("uv", "pip", "install")], ids=" ".join)
def test_installers_send_a_token_from_netrc(private, tmp_path, installer):
    url, record = private
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login anyone password new-reader\n")
    variables = {"NETRC": tmp_path / "netrc", "PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": None}
    arguments = ["--no-cache-dir", "--index-url", f"{url}/simple", "--target", tmp_path / "target", record.wheel.pin]
    run(sys.executable, "-m", *installer, *arguments, variables=variables)
    assert next((tmp_path / "target").rglob("fused_adam.so")).read_bytes() == b"binary"


@pytest.mark.parametrize(("text", "variable"), [("# none\n", None), ("two secret-words", None), ("fine", " ")])
def test_unusable_read_tokens_never_open_the_cache(tmp_path, text, variable):
    (tmp_path / "tokens").write_text(text)
    with pytest.raises(UsageError, match="token") as caught:
        read_tokens(tmp_path / "tokens", variable)
    assert "secret-words" not in str(caught.value)


def test_the_token_that_nodes_read_from_a_file_cannot_publish(tmp_path):
    (tmp_path / "site.toml").write_text('token = "of-the-nodes"')
    with running_server(tmp_path / "cache", variables={"DSPREBUILD_CONFIG": tmp_path / "site.toml"}) as server:
        with pytest.raises(ForbiddenError, match="takes no uploads"):
            publish(open_cache(server.url, token="of-the-nodes"), tmp_path)
        assert "site.toml is for clients" in server.log.read_text()


def test_the_publish_token_cannot_be_a_read_token():
    with pytest.raises(UsageError, match="also a read token") as caught:
        Access("hunter2", ["other", "hunter2"])
    assert "hunter2" not in str(caught.value)


def test_tls_and_trusted_keys(tmp_path, monkeypatch):
    certificate, key = make_certificate(tmp_path)
    for name in ("ours", "theirs"):
        generate_keys(tmp_path / name)
    flags = ["--tls-cert", certificate, "--tls-key", key, "--trusted-keys", tmp_path / "ours.pub"]
    with serving(tmp_path / "cache", *flags, variables={"DSPREBUILD_TOKEN": "secret"}) as url:
        with pytest.raises(UnreachableError, match="SSL_CERT_FILE"):
            open_cache(url).exists()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        cache = open_cache(url, token="secret")
        with pytest.raises(CorruptError, match="not signed"):
            publish(cache, tmp_path)
        with pytest.raises(CorruptError, match="not trusted"):
            publish(cache, tmp_path, key=read_signing_key(tmp_path / "theirs"))
        record = publish(cache, tmp_path, key=read_signing_key(tmp_path / "ours"))
        assert listed_in(cache) == [record]
        cache.download(record.wheel, tmp_path / "copy.whl")


def test_bad_certificates(tmp_path):
    certificate, key = make_certificate(tmp_path)
    _, other_key = make_certificate(tmp_path, "other")
    run("openssl", "pkey", "-in", key, "-aes256", "-passout", "pass:word", "-out", tmp_path / "locked")
    cases = [
        (certificate, None, "needs both"),
        (key, certificate, "not pem"),
        (certificate, other_key, "mismatch"),
        (certificate, tmp_path / "locked", "has a password"),
    ]
    for *files, problem in cases:
        with pytest.raises(UsageError, match=problem):
            plan_listener("127.0.0.1", 0, *files)


def test_a_second_server_does_not_share_the_port(site):
    failure = dsprebuild("serve", "--port", urlsplit(site.url).port, status=1, timeout=120)
    assert "it is in use" in failure.stderr


_SERVE_ONE_AT_A_TIME = """
from dsprebuild.cli import main
from dsprebuild_server import running

running.STALL_SECONDS, running._CONNECTIONS = 1, 1
main()
"""


def test_a_client_that_stops_reading_loses_its_slot(tmp_path):
    path = f"wheels/{'0' * 16}/dsprebuild-0.1.0+h0123-py3-none-any.whl"
    (file := tmp_path / "cache" / path).parent.mkdir(parents=True)
    file.write_bytes(bytes(20 * 2**20))
    with start(sys.executable, "-c", _SERVE_ONE_AT_A_TIME, "serve", "--port", 0) as process:
        try:
            url = process.stdout.readline().strip()
            wait_for_port(port := urlsplit(url).port, process)
            with socket.create_connection(("127.0.0.1", port)) as stalled:
                stalled.sendall(f"GET /{path} HTTP/1.1\r\nHost: test\r\n\r\n".encode())
                assert stalled.recv(12) == b"HTTP/1.1 200"
                assert requests.get(f"{url}/healthz", timeout=60).ok
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


def test_what_cannot_be_served(site, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / layout.MARKER).write_text('{"format": 99}')
    cases = [
        ([], 1, "Upgrade dsprebuild"),
        (["--cache", site.url], 2, "is a server already"),
        (["--public-url", "https://me:hunter2@ops.example.org"], 2, "no password"),
    ]
    for flags, status, problem in cases:
        failure = dsprebuild("serve", "--port", 0, *flags, status=status, timeout=120)
        assert problem in failure.stderr
        assert "hunter2" not in failure.stderr
