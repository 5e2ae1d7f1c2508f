"""A directory cache on a disk that many users share."""

import os
import shlex
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.doctor.checkup.connection import check_cache
from dsprebuild.errors import ForbiddenError
from dsprebuild.misses import reporting
from dsprebuild.misses.build import build_once
from dsprebuild.misses.inbox import SLOTS, open_inbox
from dsprebuild.misses.job import advise_job
from dsprebuild.misses.reporting import report_miss
from dsprebuild.model.selection import OpRequest
from support.artifacts import STACK, open_cache, settings
from support.misses import make_report
from support.processes import DSPREBUILD, dsprebuild, run

REQUEST = OpRequest("fused_adam", "cuda")
NOBODY = 65534


@pytest.fixture
def scratch(monkeypatch):
    """A folder like /tmp."""
    monkeypatch.setattr(reporting, "_LIMIT_SECONDS", 120)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


@pytest.fixture
def shared_cache(scratch, as_root):
    (scratch / "ops").mkdir()
    (scratch / "ops").chmod(0o755)
    Publisher(cache := open_cache(scratch / "ops")).prepare()
    return cache


@contextmanager
def as_user(uid):
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


def on_a_small_disk(folder, script):
    """Run a shell script in a new folder of 1 MiB, in which `fill` takes all the room and `ours` is dsprebuild."""
    small = ["bwrap", "--dev-bind", "/", "/", "--size", 2**20, "--perms", 755, "--tmpfs", folder, "--chdir", folder]
    start = f'fill() {{ cat /dev/zero > "$1" || true; }}; ours() {{ {shlex.join(DSPREBUILD)} "$@"; }}; '
    return run(*small, "sh", "-ec", start + script)


def test_a_job_makes_no_cache_that_others_can_reach(scratch, resolver_from):
    node = resolver_from(scratch / "ops", on_miss="build")
    miss = node.obtain(REQUEST)
    report_miss(node, miss, advice := advise_job(node, miss))
    assert os.listdir(scratch) == []
    with pytest.raises(ForbiddenError):
        build_once(node, REQUEST, advice, (), 0)
    assert os.listdir(scratch) == []


def test_a_cache_that_is_made_with_an_open_umask_serves_jobs(tmp_path, publish, resolver_from):
    previous = os.umask(0)
    try:
        record = publish(open_cache(tmp_path / "new/ops"))
    finally:
        os.umask(previous)
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in ("new", "new/ops")} == {0o775}
    assert resolver_from(tmp_path / "new/ops").obtain(REQUEST).artifact == record.artifact


def test_nothing_that_is_published_can_be_written_by_all(scratch, publish):
    publish(open_cache(scratch))
    assert [path for path in scratch.rglob("*") if path.stat().st_mode & 0o002] == []


def test_a_cache_that_all_can_write_serves_only_nodes_with_keys(scratch, cache, publish, resolver_from, make_key):
    key = make_key("site")
    record = publish(open_cache(scratch), arch="8.0", key=key.private)
    for node in (resolver_from(scratch), resolver_from(cache, upstream=scratch)):
        with pytest.raises(ForbiddenError, match="chmod -R o-w"):
            node.obtain(REQUEST)
    with pytest.raises(ForbiddenError):
        list(check_cache(settings(cache=scratch)))
    assert "chmod -R o-w" in dsprebuild("serve", "--cache", scratch, "--port", 0, status=1, timeout=60).stderr
    assert resolver_from(scratch, trusted_keys=key.public_file).obtain(REQUEST).artifact == record.artifact


def test_a_reader_can_write_nothing_until_the_owner_says_so(shared_cache, command):
    with as_user(NOBODY), pytest.raises(ForbiddenError):
        open_inbox(shared_cache.storage).add(make_report())
    run("sh", "-c", command("misses", "--cache", shared_cache).stderr.split("`")[1])
    with as_user(NOBODY):
        open_inbox(shared_cache.storage).add(make_report())
    assert len(open_inbox(shared_cache.storage).reports()) == 1


def test_one_users_reports_crowd_out_no_others(shared_cache):
    os.chmod(f"{shared_cache}/misses", 0o1777)
    inbox = open_inbox(shared_cache.storage)
    with as_user(NOBODY):
        for number in range(3 * SLOTS):
            inbox.add(make_report(f"flood{number}", times=1000))
    with as_user(NOBODY - 1):
        for number in range(50):
            inbox.add(make_report(f"real{number}"))
    inbox.sweep()
    assert sum(report.op.startswith("real") for report in inbox.reports()) == 50


def test_a_user_who_takes_anothers_names_does_not_silence_them(shared_cache):
    os.chmod(f"{shared_cache}/misses", 0o1777)
    for number in range(SLOTS):
        for name in (f"{number:03x}.json", f"{number:03x}-{NOBODY}.json"):
            Path(f"{shared_cache}/misses", name).touch()
    with as_user(NOBODY):
        open_inbox(shared_cache.storage).add(make_report())
    assert len(open_inbox(shared_cache.storage).reports()) == 1


@pytest.mark.slow
def test_failed_extensions_push_out_no_miss_that_a_worker_can_build(scratch):
    Publisher(cache := open_cache(scratch)).prepare()
    (inbox := open_inbox(cache.storage)).add(make_report())
    for number in range(3 * SLOTS):
        inbox.add(make_report(f"extension_{number:04x}", stack=STACK._replace(provider="extension")))
    assert [report.op for report in inbox.reports() if not report.is_extension] == ["fused_adam"]


def test_junk_that_fills_the_disk_stops_no_revocation_and_is_named(tmp_path, cache, publish):
    record = publish(cache, binary=os.urandom(2**17))
    script = f"""cp -a {cache} ops; fill ops/misses/junk; export DSPREBUILD_CACHE=$PWD/ops
        ours revoke {record.artifact.id}; test -s ops/{layout.revocation(record.artifact)}
        ours gc --delete; ours verify || test -s ops/misses/junk"""
    assert "ops/misses/junk" in on_a_small_disk(tmp_path / "disk", script).stdout


def test_keygen_on_a_full_disk_leaves_nothing_in_the_way(tmp_path):
    ended = on_a_small_disk(tmp_path / "disk", "fill junk; ours keygen key || rm junk; ls; ours keygen key --json")
    assert "No space" in ended.stderr and ended.stdout.startswith("{")


@pytest.mark.parametrize("pattern", ["", "wheels", "manifests/**/*.json", "**/*"])
def test_verify_reports_what_all_can_write_with_the_cure(cache, publish, command, pattern):
    publish(cache)
    (reports := cache.storage.root / "misses").mkdir(exist_ok=True)
    reports.chmod(0o1777)
    command("verify")
    for path in cache.storage.root.glob(pattern) if pattern else [cache.storage.root]:
        path.chmod(path.stat().st_mode | 0o022)
    [problem] = command("verify", "--json", status=1).json["problems"]
    run("sh", "-c", problem.split("`")[1])
    command("verify")
