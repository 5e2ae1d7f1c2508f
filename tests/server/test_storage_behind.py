"""The server in front of a private bucket, and of storage that fails."""

import asyncio
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import CorruptError, DiskError, UnreachableError
from dsprebuild.model import document
from dsprebuild_server.batching import Batched
from dsprebuild_server.spool import Spool
from support.artifacts import listed_in, open_cache, publish
from support.minio import minio
from support.processes import dsprebuild
from support.server import running_server

TOKEN = {"DSPREBUILD_TOKEN": "secret"}


def test_a_private_bucket(tmp_path, hook_wheel):
    with minio(tmp_path / "minio") as s3:
        failure = dsprebuild("serve", "--port", 0, "--cache", "s3://absent", variables=s3.variables, status=1)
        assert "does not exist" in failure.stderr
        location = s3.bucket() + "/team/ops"
        with running_server(location, variables=s3.variables | TOKEN) as server:
            cache = open_cache(server.url, token="secret")
            record = publish(cache, tmp_path, arch="8.0")
            Publisher(cache).publish_hook(hook_wheel)
            path = layout.wheel(record.wheel)
            assert requests.get(f"{s3.http_url(location)}/{path}").status_code == 403

            assert listed_in(cache) == [record]
            cache.download(record.wheel, tmp_path / "copy.whl")
            assert requests.get(f"{server.url}/{path}", headers={"Range": "bytes=0-1"}).content == b"PK"
            assert requests.get(f"{server.url}/{path.replace('sm80', 'sm90')}").status_code == 404
            assert requests.get(f"{server.url}/simple/dsprebuild-unknown/").status_code == 404
            assert record.wheel.project in requests.get(f"{server.url}/simple/").text
            home = requests.get(server.url).text
            assert f"pip install -r {server.url}/pins/" in home
            assert s3.endpoint not in home

            with ThreadPoolExecutor(8) as pool:
                wins = pool.map(lambda n: cache.storage.create("builds/k/0.json", document.dump(n=n)), range(8))
            assert sum(wins) == 1
            Publisher(cache).revoke(record)
            assert not listed_in(cache)


def test_failing_storage_is_503_until_it_is_mended(site, tmp_path):
    record = publish(site.cache, tmp_path)
    marker = site.root / layout.MARKER
    marker.rename(tmp_path / "marker")
    marker.symlink_to(marker)  # which even root cannot read
    for path in ("healthz", layout.MARKER):
        response = site.get(path)
        assert response.status_code == 503
        assert str(site.root) not in response.text
    assert site.get("simple/torch/").status_code == 404
    assert f"cache at {site.root}" in site.server.log.read_text()
    assert site.metric("dsprebuild_faults_total") == 2
    (tmp_path / "marker").replace(marker)
    assert site.get("healthz").text == "ok\n"
    assert listed_in(site.cache) == [record]


def test_a_full_disk_is_named_and_the_next_upload_works(site, tmp_path):
    binary, pid = os.urandom(500_000), site.server.process.pid
    usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (100_000, usual[1]))
    try:
        with pytest.raises(DiskError, match="is full"):
            publish(site.cache, tmp_path, "large", binary=binary)
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
    assert publish(site.cache, tmp_path, "large", binary=binary) in listed_in(site.cache)


def test_the_spool_keeps_good_copies_within_its_capacity(tmp_path, monkeypatch):
    monkeypatch.setattr("dsprebuild_server.spool._IN_USE_SECONDS", 0)
    cache, folder = open_cache(tmp_path / "bucket"), tmp_path / "spool"
    folder.mkdir()
    paths = [layout.wheel(publish(cache, tmp_path, recipe=str(n)).wheel) for n in range(4)]
    stored = [tmp_path / "bucket" / path for path in paths]
    spool = Spool(cache.storage, folder, capacity=stored[0].stat().st_size * 5 // 2)
    copies = [spool.find(paths[n]).path for n in (0, 1, 0, 2)]
    assert set(folder.iterdir()) == {copies[0], copies[3]}

    stored[0].unlink()
    assert spool.find(paths[0]).path == copies[0]
    good = stored[3].read_bytes()
    stored[3].write_bytes(b"altered")
    with pytest.raises(CorruptError, match="was altered"):
        spool.find(paths[3])
    stored[3].write_bytes(good)
    assert spool.find(paths[3]).path.read_bytes() == good


def test_a_crowd_shares_a_read_that_began_after_it_asked():
    began, may_end, reads = threading.Event(), threading.Event(), []

    def read(key):
        reads.append(key)
        number = len(reads)
        began.set()
        may_end.wait(60)
        if number == 1:
            raise UnreachableError("the first read fails")
        return number

    async def ask():
        batched = Batched(read)
        first = asyncio.create_task(batched("key"))
        await asyncio.to_thread(began.wait, 60)
        crowd = [asyncio.create_task(batched("key")) for _ in range(100)]
        await asyncio.sleep(0)
        crowd.pop().cancel()
        may_end.set()
        return await asyncio.gather(first, *crowd, return_exceptions=True)

    first, *crowd = asyncio.run(ask())
    assert isinstance(first, UnreachableError)
    assert (crowd, len(reads)) == ([2] * 99, 2)


def test_a_cache_that_is_gone_is_unhealthy_and_a_cleaned_tmp_stops_nothing(site, tmp_path):
    assert site.get("healthz").status_code == 200
    site.root.rename(tmp_path / "unmounted")
    assert site.get("healthz").status_code == 503
    (tmp_path / "unmounted").rename(site.root)

    shutil.rmtree(next(site.server.log.parent.glob("dsprebuild-serve-*")))
    assert publish(site.cache, tmp_path, "cpu_lion") in listed_in(site.cache)
