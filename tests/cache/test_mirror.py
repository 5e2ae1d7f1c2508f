"""`serve --upstream`, in front of a real nginx and of each kind of cache."""

import os
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import requests

from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.cache.reader import Cache
from dsprebuild.errors import CorruptError, DiskError, UnreachableError
from dsprebuild.lookups import look_up
from dsprebuild.misses.inbox import open_inbox
from dsprebuild.misses.progress import progress_of
from dsprebuild.model.selection import Obstacle, OpRequest
from dsprebuild_server import mirror as copying
from dsprebuild_server.mirror import Mirror
from support.artifacts import STACK, listed_in, open_cache
from support.misses import fail, make_report, obstacles
from support.nginx import HIDE_ABSENCE, nginx
from support.processes import DSPREBUILD, start
from support.server import running_server, serving, stop, wait_for_port
from support.slurm import until

REQUEST = OpRequest("fused_adam", "cuda")
INDEX = layout.op_index(STACK.key, "fused_adam")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("dsprebuild.cache.storage.base.pause", lambda *_, **__: None)


@pytest.fixture
def site(tmp_path):
    return open_cache(tmp_path / "site")


@pytest.fixture
def mirror(tmp_path, cache, site, monkeypatch):
    """What a server with `--refresh 0` shows of `cache` and `site`, without the server."""
    monkeypatch.setattr(copying, "_PATIENCE_SECONDS", 120)
    return Cache(Mirror(cache.storage, [copying.Upstream(site.storage, cache.storage, tmp_path / "scratch", 0)]))


def test_a_mirror_serves_both_formats_and_passes_misses_on(any_cache, tmp_path, publish, resolver_from):
    record = publish(any_cache, arch="8.0")
    helper = publish(any_cache, "triton_helper", stack=STACK._replace(provider="triton"))
    with serving(tmp_path / "mirror", "--upstream", any_cache) as url:
        assert resolver_from(url).obtain(REQUEST).artifact == record.artifact
        assert {each.wheel for each in listed_in(open_cache(url))} == {record.wheel, helper.wheel}
        open_cache(url).download(helper.wheel, tmp_path / "wheel")
        assert record.wheel.filename in requests.get(f"{url}/simple/{record.wheel.project}/").text
        open_inbox(open_cache(url).storage).add(report := make_report("cpu_adam"))
        until(lambda: open_inbox(any_cache.storage).reports(), "the report to arrive upstream")
        fail(any_cache, report, "an error")
        assert until(lambda: progress_of(open_cache(url), report).failure, "the failure to show").error == "an error"


def test_each_file_is_fetched_once_and_served_on_when_upstream_is_down(tmp_path, site, publish, resolver_from):
    record, never_asked = publish(site, arch="8.0"), publish(site, "cpu_adam")
    paths = [INDEX, layout.wheel(record.wheel), layout.ops_index(STACK.key)]
    with (
        nginx(tmp_path / "site", tmp_path / "nginx", HIDE_ABSENCE) as origin,
        serving(tmp_path / "mirror", "--upstream", origin, "--refresh", 3600) as url,
    ):
        with ThreadPoolExecutor(20) as nodes:
            assert set(nodes.map(lambda path: requests.get(f"{url}/{path}").status_code, paths * 40)) == {200}
        asked = Counter(line.split()[6] for line in (tmp_path / "nginx/access.log").read_text().splitlines())
        assert list(asked.values()) == [1, 1, 1]
        assert open_cache(url).index(STACK.key, "quantizer").records == ()

    with serving(tmp_path / "mirror", "--upstream", origin) as url:
        assert resolver_from(url).obtain(REQUEST).artifact == record.artifact
        for path in (layout.op_index(STACK.key, "cpu_adam"), layout.wheel(never_asked.wheel)):
            assert requests.get(f"{url}/{path}").status_code == 503
        with pytest.raises(UnreachableError, match="The mirror"):
            look_up(resolver_from(url), "cpu", ["fused_adam"])
        assert "not answer" in requests.get(url).text
        assert requests.get(f"{url}/healthz").status_code == 200


@pytest.mark.parametrize("revoker", ["cache", "site"])
def test_both_caches_are_merged_and_a_revocation_in_either_wins(mirror, cache, site, publish, request, revoker):
    own, shared, _, theirs = (
        publish(where, arch=arch) for where, arch in [(cache, "7.0"), (cache, "8.0"), (site, "8.0"), (site, "9.0")]
    )
    publish(site, "cpu_adam")
    assert mirror.ops(STACK.key) == ["cpu_adam", "fused_adam"]
    assert len(mirror.index(STACK.key, "fused_adam").records) == 3
    Publisher(request.getfixturevalue(revoker)).revoke(shared)
    index = mirror.index(STACK.key, "fused_adam")
    assert ({wheel for _, wheel in index.records}, index.revoked) == ({own.wheel, theirs.wheel}, {shared.artifact.id})


