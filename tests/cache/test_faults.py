"""Each fault has its own error, leaves nothing behind, and is forgotten once it is gone."""

import datetime
import errno
import ipaddress
import os
import socket
import sys
import threading

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import lab
from dsprebuild.cache import layout
from dsprebuild.cache.storage import http_client
from dsprebuild.cache.storage.base import ATTEMPTS
from dsprebuild.errors import CorruptError, ForbiddenError, NewerFormatError, UnreachableError, UsageError
from dsprebuild.misses.explain import explain
from dsprebuild.model.selection import OpRequest
from support.artifacts import STACK, open_cache
from support.faults import BUCKET, faulty_server
from support.misses import obstacles
from support.nginx import HIDE_ABSENCE, nginx
from support.processes import DSPREBUILD, dsprebuild, free_port, run
from support.slurm import until

REQUEST = OpRequest("fused_adam", "cuda")
SECRET = "hunter2hunter2"
WAITS = {  # the faults that only a time-out ends, and the words for each
    "silent": "within (0.5|1) s",
    "stalled": "within (0.5|1) s",
    "trickling": "slower than|no answer within",
    "trickling_headers": "no answer within",
    "endless_refusal": "no answer|rejected",
}


@pytest.fixture
def record(cache, publish):
    return publish(cache, arch="8.0")


@pytest.fixture
def server(cache, record):
    with faulty_server(cache.storage.root) as server:
        yield server


@pytest.fixture(params=["http", "s3"])
def location(request, server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return server.url if request.param == "http" else f"s3://{BUCKET}"


@pytest.fixture(autouse=True)
def no_pause_between_attempts(monkeypatch):
    monkeypatch.setattr("dsprebuild.cache.storage.base.random.uniform", lambda low, high: 0)


@pytest.mark.parametrize(
    ("fault", "error", "words", "attempts"),
    [
        ("truncated", CorruptError, "is truncated", 1),
        ("altered", CorruptError, "was altered", 1),
        ("endless", CorruptError, "is larger than", 1),
        (404, CorruptError, "is missing", 1),
        (403, ForbiddenError, r"refused access \(HTTP 403", 1),
        (500, UnreachableError, "answered HTTP 500", ATTEMPTS),
        (407, UnreachableError, "proxy .* wants credentials.*HTTPS_PROXY", 1),
        ("cut", UnreachableError, "cut short", ATTEMPTS),
        *(pytest.param(fault, UnreachableError, WAITS[fault], ATTEMPTS, marks=pytest.mark.slow) for fault in WAITS),
    ],
)
def test_a_failed_download(fault, error, words, attempts, server, location, record, resolver_from, tmp_path):
    timeout = 0.5 if fault in WAITS else 60
    server.fail(fault)
    with pytest.raises(error, match=words):
        resolver_from(location, timeout=timeout).fetch(REQUEST)
    assert sum("/wheels/" in target for target, _ in server.requests) <= attempts
    assert [file for file in (tmp_path / "store").rglob("*") if file.is_file() and file.name[0] != "."] == []

    server.heal()
    held = resolver_from(location).fetch(REQUEST)
    assert (held.artifact, held.main_file.read_bytes()) == (record.artifact, b"binary")


@pytest.mark.parametrize("fault", [500, "cut"])
def test_a_passing_fault_is_not_noticed(fault, server, location, resolver_from):
    server.fail(fault, times=ATTEMPTS - 1)
    assert resolver_from(location).fetch(REQUEST).is_intact()


@pytest.mark.parametrize(
    ("fault", "error"), [(403, ForbiddenError), (500, UnreachableError), ("truncated", CorruptError)]
)
def test_an_unreadable_index_is_not_a_miss(fault, error, server, location, resolver_from):
    server.fail(fault, below="")
    with pytest.raises(error):
        resolver_from(location).fetch(REQUEST)


@pytest.mark.slow
def test_a_request_that_was_given_up_leaves_no_thread(server, location, capsys):
    server.fail("trickling_headers", below="")
    with pytest.raises(UnreachableError):
        open_cache(location, timeout=0.2).exists()
    said = capsys.readouterr().err
    assert f"{location}/{layout.MARKER}" in said and "0.4 s" in said
    until(lambda: "dsprebuild-storage" not in str(threading.enumerate()), "the helpers to end")


@pytest.mark.slow
def test_a_request_that_was_given_up_while_it_connected_is_never_sent(server, location, monkeypatch):
    healed, look_up = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: healed.wait() and look_up(*arguments))
    with pytest.raises(UnreachableError):
        open_cache(location, timeout=0.1).exists()
    healed.set()
    until(lambda: "dsprebuild-storage" not in str(threading.enumerate()), "the helpers to end")
    assert open_cache(server.url).exists()
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "elsewhere", ["http://[broken", "http://127.0.0.1:port/", "ftp://127.0.0.1/", "/dsprebuild.json"]
)
def test_a_redirect_that_leads_nowhere(elsewhere, server):
    server.elsewhere = elsewhere
    server.fail("redirect", below="")
    with pytest.raises(UnreachableError, match="Check the server's redirects"):
        open_cache(server.url).exists()


