"""What the prologs decide, with no Slurm and no real environment."""

import os
import time

import pytest

from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import ForbiddenError
from dsprebuild.messages import send_to
from dsprebuild.slurm import prolog, staging, task_prolog
from support import artifacts
from support.faults import faulty_server
from support.slurm import USER


@pytest.fixture
def cache(tmp_path):
    return artifacts.open_cache(tmp_path / "cache")


@pytest.fixture
def record(cache, tmp_path):
    return artifacts.publish(cache, tmp_path, "cpu_adam")


@pytest.fixture
def server(cache, record, tmp_path, monkeypatch):
    environment = artifacts.stand_in_environment(tmp_path / "env")
    monkeypatch.setattr(task_prolog, "find_environment", lambda *_: environment)
    monkeypatch.setattr("dsprebuild.cache.storage.base.random.uniform", lambda low, high: 0)
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    with faulty_server(cache.storage.root) as server:
        monkeypatch.setenv("DSPREBUILD_CACHE", server.url)
        yield server


def prepare(ops=None, *, must_hit=False):
    """Whether the job may start, and what it was told."""
    send_to((said := []).append)
    return task_prolog._prepare(task_prolog.Task(None, ops, must_hit, 60)), "\n".join(said)


def held(tmp_path):
    return sorted(file.stem for file in (tmp_path / "store").rglob("*.so"))


def let_an_hour_pass(monkeypatch):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3600)


def test_a_job_that_must_hit_ignores_the_pause_and_gets_the_normal_timeout(server, monkeypatch, tmp_path):
    monkeypatch.setattr(staging, "_REQUEST_SECONDS", 0.01)
    monkeypatch.setenv("DSPREBUILD_TIMEOUT", "60")
    server.fail("silent", below="")
    assert "within 0.01 s" in prepare()[1]
    server.heal()
    assert "Not asking again" in prepare()[1]
    monkeypatch.setattr(task_prolog, "with_short_timeout", None)
    assert prepare(must_hit=True)[0] and held(tmp_path) == ["cpu_adam"]


@pytest.mark.parametrize("ops", [None, "cpu_adam"])
def test_revocations_reach_a_node_once_its_last_check_is_old(server, cache, record, monkeypatch, tmp_path, ops):
    prepare(ops)
    Publisher(cache).revoke(record)
    server.requests.clear()
    prepare(ops)
    assert server.requests == [] and held(tmp_path) == ["cpu_adam"]
    let_an_hour_pass(monkeypatch)
    assert prepare(ops)[0] and held(tmp_path) == []
    assert not prepare(ops, must_hit=True)[0]


def test_a_check_that_fails_stops_no_job_and_one_that_succeeds_lasts(server, monkeypatch):
    prepare(must_hit=True)
    let_an_hour_pass(monkeypatch)
    server.fail(500, below="")
    may_start, said = prepare(must_hit=True)
    assert may_start and "Keeping this node's ops" in said
    let_an_hour_pass(monkeypatch)
    server.heal()
    prepare()
    server.requests.clear()
    assert prepare(must_hit=True)[0] and server.requests == []


@pytest.mark.parametrize("must_hit", [False, True])
def test_a_damaged_op_is_reported_and_the_others_are_staged(server, cache, tmp_path, must_hit):
    cache.storage.write(layout.wheel(artifacts.publish(cache, tmp_path, "async_io").wheel), b"")
    may_start, said = prepare(must_hit=must_hit)
    assert (may_start, held(tmp_path)) == (not must_hit, ["cpu_adam"]) and "is truncated" in said


@pytest.mark.parametrize("theirs", ["link", "next", "real"])
def test_root_makes_no_store_by_way_of_what_a_user_owns(as_root, tmp_path, theirs):
    (tmp_path / "real").mkdir(0o755)
    (tmp_path / "next").symlink_to("real")
    (tmp_path / "link").symlink_to(tmp_path / "next")
    assert prolog._site_store(tmp_path / "link/fine").root.is_dir()
    os.lchown(tmp_path / theirs, USER.pw_uid, USER.pw_gid)
    with pytest.raises(ForbiddenError, match=f"can change {tmp_path / theirs},"):
        prolog._site_store(tmp_path / "link/new/store")
    assert os.listdir(tmp_path / "real") == ["fine"]
