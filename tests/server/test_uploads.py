"""What the server takes, and that whatever it refuses changes nothing."""

import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import requests

from dsprebuild.cache import layout
from dsprebuild.cache.contents import wheel_metadata
from dsprebuild.cache.publisher import Publisher, describe_wheel
from dsprebuild.errors import CorruptError, ForbiddenError
from dsprebuild.model import document
from dsprebuild.node.hashing import content_of
from support.artifacts import STACK, make_artifact, make_wheel, open_cache, publish


@pytest.fixture
def fresh(tmp_path):
    """A record and its wheel, which no other test has published."""
    return make_wheel(tmp_path, make_artifact(recipe=os.urandom(8).hex()))


def manifest_of(record):
    return document.dump(**record.to_json())


def upload_wheel(site, record, file):
    assert site.put(layout.wheel(record.wheel), file.read_bytes()).status_code == 201
    assert site.put(layout.wheel_metadata(record.wheel), wheel_metadata(file)).status_code == 201


def refused(site, status, path, data, **headers):
    before = site.files()
    response = site.put(path, data, **headers)
    assert (response.status_code, site.files()) == (status, before), response.text
    return response.text


def listed(site, op="fused_adam"):
    return site.cache.index(STACK.key, op).records


def test_publishing_gives_the_same_files_as_a_directory(site, tmp_path, hook_wheel):
    direct = tmp_path / "direct"
    for cache in (site.cache, open_cache(direct)):
        publish(cache, tmp_path, "same", arch="8.0")
        Publisher(cache).revoke(publish(cache, tmp_path, "same", arch="9.0"))
        Publisher(cache).publish_hook(hook_wheel)
    names = [file.relative_to(direct) for file in direct.glob("[!.]*/**/*") if file.is_file()]
    names = [name for name in names if name.name not in ("ops.json", "environments.json")]  # other tests add to them
    names = [name for name in names if name.parts[0] != "hook"]  # which holds the time of publishing
    assert len(names) == 12
    assert [(site.root / name).read_bytes() for name in names] == [(direct / name).read_bytes() for name in names]


@pytest.mark.parametrize("authorization", [None, "", "Bearer", "Bearer wrong", "Basic !!", "Basic é", "publish-secret"])
def test_no_token_or_a_wrong_one(site, fresh, authorization):
    record, file = fresh
    refused(site, 401, layout.wheel(record.wheel), file.read_bytes(), authorization=authorization)


def test_the_client_explains_a_wrong_token(site, tmp_path):
    with pytest.raises(ForbiddenError, match="token that may publish"):
        publish(open_cache(site.url, token="wrong"), tmp_path)


@pytest.mark.parametrize(
    "path",
    [
        "../outside.json",
        "%2e%2e/outside.json",
        "builds/../../outside.json",
        "builds/..%2f../outside.json",
        "builds/.hidden/x.json",
        "builds/a/b/c.json",
        "builds/a/x%00.json",
        f"builds/{'a' * 300}/x.json",
        "/builds/a/x.json",
        ".drafts/x",
        "pending/x.json",
        "index/environments.json",
        "simple/dsprebuild/index.html",
        "simple/dsprebuild/",
        "wheels/0123456789abcdef/torch-9.0-py3-none-any.whl",
        "",
    ],
)
def test_a_path_that_clients_may_not_write(site, path):
    refused(site, 400, path, b"{}")


@pytest.mark.parametrize("digest", [None, "short", "0" * 64])
def test_a_wrong_hash(site, fresh, digest):
    record, file = fresh
    assert "X-Content-SHA256" in refused(
        site, 400, layout.wheel(record.wheel), file.read_bytes(), x_content_sha256=digest
    )


def test_a_wheel_must_be_one_and_lie_under_its_digest(site, fresh):
    record, file = fresh
    assert "belongs at" in refused(site, 422, f"wheels/{'0' * 16}/{file.name}", file.read_bytes())
    path = layout.wheel(record.wheel._replace(content=content_of(b"text")))
    assert "is not a wheel" in refused(site, 422, path, b"text")


def test_size_limits(site, fresh, tmp_path):
    path = layout.wheel(fresh[0].wheel)
    assert "1,000,000 bytes" in refused(site, 413, path, bytes(1_000_001))
    refused(site, 413, path, iter([bytes(600_000)] * 2), x_content_sha256="0" * 64)  # with no Content-Length
    refused(site, 413, "builds/key/0.json", b"{}" + b" " * 2**14)
    with pytest.raises(CorruptError, match="--max-upload"):
        publish(site.cache, tmp_path, binary=os.urandom(8_000_000))


def test_an_upload_that_is_cut_short(site, fresh):
    record, file = fresh
    before, path, data = site.files(), layout.wheel(record.wheel), file.read_bytes()
    head = (
        f"PUT /{path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {site.token}\r\nIf-None-Match: *\r\n"
        f"X-Content-SHA256: {hashlib.sha256(data).hexdigest()}\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", urlsplit(site.url).port), timeout=60) as connection:
        connection.sendall(head.encode() + data[:100])
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1000)
    assert site.files() == before
    assert site.put(path, data).status_code == 201