def test_a_redirect_is_followed_without_its_body(server):
    server.elsewhere = f"{server.url}/{layout.MARKER}"
    server.fail("redirect", below="moved/")
    assert open_cache(f"{server.url}/moved").exists()


def test_a_redirect_to_plain_http_is_vetted_like_the_caches_own_address(server, monkeypatch):
    server.elsewhere = f"{server.url}/{layout.MARKER}"
    server.fail("redirect", below="moved/")
    cache = open_cache(f"{server.url}/moved")
    monkeypatch.setattr("dsprebuild.cache.storage.http.is_loopback", lambda host: False)
    with pytest.raises(UsageError):
        cache.exists()
    assert len(server.requests) == 1


def test_a_library_that_fails_oddly_gives_one_of_our_errors(location, monkeypatch):
    def fail(*arguments, **options):
        raise KeyError(SECRET)

    monkeypatch.setattr("urllib3.connectionpool.HTTPConnectionPool.urlopen", fail)
    with pytest.raises(UnreachableError, match="failed with") as raised:
        open_cache(location).exists()
    assert SECRET not in str(raised.value)


def test_a_web_page_is_not_an_empty_listing(server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    server.fail("welcome", below="")
    with pytest.raises(UnreachableError, match="is incomplete"):
        open_cache(f"s3://{BUCKET}").storage.folders(layout.MANIFESTS)


def test_a_closed_port(resolver_from, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", url := f"http://127.0.0.1:{free_port()}")
    for location in (url, f"s3://{BUCKET}"):
        with pytest.raises(UnreachableError, match=r"the connection .*failed"):
            resolver_from(location).fetch(REQUEST)


@pytest.mark.parametrize("has_our_indexes", [True, False])
def test_a_newer_format(has_our_indexes, cache, record, resolver_from, command):
    files = {file: file.read_bytes() for file in cache.storage.root.rglob("*.json")}
    for file, data in files.items():
        file.write_bytes(data.replace(b'"format":1', b'"format":2'))
        if not has_our_indexes and file.name != layout.MARKER:
            file.unlink()
    with pytest.raises(NewerFormatError, match=r"has format 2.*Upgrade dsprebuild"):
        resolver_from(cache).fetch(REQUEST)
    for words in (["list"], ["verify", "--repair"], ["gc", "--delete"], ["revoke", record.artifact.id]):
        assert "Upgrade dsprebuild" in command(*words, status=1).stderr

    for file, data in files.items():
        file.write_bytes(data)
    assert resolver_from(cache).fetch(REQUEST).artifact == record.artifact


_FETCH = """
import sys
from pathlib import Path
from dsprebuild.errors import DiskError
from dsprebuild.model.selection import OpRequest
from dsprebuild.node.facts import Node
from dsprebuild.resolver.resolver import Resolver
from support.artifacts import stand_in_environment, settings

folder = Path(sys.argv[1])
chosen = settings(cache=folder / "cache", store=folder / "small/store")
supply = Resolver(chosen, Node(stand_in_environment(folder / "env")))
for filled in (1024, 1000, 900, 700, 0):  # the disk fills at a folder, in the download, and in unpacking
    (folder / "small/filler").write_bytes(bytes(filled * 1024))
    try:
        print(supply.fetch(OpRequest("fused_adam", "cuda")).is_intact())
    except DiskError as error:
        print(error)
"""


def with_small_disk(folder):
    folder.mkdir()
    return ["bwrap", "--dev-bind", "/", "/", "--die-with-parent", "--size", 2**20, "--perms", 755, "--tmpfs", folder]


def test_a_full_store(cache, publish, tmp_path):
    publish(cache, binary=os.urandom(200_000))
    script = [sys.executable, "-c", _FETCH, tmp_path]
    output = run(*with_small_disk(tmp_path / "small"), *script, variables={"PYTHONPATH": lab.CHECKOUT / "tests"})
    *failures, last = output.stdout.splitlines()
    assert [f"{os.strerror(errno.ENOSPC)}. Free" in line for line in failures] == [True] * 4, failures
    assert last == "True"


def test_a_full_cache(cache, publish, tmp_path):
    publish(cache, binary=os.urandom(200_000))
    script = """cd "$0"; head -c 900000 /dev/zero > filler
        "$@" copy ../cache copy; echo "exit $?"; rm filler; "$@" copy ../cache copy && "$@" verify --cache copy"""
    output = run(*with_small_disk(tmp_path / "small"), "sh", "-c", script, tmp_path / "small", *DSPREBUILD)
    assert f"{os.strerror(errno.ENOSPC)}. Free" in output.stderr
    assert output.stdout.startswith("exit 1\nCopied 1 artifact")


def test_gc_makes_room_in_a_cache_with_none(cache, publish, tmp_path):
    for arch in ("7.0", "7.5", "8.0", "8.6", "8.9", "9.0"):  # an index that is larger than a manifest
        publish(cache, arch=arch, binary=os.urandom(50_000))
    script = """cd "$0"; cp -r ../cache .; cat /dev/zero > filler
        "$@" gc --cache cache --max-size 280k --delete && "$@" verify --cache cache"""
    output = run(*with_small_disk(tmp_path / "small"), "sh", "-c", script, tmp_path / "small", *DSPREBUILD)
    assert "Removed 1 item" in output.stdout and "Checked 5 artifacts" in output.stdout


def test_a_bucket_that_answers_403_for_missing_keys(cache, record, resolver_from, tmp_path):
    denied = f"location /{layout.op_index(STACK.key, 'fused_adam')} {{ deny all; }}"
    with nginx(cache.storage.root, tmp_path / "nginx", HIDE_ABSENCE + denied) as url:
        miss = resolver_from(url).fetch(OpRequest("cpu_adam", "cuda"))
        assert obstacles(miss) == [] and "no build" in explain(resolver_from(url), miss).reason
        assert open_cache(url).index("another-environment", "fused_adam").records == ()
        with pytest.raises(ForbiddenError):
            resolver_from(url).fetch(REQUEST)


def test_a_plain_web_server_takes_no_uploads(cache, record, publish, tmp_path):
    with nginx(cache.storage.root, tmp_path / "nginx") as url, pytest.raises(ForbiddenError, match="takes no uploads"):
        publish(open_cache(url), "cpu_adam")


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_proxy_is_used_unless_it_is_waived(scheme, server, resolver_from, monkeypatch):
    monkeypatch.setattr(http_client, "is_loopback", lambda host: False)  # The address stands for another host's.
    closed = f"http://127.0.0.1:{free_port()}"
    location = closed if scheme == "http" else f"s3://{BUCKET}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", closed)
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(UnreachableError):
        resolver_from(location).fetch(REQUEST)
    monkeypatch.setenv("no_proxy", "elsewhere")
    assert resolver_from(location).fetch(REQUEST).is_intact()
    assert all(target.startswith(closed) for target, _ in server.requests)

    monkeypatch.setenv("http_proxy", closed.replace("//", f"//user:{SECRET}@"))
    with pytest.raises(UnreachableError, match="the proxy failed") as raised:
        open_cache(location).exists()
    assert SECRET not in str(raised.value)


def test_a_token_for_this_host_never_goes_to_a_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "elsewhere")
    with pytest.raises(UnreachableError):
        open_cache(f"http://127.0.0.1:{free_port()}", token=SECRET).exists()
    assert server.requests == []


