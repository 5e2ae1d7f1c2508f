"""Publishers that race or die lose nothing, and large caches list whole."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

import lab
from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.cache.storage.base import Storage
from dsprebuild.cache.storage.directory import DirectoryStorage
from dsprebuild.model import document
from support.artifacts import STACK, listed_in, make_artifact, make_wheel, open_cache
from support.processes import run
from support.server import serving


def indexed(cache):
    """What both a node and pip can find."""
    return {
        record.artifact.id
        for record in listed_in(cache)
        if record.wheel.filename.encode() in (cache.storage.read(layout.page(record.wheel.project)) or b"")
    }


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("directory", "usual"), ("s3", "usual"), ("server", "usual"), ("directory", "careless"), ("s3", "careless")],
)
def test_sixteen_publishers_race_and_half_are_killed(kind, mode, make_cache, command, tmp_path):
    location = make_cache(kind)
    Publisher(open_cache(tmp_path / "home" if kind == "server" else location)).prepare()
    variables = {"PYTHONPATH": lab.CHECKOUT / "tests"}
    script = Path(__file__).with_name("racers.py")
    finished = set(run(sys.executable, script, location, tmp_path / "made", mode, variables=variables).stdout.split())
    assert len(finished) >= 8 * 3

    command("verify", "--cache", location)
    assert finished <= {artifact["id"] for artifact in command("list", "--cache", location, "--json").json["artifacts"]}
    cache = open_cache(location)
    if mode == "careless":  # a killed publisher's last write may be a stale one, until the next publisher comes
        Publisher(cache).prepare()
    assert finished <= indexed(cache)


class Killed(BaseException):
    pass


class Mortal(DirectoryStorage):
    """Has no locks, and calls `before` ahead of each write."""

    update = Storage.update

    def __init__(self, root, before):
        super().__init__(root)
        self._before = before

    def _place(self, draft, path, move):
        self._before(path)
        return super()._place(draft, path, move)


def test_the_next_publisher_finishes_one_that_was_killed_at_any_write(command, tmp_path):
    record, file = make_wheel(tmp_path, make_artifact())
    for fatal in range(9):
        cache, writes = open_cache(tmp_path / str(fatal)), count()

        def before(path, fatal=fatal, writes=writes):
            if next(writes) == fatal:
                raise Killed

        Publisher(cache).prepare()
        with suppress(Killed):
            Publisher(type(cache)(Mortal(cache.storage.root, before))).publish(record, file)
        command("verify", "--cache", cache)

        Publisher(cache).prepare()
        has_manifest = cache.storage.read(layout.manifest(record.artifact)) is not None
        assert indexed(cache) == ({record.artifact.id} if has_manifest else set())
        assert command("verify", "--cache", cache, "--json").json["notes"] == []
    assert next(writes) == 8, "the last round must be one that is not killed"


@pytest.mark.parametrize("contested", ["/ops/fused_adam.json", "/index.html", "/ops.json", "/environments.json"])
def test_a_stale_write_is_made_good(contested, cache, publish, tmp_path):
    """The rivals start and finish between one publisher's read of an index and its write."""
    rivals = []

    def before(path):
        if path.endswith(contested) and not rivals:
            rivals.append(publish(cache, binary=b"rival"))
            rivals.append(publish(cache, "cpu_adam"))
            rivals.append(publish(cache, stack=STACK._replace(python="cp312")))

    record, file = make_wheel(tmp_path, make_artifact())
    Publisher(type(cache)(Mortal(cache.storage.root, before))).publish(record, file)
    assert len(rivals) == 3
    assert indexed(cache) == {each.artifact.id for each in (record, *rivals)}


@pytest.mark.matrix
def test_more_than_a_thousand_artifacts_list_whole(s3, publish, command, tmp_path):
    """All of one op, so that its folder alone takes two pages of a bucket's listing."""
    cache = open_cache(s3.bucket())

    def add_manifest(number):
        binary = str(number).encode()
        record, _ = make_wheel(tmp_path / "made", make_artifact(binary=binary), binary)
        cache.storage.write(layout.manifest(record.artifact), document.dump(**record.to_json()))
        return record.artifact.id

    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(add_manifest, range(1010)))
    ids.add(publish(cache).artifact.id)

    assert {record.artifact.id for record in listed_in(cache)} == ids
    with serving(cache) as url:
        for location in (cache, url):
            assert {each["id"] for each in command("list", "--cache", location, "--json").json["artifacts"]} == ids
