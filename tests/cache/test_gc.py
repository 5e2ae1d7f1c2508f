"""Cleaning caches and stores."""

import itertools
import mmap
import os
import time
from types import SimpleNamespace

import pytest

from dsprebuild.cache import layout, marks
from dsprebuild.cache.indexer import OpIndexer
from dsprebuild.cache.maintenance import gc
from dsprebuild.cache.maintenance.retention import Brief, Candidate, Limits, choose, parse_age, parse_size
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import UnreachableError, UsageError
from dsprebuild.model import document
from dsprebuild.model.document import fingerprint
from dsprebuild.model.selection import OpRequest
from support.artifacts import STACK, listed_in, make_artifact, make_wheel

DAY = 86400
DRAFT, LEASE = f".drafts/{'a' * 24}", f"builds/cpu_adam-{fingerprint('a build')}/1.json"


def backdate(path, days):
    for each in (path, *path.rglob("*")):
        os.utime(each, (time.time() - days * DAY,) * 2)


def paths_in(cache):
    return {entry.path for entry in cache.storage.files("") if not entry.path.startswith(".locks/")}


def test_ages_and_sizes():
    assert [parse_age(text) for text in ("30d", "1.5h", "2 w", "0s")] == [30 * DAY, 5400, 14 * DAY, 0]
    assert [parse_size(text) for text in ("10G", "10gb", "1.5 MiB", "0")] == [10**10, 10**10, 3 * 2**19, 0]
    for parse, text in [
        (parse_age, "30"),
        (parse_age, "6M"),
        (parse_age, "-1d"),
        (parse_size, ""),
        (parse_size, "1e9"),
    ]:
        with pytest.raises(UsageError, match="Give a number"):
            parse(text)


@pytest.mark.parametrize(
    ("limits", "spared", "removed"),
    [
        (Limits(), "", []),
        (Limits(older_than=25), "", ["old"]),
        (Limits(older_than=15), "", ["old", "user", "first"]),
        (Limits(max_size=40), "", []),
        (Limits(max_size=25), "", ["old", "user"]),
        (Limits(max_size=25), "old", ["user", "first"]),
        (Limits(older_than=25, max_size=10), "", ["old", "user", "first"]),
        (Limits(max_size=0), "user", ["old", "new"]),
    ],
)
def test_the_oldest_go_first_but_not_before_those_that_need_them(limits, spared, removed):
    ages = {"first": 40, "old": 30, "user": 20, "new": 10}
    made = {op: make_artifact(op, loads_first=("first",) * (op == "user")) for op in ages}
    candidates = [Candidate(Brief.of(made[op]), 10, 100 - age, op == spared) for op, age in ages.items()]
    assert list(choose(candidates, limits, 100)) == [made[op].id for op in removed]


def test_a_dry_run_comes_first_and_the_cache_stays_whole(listable_cache, publish, command):
    cache = listable_cache
    publish(cache)
    publish(cache, stack=STACK._replace(python="cp312"))
    before, words = paths_in(cache), ["gc", "--cache", cache, "--max-size", "0"]
    output = command(*words)
    assert "Would remove 2 items" in output.stdout and "--delete" in output.stderr
    assert paths_in(cache) == before

    assert "Removed 2 items" in command(*words, "--delete").stdout
    assert paths_in(cache) == {layout.MARKER, layout.STACKS_INDEX}
    assert cache.stacks() == []
    command("verify", "--cache", cache)


def test_a_manifest_whose_time_is_zero_is_old(cache, publish, command):
    os.utime(cache.storage.root / layout.manifest(publish(cache).artifact), (0, 0))
    command("gc", "--older-than", "30d", "--delete")
    assert listed_in(cache) == []


def test_a_chain_of_prerequisites_goes_from_its_end():
    chain = [make_artifact("a", loads_first=("b",)), make_artifact("b", loads_first=("c",)), make_artifact("c")]
    for order in itertools.permutations(chain):
        candidates = [Candidate(Brief.of(artifact), 10, 0) for artifact in order]
        assert list(choose(candidates, Limits(max_size=0), 100)) == [artifact.id for artifact in chain]


def test_by_age(cache, publish, command):
    old, new = publish(cache), publish(cache, binary=b"newer")
    backdate(cache.storage.root / layout.manifest(old.artifact), 31)
    command("gc", "--older-than", "30d", "--delete")
    assert listed_in(cache) == [new]
    assert not (cache.storage.root / layout.wheel(old.wheel)).parent.exists()
    command("verify")


def test_a_revoked_wheel_goes_and_its_revocation_stays(listable_cache, publish, command):
    cache = listable_cache
    Publisher(cache).revoke(record := publish(cache))
    assert "revoked" in command("gc", "--cache", cache, "--delete").stdout
    assert cache.storage.read(layout.wheel(record.wheel)) is None
    assert cache.index(STACK.key, "fused_adam").revoked == {record.artifact.id}
    assert "Would remove 0 items" in command("gc", "--cache", cache, "--max-size", "0").stdout
    command("verify", "--cache", cache)