def write_certificate(file):
    """A self-signed one for 127.0.0.1, followed by its key."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(certificate.public_bytes(pem) + private)
    return file


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"])
def test_a_site_may_have_its_own_authority(variable, cache, record, monkeypatch, tmp_path):
    certificate = write_certificate(tmp_path / "site.pem")
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with nginx(tmp_path, tmp_path / "nginx", certificate=certificate) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        location = "s3://cache" if variable.startswith("AWS") else f"{url}/cache"
        with pytest.raises(UnreachableError, match=r"TLS with .* failed"):
            open_cache(location).exists()
        monkeypatch.setenv(variable, str(certificate))
        index = open_cache(location).index(record.artifact.stack.key, record.artifact.op)
        assert list(index.records) == [record]


@pytest.mark.parametrize("fault", [None, 403, 500, "altered"])
def test_credentials_are_in_no_output(fault, server, record, command, monkeypatch, tmp_path):
    server.fail(fault, below="", times=float("inf") if fault else 0)
    with_password = server.url.replace("//", f"//user:{SECRET}@")
    monkeypatch.setenv("DSPREBUILD_TOKEN", SECRET)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    status = 1 if fault else 0
    outputs = [
        command("list", "--cache", with_password, status=status),
        command("verify", "--cache", with_password, "--json", status=status),
        command("copy", with_password, tmp_path / "copy", status=status),
        command("gc", "--cache", with_password, status=status or 2),
        command("verify", "--cache", f"s3://{BUCKET}/absent", status=1),
        command("list", "--cache", f"{with_password}/?key={SECRET}", status=2),
    ]
    assert SECRET not in str(outputs)
    assert not [file for file in tmp_path.glob("copy/**/*.json") if SECRET in file.read_text()]


def test_a_password_in_an_s3_endpoint_is_not_shown(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:{SECRET}@127.0.0.1:9")
    assert open_cache("s3://bucket").storage.url == "http://127.0.0.1:9/bucket"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:{SECRET}@")
    assert SECRET not in dsprebuild("list", "--cache", "s3://bucket", status=2).stderr