def test_a_manifest_comes_after_its_wheel_and_metadata(site, fresh):
    record, file = fresh
    path, metadata_path = layout.manifest(record.artifact), layout.wheel_metadata(record.wheel)
    assert ".whl first" in refused(site, 422, path, manifest_of(record))
    assert ".whl first" in refused(site, 422, metadata_path, wheel_metadata(file))
    site.put(layout.wheel(record.wheel), file.read_bytes())
    assert ".metadata first" in refused(site, 422, path, manifest_of(record))
    assert "not the METADATA" in refused(site, 422, metadata_path, b"Requires-Dist: torch==1.0\n")
    site.put(metadata_path, wheel_metadata(file))
    assert site.put(path, manifest_of(record)).status_code == 201
    assert record in listed(site)


def test_a_manifest_must_describe_its_wheel(site, fresh, tmp_path):
    record, file = fresh
    upload_wheel(site, record, file)
    path = layout.manifest(record.artifact)
    assert "belongs at" in refused(site, 422, path.replace("fused_adam", "cpu_adam"), manifest_of(record))
    resized = record._replace(wheel=record.wheel._replace(content=record.wheel.content._replace(size=1)))
    assert "hashes and sizes" in refused(site, 422, path, manifest_of(resized))
    swapped, other_file = make_wheel(tmp_path / "other", record.artifact, b"BINARY")
    upload_wheel(site, swapped, other_file)
    assert "wrong hash" in refused(site, 422, path, manifest_of(swapped))


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff", b"[" * 10_000], ids=len)
def test_documents_must_be_well_formed(site, fresh, data):
    artifact = fresh[0].artifact
    paths = [layout.MARKER, layout.manifest(artifact), layout.revocation(artifact), "hook/1.json", "builds/a/0.json"]
    for path in paths:
        refused(site, 422, path, data)


def test_a_newer_format_is_refused(site):
    assert "Upgrade" in refused(site, 422, layout.MARKER, b'{"format": 2}')


def test_nothing_is_overwritten_or_deleted(site, fresh, tmp_path):
    record, file = fresh
    Publisher(site.cache).publish(record, file)
    rival, rival_file = make_wheel(tmp_path / "rival", record.artifact, extra={"more": b""})
    upload_wheel(site, rival, rival_file)
    path = layout.manifest(record.artifact)
    refused(site, 412, path, manifest_of(rival))
    refused(site, 428, path, manifest_of(rival), if_none_match=None)
    refused(site, 412, layout.wheel(record.wheel), file.read_bytes())
    for method in ("DELETE", "POST"):
        assert requests.request(method, f"{site.url}/{path}", auth=("x", site.token)).status_code == 405
    assert record in listed(site)


def test_a_repeated_manifest_finishes_the_indexing(site, fresh):
    record, file = fresh
    upload_wheel(site, record, file)
    open_cache(site.root).storage.create(layout.manifest(record.artifact), manifest_of(record))
    assert record not in listed(site)
    assert site.put(layout.manifest(record.artifact), manifest_of(record)).status_code == 412
    assert record in listed(site)
    assert record.wheel.filename in site.get(f"simple/{record.wheel.project}/").text


def test_a_revocation_also_bars_what_is_published_later(site, fresh):
    record, file = fresh
    publisher = Publisher(site.cache)
    assert [publisher.revoke(record), publisher.revoke(record)] == [True, False]
    publisher.publish(record, file)
    assert record not in listed(site)


def test_a_hook_is_dsprebuilds_own_wheel(site, fresh, hook_wheel):
    record, file = fresh
    upload_wheel(site, record, file)
    data = document.dump(wheel=record.wheel.to_json())
    assert "dsprebuild itself" in refused(site, 422, layout.hook(record.wheel), data)
    absent = describe_wheel(hook_wheel)._replace(filename="dsprebuild-9+h1-py3-none-any.whl")
    assert ".whl first" in refused(site, 422, layout.hook(absent), document.dump(wheel=absent.to_json()))


def test_racing_publishers_lose_nothing(site, tmp_path):
    with ThreadPoolExecutor(16) as pool:
        records = list(pool.map(lambda n: publish(site.cache, tmp_path, "raced", recipe=str(n)), range(16)))
    assert {record.artifact.id for record in listed(site, "raced")} == {record.artifact.id for record in records}


def test_a_build_claim_has_one_winner_and_is_never_stale(site):
    path = "builds/some-key_1.0/0.json"
    assert site.get(path).status_code == 404
    with ThreadPoolExecutor(16) as pool:
        wins = list(pool.map(lambda n: site.cache.storage.create(path, document.dump(node=n)), range(16)))
    assert wins.count(True) == 1
    assert site.get(path).json()["node"] == wins.index(True)
    for beat in range(5):
        site.cache.storage.write(path, document.dump(beat=beat))
        assert site.get(path).json()["beat"] == beat
    assert site.get(path).headers["Cache-Control"] == "no-store"
