"""Nodes report what they miss, and `misses` shows it."""

import itertools
import json
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsprebuild.cache.publisher import Publisher
from dsprebuild.cache.storage.directory import make_misses_folder
from dsprebuild.errors import CorruptError, DiskError, ForbiddenError, MissError, NewerFormatError, UsageError
from dsprebuild.lookups import look_up, obtain_ops
from dsprebuild.misses import inbox, reporting
from dsprebuild.misses.inbox import SLOTS, open_inbox
from dsprebuild.misses.report import MAX_BYTES, MissReport
from dsprebuild.model.selection import OpRequest
from dsprebuild.resolver.stores import WritableStore
from support.artifacts import SOURCE, STACK, open_cache
from support.misses import fail, make_report

REQUEST = OpRequest("fused_adam", "cuda")
FIELDS = json.loads(make_report().dump())


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not lose a report."""
    monkeypatch.setattr(reporting, "_LIMIT_SECONDS", 120)


def miss(node, request=REQUEST):
    """Miss as a command does, which reports it. Returns the advice."""
    [lookup] = obtain_ops(node, request.accelerator, [request.op])
    assert lookup.miss
    return lookup.miss


def reports_in(cache):
    return open_inbox(cache.storage).reports()


def test_a_miss_is_seen_until_it_is_built(any_cache, resolver_from, publish, command, monkeypatch):
    monkeypatch.setattr(reporting, "_QUIET_SECONDS", 0)
    publish(any_cache, arch="9.0")
    for _ in range(2):
        miss(resolver_from(any_cache))  # It has no token.
    [row] = command("misses", "--cache", any_cache, "--json").json["misses"]
    assert (row["op"], row["archs"], row["version"], row["count"]) == ("fused_adam", ["8.0"], "0.15.4", 2)
    assert (row["environment"], row["built"], row["state"]) == (STACK.to_json(), False, "missing")
    assert "arch 8.0" in row["reason"]
    cure = f"dsprebuild build --ops fused_adam --arch '8.0' --cpu {row['cpu_level']} --accelerator cuda"
    assert row["command"] == f"{cure} --cache {any_cache}"
    assert row["command"] in command("misses", "--cache", any_cache).stdout

    record = publish(any_cache, arch="8.0")
    [row] = command("misses", "--cache", any_cache, "--json").json["misses"]
    assert (row["built"], row["artifacts"]) == (True, [record.artifact.id])


def test_a_build_that_the_node_refused_does_not_count_as_built(tmp_path, cache, resolver_from, publish, command):
    publish(cache, arch="8.0")
    (tmp_path / "env/site-packages/deepspeed" / SOURCE).write_text("// patched\n")
    miss(resolver_from(cache))
    assert [row["built"] for row in command("misses", "--json").json["misses"]] == [False]


def test_a_build_for_another_release_does_not_count_as_built(cache, publish, command):
    publish(cache, arch="8.0")
    open_inbox(cache.storage).add(make_report(version="0.20.3"))
    assert [row["built"] for row in command("misses", "--json").json["misses"]] == [False]


def test_a_nodes_ranks_report_once_and_many_nodes_leave_one_file(tmp_path, cache, resolver_from):
    with ThreadPoolExecutor(8) as ranks:
        list(ranks.map(miss, [resolver_from(cache) for _ in range(8)]))
    [report] = reports_in(cache)
    assert report.times == 1
    with ThreadPoolExecutor(8) as nodes:
        list(nodes.map(open_inbox(cache.storage).add, [report] * 200))
    assert len(reports_in(cache)) == len(os.listdir(tmp_path / "cache/misses")) == 1


def test_a_report_holds_no_secret_and_no_path(tmp_path, cache, resolver_from):
    miss(resolver_from(cache, token="secret-token"))
    [file] = (tmp_path / "cache/misses").iterdir()
    assert json.loads(file.read_bytes()).keys() == FIELDS.keys()
    assert "secret" not in file.read_text() and str(tmp_path) not in file.read_text()


def test_no_report_is_left_if_that_is_switched_off_or_by_status(tmp_path, cache, resolver_from):
    miss(resolver_from(cache, report_misses=False))
    look_up(resolver_from(cache), "cuda", ["fused_adam"])
    assert not (tmp_path / "cache").exists()


def test_a_miss_reaches_the_upstream_caches_that_take_reports(tmp_path, cache, resolver_from, publish):
    site, closed = open_cache(tmp_path / "site"), open_cache(tmp_path / "closed")
    for each in (site, closed):
        publish(each, "cpu_adam")
        make_misses_folder(each.storage)
    (tmp_path / "closed/misses").rmdir()
    miss(resolver_from(cache, upstream=f"{site},{closed}"))
    assert [len(reports_in(each)) for each in (cache, site, closed)] == [1, 1, 0]


@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_a_cache_that_takes_no_report_does_not_change_the_miss(cache, resolver_from, monkeypatch, fault):
    released = threading.Event()
    monkeypatch.setattr(reporting, "_LIMIT_SECONDS", 0.05)
    monkeypatch.setattr(reporting, "open_inbox", lambda _: released.wait() if fault == "hangs" else 1 / 0)
    assert isinstance(miss(resolver_from(cache)).error(), MissError)
    released.set()


def test_all_reports_of_a_process_share_one_time_limit(cache, resolver_from, monkeypatch):
    def lock(path, wait):
        waits.append(wait)
        return nullcontext(True)

    waits, released, node = [], threading.Event(), resolver_from(cache)
    monkeypatch.setattr(reporting, "_LIMIT_SECONDS", 0.05)
    monkeypatch.setattr(reporting, "best_effort_lock", lock)
    monkeypatch.setattr(reporting, "open_inbox", lambda _: released.wait())
    for op in ("fused_adam", "cpu_adam", "quantizer"):
        miss(node, OpRequest(op, "cuda"))
    released.set()
    assert waits == [0.05, 0, 0]


def test_a_store_that_is_full_or_slow_holds_up_neither_the_report_nor_the_job(cache, resolver_from, monkeypatch):
    def keep_note(store, topic, *_):
        if topic == "reported":
            writers.append(threading.current_thread())
            raise DiskError("The disk is full.")

    writers = []
    monkeypatch.setattr(WritableStore, "keep_note", keep_note)
    miss(resolver_from(cache))
    assert len(reports_in(cache)) == 1 and [writer.daemon for writer in writers] == [True]


def test_a_user_who_may_only_read_the_cache_reports_and_replaces_nothing(as_root, publish):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        publish(cache := open_cache(folder))
        mine = open_inbox(cache.storage)
        os.chmod(f"{folder}/misses", 0o1777)
        mine.add(make_report())
        [roots] = Path(folder, "misses").iterdir()
        os.seteuid(65534)
        try:
            open_inbox(cache.storage).add(make_report())
            for file in (roots, Path(folder, "dsprebuild.json")):
                with pytest.raises(PermissionError):
                    file.unlink()
        finally:
            os.seteuid(0)
        assert [report.times for report in mine.reports()] == [2]


def test_a_node_that_may_put_only_reports_into_a_bucket_reports(s3, resolver_from, publish, monkeypatch):
    bucket = open_cache(s3.bucket())
    publish(bucket, arch="9.0")
    files = f"arn:aws:s3:::{str(bucket).removeprefix('s3://')}"
    rights = {"s3:GetObject": f"{files}/*", "s3:PutObject": f"{files}/misses/*"}
    rules = [{"Effect": "Allow", "Action": action, "Resource": resource} for action, resource in rights.items()]
    with closing(boto3.client("sts", endpoint_url=s3.endpoint, region_name="us-east-1")) as sts:
        policy = json.dumps({"Version": "2012-10-17", "Statement": rules})
        keys = sts.assume_role(RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="node", Policy=policy)["Credentials"]
    with monkeypatch.context() as node:
        for variable, key in [
            ("ACCESS_KEY_ID", "AccessKeyId"),
            ("SECRET_ACCESS_KEY", "SecretAccessKey"),
            ("SESSION_TOKEN", "SessionToken"),
        ]:
            node.setenv(f"AWS_{variable}", keys[key])
        miss(resolver_from(bucket))
        with pytest.raises(ForbiddenError):
            publish(open_cache(bucket), arch="8.0")
    assert [report.op for report in reports_in(bucket)] == ["fused_adam"]


@pytest.mark.slow
def test_a_flood_fills_only_the_slots_and_a_real_miss_still_gets_in(tmp_path, cache):
    Publisher(cache).prepare()
    box = open_inbox(cache.storage)
    for number in range(3 * SLOTS):
        box.add(make_report(f"op{number}"))
    box.add(make_report(times=2))
    assert len(os.listdir(tmp_path / "cache/misses")) <= SLOTS
    box.sweep()
    assert box.reports()[0].op == "fused_adam"


def test_reports_expire(listable_cache, monkeypatch):
    Publisher(listable_cache).prepare()
    box, now = open_inbox(listable_cache.storage), time.time()
    box.add(make_report(last=now + 10**8))
    assert box.reports()[0].last < now + 3600
    monkeypatch.setattr(inbox, "LIFETIME_SECONDS", -3600)
    assert box.reports() == []
    box.sweep()
    assert list(listable_cache.storage.files("misses/")) == []


def test_a_file_that_is_dated_ahead_expires_like_any_other(tmp_path, cache):
    Publisher(cache).prepare()
    box, ahead = open_inbox(cache.storage), time.time() + 10**8
    box.add(make_report(last=ahead))
    os.utime(next((tmp_path / "cache/misses").iterdir()), (ahead, ahead))
    assert box.reports()[0].last < time.time() + 3600


def test_a_folder_that_is_crowded_with_other_files_is_not_listed_to_its_end(tmp_path, cache, monkeypatch):
    Publisher(cache).prepare()
    open_inbox(cache.storage).add(make_report())
    endless = (SimpleNamespace(name=f"other-{number}") for number in itertools.count())
    monkeypatch.setattr(inbox, "_MOST_LISTED", 1000)
    monkeypatch.setattr(os, "scandir", lambda _: closing(endless))
    assert [report.op for report in reports_in(cache)] == ["fused_adam"]


def test_whatever_else_lies_in_the_slots_is_neither_followed_nor_kept(tmp_path, cache, command):
    Publisher(cache).prepare()
    box, folder = open_inbox(cache.storage), tmp_path / "cache/misses"
    make_misses_folder(box._storage)
    (outside := tmp_path / "outside.json").write_bytes(secret := make_report("outside").dump())
    for slot in range(SLOTS):
        (folder / f"{slot:03x}-{os.geteuid()}.json").symlink_to(outside)
    for name, make in {"000": os.mkfifo, "001": os.mkdir, "002": lambda file: file.write_bytes(bytes(10**6))}.items():
        make(folder / f"{name}.json")
    (folder / "notes.txt").write_text("a user's own")
    box.add(make_report())
    assert [row["op"] for row in command("misses", "--json").json["misses"]] == ["fused_adam"]
    box.sweep()
    assert len(os.listdir(folder)) == 3  # the report, the folder and the notes
    assert outside.read_bytes() == secret


def test_a_link_in_place_of_the_folder_is_not_followed(tmp_path, cache, resolver_from):
    for name in ("cache", "elsewhere"):
        (tmp_path / name).mkdir(0o700)
    (tmp_path / "cache/misses").symlink_to(tmp_path / "elsewhere")
    miss(resolver_from(cache))
    assert (os.listdir(tmp_path / "elsewhere"), (tmp_path / "elsewhere").stat().st_mode & 0o7777) == ([], 0o700)


def test_a_failed_build_is_shown_with_its_log_and_an_extension_with_its_advice(cache, command):
    Publisher(cache).prepare()
    extension = make_report("extension_0123", stack=STACK._replace(provider="extension"))
    for report in (make_report(), extension):
        open_inbox(cache.storage).add(report)
    fail(cache, make_report(), "op.cpp:1: error: no", log="/logs/1.log")
    text = command("misses").stdout
    assert "op.cpp:1: error: no" in text and "The log is /logs/1.log." in text
    assert f"--cpu x86-64-v3 --cache {cache} --record -- COMMAND" in text


_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(["8.0", "v4", "../x", "$(id)"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)


@pytest.mark.slow
@given(st.sampled_from(sorted({*FIELDS, *FIELDS["environment"]})), _VALUES)
def test_any_value_in_any_field_is_refused_or_harmless(name, value):
    fields = FIELDS | ({name: value} if name in FIELDS else {"environment": FIELDS["environment"] | {name: value}})
    try:
        report = MissReport.load(json.dumps(fields).encode(), "a report")
        assert MissReport.load(report.dump(), "its copy") == report and len(report.dump()) <= MAX_BYTES
        words = report.build_request().arguments()
    except (CorruptError, NewerFormatError, UsageError):
        return
    assert all(word.replace("-", "").replace("_", "").replace(".", "").replace(";", "").isalnum() for word in words)
