"""The contract that all three homes keep, and what is special about each."""

import io
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import CorruptError, ForbiddenError, UnreachableError, UsageError
from support.artifacts import STACK, listed_in, make_artifact, make_wheel, open_cache

PATH = "builds/key/1.json"  # a server takes only the paths of a cache


def test_contract(any_cache, tmp_path):
    storage = any_cache.storage
    assert storage.read(PATH) is None
    assert storage.create(PATH, b'{"n":1}')
    assert not storage.create(PATH, b'{"n":2}')
    assert storage.read(PATH) == b'{"n":1}'

    storage.write(PATH, b'{"n":3}')
    assert not storage.update(PATH, lambda current: current.replace(b"3", b"4"))
    assert storage.update(PATH, lambda current: current)
    sink = io.BytesIO(b"what an earlier attempt left")
    assert storage.download(PATH, sink, 7)
    assert sink.getvalue() == b'{"n":4}'
    with pytest.raises(CorruptError, match="6 bytes"):
        storage.read(PATH, 6)

    contested = "builds/key/2.json"
    with ThreadPoolExecutor(8) as pool:
        wins = list(pool.map(lambda number: storage.create(contested, b'{"n":%d}' % number), range(8)))
    assert wins.count(True) == 1
    assert storage.read(contested) == b'{"n":%d}' % wins.index(True)

    binary = os.urandom(2**20)
    record, file = make_wheel(tmp_path, make_artifact(binary=binary), binary)
    assert storage.create(layout.wheel(record.wheel), file)
    assert storage.read(layout.wheel(record.wheel)) == file.read_bytes()


def test_every_home_holds_the_same_bytes(make_cache, publish, tmp_path):
    locations = [make_cache("directory", "plain"), make_cache("s3"), make_cache("server", "served")]
    for location in locations:
        cache = open_cache(location, token=os.environ["DSPREBUILD_TOKEN"])
        kept, withdrawn = publish(cache, arch="8.0"), publish(cache, arch="7.0")
        Publisher(cache).revoke(withdrawn)
        assert listed_in(cache) == [kept]

    def contents(location):
        storage = open_cache(location).storage
        return {entry.path: storage.read(entry.path) for entry in storage.files("") if entry.path[0] != "."}

    assert contents(locations[0]) == contents(locations[1]) == contents(tmp_path / "served")


def test_listing_and_deleting(listable_cache):
    storage = listable_cache.storage
    assert (list(storage.files("a/")), storage.folders("a/")) == ([], [])
    for path in ("a/one/x+y.json", "a/two/deep/index.html", "ab/other"):
        storage.write(path, b"123")
    assert [entry[:2] for entry in storage.files("a/")] == [("a/one/x+y.json", 3), ("a/two/deep/index.html", 3)]
    assert storage.folders("a/") == ["one", "two"]
    storage.delete("a/two/deep/index.html")
    storage.delete("a/two/deep/index.html")
    assert storage.folders("a/") == ["one"]


def test_a_web_server_is_neither_listed_nor_deleted_from():
    storage = open_cache("http://127.0.0.1:9").storage
    for action in (storage.files, storage.folders, storage.delete):
        with pytest.raises(UsageError, match="directory or bucket behind"):
            action("wheels/")


def test_a_published_file_stays_on_a_store_that_ignores_conditions(s3):
    storage = open_cache(s3.bucket()).storage
    storage._client.meta.events.register("provide-client-params.s3.PutObject", drop_condition)
    assert storage.create(PATH, b"first")
    assert not storage.create(PATH, b"second")
    assert storage.read(PATH) == b"first"


def drop_condition(params, **context):
    del params["IfNoneMatch"]


def test_the_rights_of_a_directory_pass_to_its_files(cache, publish):
    cache.storage.root.mkdir()
    cache.storage.root.chmod(0o2775)
    umask = os.umask(0o077)
    try:
        publish(cache)
    finally:
        os.umask(umask)
    modes = {path.name: (path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in cache.storage.root.rglob("*")}
    assert modes.pop("misses") == (True, 0o3775)
    assert set(modes.values()) == {(True, 0o2775), (False, 0o664)}


def test_a_directory_needs_no_hard_links(cache, publish, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    record = publish(cache)
    assert listed_in(cache) == [record]
    assert not cache.storage.create(layout.manifest(record.artifact), b"other")


def test_the_folders_of_a_file_server_are_not_environments(cache, publish):
    (cache.storage.root / "manifests/.snapshot").mkdir(parents=True)
    publish(cache)
    assert cache.stacks() == [STACK.key]


def test_a_missing_bucket_and_wrong_credentials_differ(s3, monkeypatch):
    with pytest.raises(UnreachableError, match=r"no-such-bucket.*not exist"):
        open_cache("s3://no-such-bucket").exists()
    location = s3.bucket()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ForbiddenError, match="SignatureDoesNotMatch"):
        open_cache(location).exists()


def test_a_profile_gives_credentials_and_endpoint(s3, publish, monkeypatch, tmp_path):
    location = s3.bucket()
    record = publish(open_cache(location))
    names = ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    lines = [f"{name.lower().replace('aws_endpoint', 'endpoint')} = {s3.variables[name]}" for name in names]
    (tmp_path / "aws").write_text("\n".join(["[profile site]", *lines]))
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_PROFILE", "site")
    cache = open_cache(location)
    assert cache.storage.url == s3.http_url(location)
    assert listed_in(cache) == [record]


@pytest.mark.parametrize("location", ["ftp://127.0.0.1/x", "s3://", "http://", "file://other/x", "http://127.0.0.1:x/"])
def test_a_malformed_location_is_refused(location):
    with pytest.raises(UsageError, match="not a cache location"):
        open_cache(location)