def test_a_damaged_wheel_is_not_kept_and_a_revoked_one_is_dropped(tmp_path, mirror, cache, site, publish):
    def pull():
        return mirror.storage.find_wheel(lambda path: cache.storage.read(path), layout.wheel(record.wheel))

    record = publish(site, arch="8.0")
    good = site.storage.read(layout.wheel(record.wheel))
    site.storage.write(layout.wheel(record.wheel), b"damaged")
    with pytest.raises(CorruptError):
        pull()
    site.storage.write(layout.wheel(record.wheel), good)
    assert pull() == good and mirror.index(STACK.key, "fused_adam").records
    Publisher(site).revoke(record)
    assert mirror.index(STACK.key, "fused_adam").revoked
    assert not list((tmp_path / "cache").rglob("*.whl"))


@pytest.mark.parametrize("fault", ["unmounted", "garbage", "other JSON", "hangs"])
def test_a_copy_outlasts_a_fault_upstream(tmp_path, mirror, site, publish, resolver_from, monkeypatch, fault):
    record, node, released = publish(site, arch="8.0"), resolver_from(tmp_path / "unused"), threading.Event()
    node.cache = mirror
    assert obstacles(node.published(OpRequest("fused_adam", "cpu"))) == [Obstacle.BUILDER]
    assert look_up(node, "cpu", ["fused_adam"])[0].miss
    if fault == "unmounted":
        shutil.rmtree(tmp_path / "site")
        (tmp_path / "site").mkdir()
    elif fault == "garbage":
        site.storage.write(INDEX, b"<html>Please log in</html>")
    elif fault == "other JSON":
        site.storage.write(INDEX, b'{"message": "Please log in"}')
    else:
        monkeypatch.setattr(copying, "_PATIENCE_SECONDS", 0)
        monkeypatch.setattr(site.storage, "read", lambda path: released.wait() and None)
    try:
        assert node.published(REQUEST) == record
        with pytest.raises(UnreachableError):
            look_up(node, "cpu", ["fused_adam"])
    finally:
        released.set()


def test_a_disk_that_is_not_mounted_upstream_never_counts_as_empty(tmp_path, mirror, cache, site, publish):
    record = publish(site, arch="8.0")
    shutil.rmtree(tmp_path / "site")
    (tmp_path / "site").mkdir()
    with pytest.raises(UnreachableError):
        mirror.storage.find_wheel(cache.storage.read, layout.wheel(record.wheel))
    with pytest.raises(UnreachableError):
        mirror.index(STACK.key, "fused_adam")


def test_a_full_disk_keeps_no_index_that_lists_what_is_revoked(tmp_path, mirror, cache, site, publish, monkeypatch):
    def refuse(*_):
        raise DiskError("No space left on device.")

    record = publish(site, arch="8.0")
    assert mirror.index(STACK.key, "fused_adam").records
    monkeypatch.setattr(cache.storage, "write", refuse)
    Publisher(site).revoke(record)
    assert mirror.index(STACK.key, "fused_adam").revoked
    shutil.rmtree(tmp_path / "site")
    restarted = Cache(Mirror(cache.storage, [copying.Upstream(site.storage, cache.storage, tmp_path / "scratch", 0)]))
    for each in (mirror, restarted):
        with pytest.raises(UnreachableError):
            each.index(STACK.key, "fused_adam")


def test_a_wheel_that_no_disk_has_room_for_passes_through(tmp_path, site, publish, resolver_from):
    record, disk = publish(site, arch="8.0", binary=os.urandom(2**20)), tmp_path / "disk"
    small = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent", "--size", 2**16, "--perms", 755, "--tmpfs", disk]
    serve = [*DSPREBUILD, "serve", "--cache", disk / "mirror", "--upstream", site, "--port", 0]
    with start(*small, *serve, variables={"TMPDIR": disk}) as server:
        try:
            url = server.stdout.readline().strip()
            wait_for_port(urlsplit(url).port, server)
            assert resolver_from(url).obtain(REQUEST).artifact == record.artifact
        finally:
            stop(server)


def test_a_server_removes_what_a_killed_one_left_in_tmpdir_and_nothing_else(tmp_path):
    (users := tmp_path / "tmp/dsprebuild-serve-my_notes").mkdir(parents=True)
    variables = {"TMPDIR": users.parent}
    with serving(tmp_path / "mirror", variables=variables):
        in_use = set(users.parent.iterdir())
        with running_server(tmp_path / "mirror", variables=variables) as killed:
            killed.process.kill()
        [left] = set(users.parent.iterdir()) - in_use
        with serving(tmp_path / "mirror", variables=variables):
            assert [each.exists() for each in (left, *in_use)] == [False, True, True]


def test_records_and_revocations_pass_through(mirror, site, publish):
    Publisher(site).revoke(publish(site, arch="8.0"))
    publish(site, arch="9.0")
    paths = [layout.MARKER, *site.storage.paths(layout.MANIFESTS), *site.storage.paths(layout.INDEXES)]
    assert [mirror.storage.read(path) for path in paths] == [site.storage.read(path) for path in paths]