def test_litter_goes_once_it_is_old_and_what_is_not_ours_stays(cache, publish, command, tmp_path):
    publish(cache)
    orphan, file = make_wheel(tmp_path / "outside", make_artifact("cpu_adam"))
    litter = {layout.wheel(orphan.wheel), DRAFT, LEASE, *map(layout.pending, ["0" * 20, "gc", "0.1.0+h0123"])}
    theirs = ["builds/llama/model.ckpt", "builds/llama/1.json", "pending/2024.json", ".drafts/abc", "wheels/README"]
    for path in (*litter, *theirs, "notes.txt"):
        cache.storage.write(path, b"")
    (cache.storage.root / "builds/link").symlink_to(file.parent)
    before = paths_in(cache)
    command("gc", "--delete")
    assert paths_in(cache) == before

    backdate(tmp_path, 2)
    command("gc", "--delete")
    assert paths_in(cache) == before - litter
    assert file.exists()


def move_behind_link(path, outside):
    path.symlink_to(path.rename(outside))


@pytest.mark.parametrize("path", [DRAFT, LEASE, layout.pending("0" * 20), "simple/dsprebuild-gone/index.html"])
def test_a_top_folder_that_is_a_link_is_not_cleaned(cache, publish, command, tmp_path, path):
    publish(cache)
    cache.storage.write(path, b"")
    move_behind_link(cache.storage.root / path.split("/")[0], tmp_path / "outside")
    backdate(tmp_path, 2)
    command("gc", "--max-size", "0", "--delete")
    assert cache.storage.read(path) == b"" and listed_in(cache) == []


@pytest.mark.parametrize(
    ("link", "status"),
    [
        ("manifests", 1),
        ("manifests/*", 1),
        ("manifests/*/*", 1),
        ("manifests/*/*/*", 1),
        ("wheels", 2),
        ("wheels/*", 2),
    ],
)
def test_a_link_among_the_manifests_or_wheels_stops_it(cache, publish, command, tmp_path, link, status):
    record = publish(cache)
    move_behind_link(next(cache.storage.root.glob(link)), tmp_path / "outside")
    backdate(tmp_path, 2)
    error = command("gc", "--max-size", "0", "--delete", status=status).stderr
    assert "symbolic link" in error and "Nothing was removed" in error
    assert listed_in(cache) == [record] and cache.storage.read(layout.wheel(record.wheel))


def test_a_publisher_that_counts_on_an_old_wheel_keeps_it(cache, publish, command, monkeypatch):
    record = publish(cache)
    backdate(cache.storage.root, 40)
    remove = gc.remove_artifacts
    monkeypatch.setattr(gc, "remove_artifacts", lambda *plan: (remove(*plan), publish(cache), remove(*plan))[2])
    command("gc", "--older-than", "30d", "--delete")
    assert listed_in(cache) == [record]
    command("verify")


def test_an_upload_in_flight_is_spared(cache, publish, command, monkeypatch):
    create = cache.storage.create

    def clean_before_each_write(path, payload):
        if cache.storage.folders("wheels/"):
            backdate(cache.storage.root / "wheels", 40)
            command("gc", "--max-size", "0", "--delete")
        return create(path, payload)

    monkeypatch.setattr(cache.storage, "create", clean_before_each_write)
    record = publish(cache)
    assert listed_in(cache) == [record]
    command("verify")


def test_a_killed_gc_leaves_nothing_listed_that_is_missing(cache, publish, command, monkeypatch):
    record = publish(cache)
    monkeypatch.setattr(OpIndexer, "unlist", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gc.clean_cache(cache, Limits(max_size=0), delete=True)
    assert listed_in(cache) == [record]
    assert cache.storage.read(layout.wheel(record.wheel))
    assert command("verify", "--json").json["notes"]


def test_an_unreadable_manifest_stops_it(cache, publish, command):
    publish(cache, "cpu_adam")
    cache.storage.write(path := layout.manifest(publish(cache).artifact), b"{")
    backdate(cache.storage.root, 40)
    before = paths_in(cache)
    error = command("gc", "--max-size", "0", "--delete", status=1).stderr
    assert path in error and "Nothing was removed" in error
    assert paths_in(cache) == before


@pytest.fixture
def held(cache, publish, resolver_from):
    """Three ops in the store, last used 10, 20 and 30 days ago."""
    found = []
    for days, op in [(10, "fused_adam"), (20, "cpu_adam"), (30, "quantizer")]:
        publish(cache, op)
        found.append(resolver_from(cache).fetch(OpRequest(op, "cuda")))
        backdate(found[-1].folder, 100)
        os.utime(found[-1].main_file, (time.time() - days * DAY, time.time() - 100 * DAY))
    return found


def surviving(held):
    return [each.folder.exists() for each in held]


def test_a_store_is_cleaned_by_last_use(held, command, tmp_path):
    fresh, old = (held[0].folder.parent / f".draft-{name * 16}" for name in "ab")
    for draft in (fresh, old):
        draft.mkdir()
    backdate(old, 2)
    command("gc", "--this-node", "--older-than", "15d")
    assert surviving(held) == [True] * 3 and old.exists()
    command("gc", "--store", tmp_path / "store", "--older-than", "15d", "--delete")
    assert surviving(held) == [True, False, False]
    assert fresh.exists() and not old.exists()


def test_a_stores_links_and_strangers_stay(held, command, tmp_path):
    theirs, linked = held[0].folder.parent / ".draft-thesis", held[1].folder.parent / f".draft-{'a' * 16}"
    for folder in (theirs, linked):
        folder.mkdir()
    move_behind_link(linked.parent, tmp_path / "outside")
    backdate(tmp_path, 2)
    command("gc", "--this-node", "--max-size", "0", "--delete")
    assert surviving(held) == [False, True, False]
    assert theirs.exists() and linked.exists()


def test_a_stores_kernels_and_their_locks_go_once_they_are_unused(command, tmp_path):
    store, ages = tmp_path / "store", {"A" * 52: 40, "b" * 64: 10, "c" * 64: 0, "thesis": 40}
    for name, days in ages.items():
        for file in (store / "triton" / name / "__grp__kernel.json", store / "triton-turns" / name):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("x")
            backdate(file.parent if file.suffix else file, 100)
            os.utime(file, (time.time() - days * DAY, time.time() - 100 * DAY))
    for flags, gone in [([], 0), (["--delete"], 1), (["--older-than", "0s", "--delete"], 2)]:
        command("gc", "--store", store, *flags)
        assert [sorted(os.listdir(folder)) for folder in store.glob("triton*")] == [list(ages)[gone:]] * 2


def test_a_users_own_folder_called_triton_is_no_cache_of_kernels(command, tmp_path):
    folder = tmp_path / "store/triton"
    theirs = [folder / "triton-3.1.0-cp310-cp310-manylinux2014_x86_64.whl", folder / ("a" * 64) / "results.csv"]
    half_removed = folder / f".{'b' * 64}.{'0' * 16}" / "kernel.cubin"
    for file in (*theirs, half_removed):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x")
    backdate(folder, 100)
    command("gc", "--store", folder.parent, "--delete")
    assert [file.exists() for file in (*theirs, half_removed)] == [True, True, False]


def test_an_op_in_use_is_spared(held, command):
    with held[2].main_file.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        assert "in use" in command("gc", "--this-node", "--max-size", "0", "--delete").stderr
    assert surviving(held) == [False, False, True]


def test_an_unreadable_manifest_in_a_store_stops_it(held, command):
    (held[0].folder / "manifest.json").write_text("{")
    assert str(held[0].folder) in command("gc", "--this-node", "--max-size", "0", "--delete", status=1).stderr
    assert surviving(held) == [True] * 3


def test_bad_usage(command, tmp_path):
    assert "only one of" in command("gc", "--cache", tmp_path, "--this-node", status=2).stderr
    assert "There is no store" in command("gc", "--store", tmp_path / "typo", status=2).stderr
    command("gc", "--store", "", status=2)


def test_wheels_whose_manifests_were_lost_stay(cache, publish, command):
    record = publish(cache)
    cache.storage.delete(layout.manifest(record.artifact))
    backdate(cache.storage.root, 2)
    assert "its manifest is gone" in command("gc", "--delete", status=1).stderr
    command("verify", "--repair")
    command("gc", "--delete")
    assert listed_in(cache) == [record]
    command("verify")


def test_the_next_gc_finishes_one_that_was_killed(cache, publish, command, monkeypatch):
    kept = publish(cache, "cpu_adam")
    publish(cache)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(OpIndexer, "unlist", lambda *arguments: 1 / 0)
        gc.clean_cache(cache, Limits(max_size=0), [kept.artifact.id], delete=True)
    assert "Removed 2 items" in command("gc", "--delete").stdout
    assert listed_in(cache) == [kept]
    assert len(cache.storage.folders(layout.WHEELS)) == len(cache.storage.folders(layout.PAGES)) == 1


def test_a_publisher_waits_for_a_killed_gc_only_while_its_mark_is_fresh(cache, publish, monkeypatch, capsys):
    record, clock = publish(cache), itertools.count()
    cache.storage.write(mark := layout.pending("gc"), document.dump(updates=layout.indexes_of(record)))
    os.utime(cache.storage.root / mark, (time.time() + DAY,) * 2)
    monkeypatch.setattr(marks, "time", SimpleNamespace(monotonic=lambda: next(clock), sleep=lambda seconds: None))
    monkeypatch.setattr(marks, "_WAIT_SECONDS", 10)
    with pytest.raises(UnreachableError, match=r"gc\.json.*delete that file"):
        publish(cache, "cpu_adam")
    assert "Waiting for `dsprebuild gc`" in capsys.readouterr().err
    publish(cache, stack=STACK._replace(python="cp312"))

    os.utime(cache.storage.root / mark, (time.time() - 2 * marks.LEASE_SECONDS,) * 2)
    assert publish(cache, "cpu_adam") in listed_in(cache)
