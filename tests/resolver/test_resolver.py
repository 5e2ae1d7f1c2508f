import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import warnings
import zipfile
from pathlib import Path

import pytest

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import CorruptError, ForbiddenError, UnreachableError
from dsprebuild.hook.supplier import CacheSupplier
from dsprebuild.load import store
from dsprebuild.load.loader import Loader
from dsprebuild.lookups import built_ops, fetch_ops, look_up, usual_ops
from dsprebuild.misses.explain import explain
from dsprebuild.model.manifest import Artifact
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.model.selection import Obstacle, OpRequest
from dsprebuild.node.facts import Description, Node
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from dsprebuild.resolver import stores
from dsprebuild.resolver.resolver import Resolver
from dsprebuild.resolver.stores import writable_store
from support.artifacts import (
    STACK,
    make_artifact,
    make_wheel,
    open_cache,
    publish,
    settings,
    stand_in_environment,
)
from support.misses import obstacles
from support.processes import dsprebuild, run
from support.pure import needs

REQUEST = OpRequest("fused_adam", "cuda")


@pytest.fixture
def cache(tmp_path):
    return open_cache(tmp_path / "cache")


@pytest.fixture
def resolver(tmp_path):
    def make(gpus="8.0", level=4, stack=STACK, **flags):
        node = Node(stand_in_environment(tmp_path / "env", stack), (), Description(parse_archs(gpus), level))
        places = {name: tmp_path / name for name in ("cache", "store", "site_store")}
        return Resolver(settings(**places | flags), node)

    return make


def loader_of(resolver):
    return Loader(DeepSpeed(resolver.environment), resolver.settings, lambda loader: CacheSupplier(loader, 0), print)


def is_available(resolver, request):
    return loader_of(resolver).is_available(request)


def advice_for(resolver):
    return explain(resolver, resolver.obtain(REQUEST))


def use_folders(monkeypatch, candidates):
    for module in (store, stores):
        monkeypatch.setattr(module, "store_candidates", candidates)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_warm_node_neither_asks_nor_writes(tmp_path, cache, resolver):
    publish(cache, tmp_path)
    held, before = resolver().obtain(REQUEST), snapshot(tmp_path / "store")
    warm = resolver(cache="http://127.0.0.1:9")
    assert warm.obtain(REQUEST) == held
    assert not is_available(warm, OpRequest("quantizer", "cuda"))
    assert "cache" not in vars(warm)
    assert snapshot(tmp_path / "store") == before


def test_a_warm_node_knows_from_its_last_fetch_what_else_the_cache_has(tmp_path, cache, resolver):
    publish(cache, tmp_path)
    resolver().obtain(REQUEST)
    publish(cache, tmp_path, "async_io")
    assert not is_available(resolver(), OpRequest("async_io", "cuda"))
    resolver().fetch(REQUEST)
    shutil.rmtree(tmp_path / "cache")
    assert is_available(resolver(), OpRequest("async_io", "cuda"))


@pytest.mark.parametrize("file", ["fused_adam.so", "manifest.json"])
def test_a_damaged_copy_in_the_store_is_replaced(tmp_path, cache, resolver, file):
    publish(cache, tmp_path)
    (resolver().obtain(REQUEST).folder / file).write_bytes(b"BINARY")
    assert resolver().obtain(REQUEST).main_file.read_bytes() == b"binary"
    assert resolver().local(REQUEST)


def test_fetch_takes_a_better_build_that_came_later(tmp_path, cache, resolver):
    slow = publish(cache, tmp_path, cpu=3).artifact
    resolver().obtain(REQUEST)
    fast = publish(cache, tmp_path, cpu=4).artifact
    assert resolver().obtain(REQUEST).artifact == slow
    assert resolver().fetch(REQUEST).artifact == resolver().obtain(REQUEST).artifact == fast


def test_after_a_torch_upgrade_the_miss_names_it_and_both_builds_coexist(tmp_path, cache, resolver):
    upgraded = STACK._replace(torch="2.6.0+cu124")
    old = publish(cache, tmp_path).artifact
    reason = advice_for(resolver(stack=upgraded)).reason
    assert old.id in reason and repr(STACK.torch) in reason and repr(upgraded.torch) in reason
    new = publish(cache, tmp_path, stack=upgraded).artifact
    assert (resolver().obtain(REQUEST).artifact, resolver(stack=upgraded).obtain(REQUEST).artifact) == (old, new)


@pytest.mark.parametrize(
    ("traits", "gpus", "toolchain"),
    [
        ({"arch": "8.0"}, "9.0", "auto"),
        ({"arch": "8.0"}, "7.5;8.0", "auto"),
        ({"symbols": {"GLIBCXX": (3, 4, 99)}}, "8.0", "managed"),
    ],
)
def test_a_miss_ends_with_the_build_for_this_node(tmp_path, cache, resolver, traits, gpus, toolchain):
    record, node = publish(cache, tmp_path, **traits), resolver(gpus)
    advice, targets = advice_for(node), (Target(4, parse_archs(gpus)),)
    assert advice.request == BuildRequest(OpChoice.of(REQUEST.op), targets, "cuda", toolchain, node.environment.python)
    assert record.artifact.id in advice.reason
    assert str(advice.error()).endswith(advice.request.command(str(cache), advice.program))


def test_a_missing_library_asks_for_no_build(tmp_path, cache, resolver):
    publish(cache, tmp_path, libraries=("libcufile.so.9",))
    advice = advice_for(resolver())
    assert not advice.is_curable and "LD_LIBRARY_PATH" in advice.fix


def test_an_answer_covers_what_the_op_loads_first(tmp_path, cache, resolver):
    publish(cache, tmp_path, "async_io", loads_first=("pin_memory",))
    answers = look_up(resolver(), "cuda", ["async_io"])
    assert [(answer.op, bool(answer.artifact)) for answer in answers] == [("async_io", True), ("pin_memory", False)]


@pytest.mark.parametrize(("damaged", "words"), [("wheel", "is truncated"), ("index", "async_io.json")])
def test_a_damaged_op_is_its_own_answer(tmp_path, cache, resolver, damaged, words):
    bad, good = publish(cache, tmp_path, "async_io"), publish(cache, tmp_path)
    path = layout.wheel(bad.wheel) if damaged == "wheel" else layout.op_index(STACK.key, "async_io")
    cache.storage.write(path, b"{")
    first, second = fetch_ops(resolver(), "cuda", usual_ops(resolver(), "cuda"))
    assert (first.op, first.artifact, first.miss) == ("async_io", None, None) and words in first.fault
    assert second.artifact == good.artifact


def test_an_extension_does_not_make_every_accelerator_count_as_built(tmp_path, cache, resolver):
    """Otherwise a job without a GPU would report the cpu accelerator's whole training set as missed."""
    publish(cache, tmp_path, "extension_toy", stack=STACK._replace(provider="extension"), version="")
    publish(cache, tmp_path)
    assert built_ops(resolver(), "cuda") == ["extension_toy", "fused_adam"]
    assert built_ops(resolver(), "cpu") == []
    publish(cache, tmp_path, "cpu_adam", accelerator="cpu")
    assert built_ops(resolver(), "cpu") == ["cpu_adam", "extension_toy"]


def test_revocations_come_before_any_download(tmp_path, cache, resolver, monkeypatch):
    def download(*arguments):
        raise UnreachableError("The network broke.")

    record = publish(cache, tmp_path)
    held = resolver().obtain(REQUEST)
    Publisher(cache).revoke(record)
    publish(cache, tmp_path, "async_io")
    monkeypatch.setattr(type(cache), "download", download)
    with pytest.raises(UnreachableError):
        fetch_ops(resolver(), "cuda", ["async_io", "fused_adam"])
    assert not held.folder.exists()


def test_a_revoked_installed_wheel_is_no_hit_for_a_described_node(tmp_path, cache, resolver):
    record, here = publish(cache, tmp_path), resolver()
    install(tmp_path, record, resolver)
    described = Resolver(here.settings, here.node, is_elsewhere=True)
    assert described.local(REQUEST).source == "installed wheel"
    Publisher(cache).revoke(record)
    [answer] = look_up(described, "cuda", usual_ops(described, "cuda"))
    assert (answer.op, answer.artifact) == ("fused_adam", None) and "revoked" in answer.reason


def install(tmp_path, record, resolver):
    with zipfile.ZipFile(tmp_path / record.wheel.filename) as wheel:
        wheel.extractall(resolver().node.environment.path[0])


@pytest.fixture
def revoked(tmp_path, cache, resolver):
    """A build that pip installed and that this node has seen revoked. `tmp_path/mirror` still lists it."""
    record = publish(cache, tmp_path)
    install(tmp_path, record, resolver)
    shutil.copytree(tmp_path / "cache", tmp_path / "mirror")
    Publisher(cache).revoke(record)
    assert obstacles(resolver().fetch(REQUEST)) == []
    return record.artifact


def note_of_revocations(tmp_path):
    return tmp_path / f"store/v1/{STACK.key}/fused_adam/.revoked.json"


def test_a_second_cache_adds_to_the_revocations(tmp_path, revoked, resolver):
    other = open_cache(tmp_path / "other")
    Publisher(other).revoke(second := publish(other, tmp_path, cpu=3))
    assert obstacles(resolver(cache=other).fetch(REQUEST)) == []
    assert not resolver().local(REQUEST)
    assert resolver().local_ops.revoked(REQUEST.op) > {revoked.id, second.artifact.id}


def test_a_revocation_that_is_only_in_the_note_counts(tmp_path, revoked, resolver):
    shutil.rmtree((note := note_of_revocations(tmp_path)).with_suffix(""))
    assert resolver().local(REQUEST)
    note.write_text(json.dumps({"format": 1, "words": [revoked.id]}))
    assert not resolver().local(REQUEST)


@pytest.mark.parametrize("ask", ["obtain", "fetch", "published"])
def test_a_stale_mirror_brings_back_no_revoked_build(tmp_path, revoked, resolver, ask):
    node = resolver(cache=tmp_path / "mirror")
    miss = getattr(node, ask)(REQUEST)
    assert obstacles(miss) == []
    assert f"revoke {revoked.id} --cache {tmp_path}/mirror && " in explain(node, miss).fix


def test_a_damaged_note_bars_every_build_until_the_cache_has_been_asked(tmp_path, cache, revoked, resolver):
    note = note_of_revocations(tmp_path)
    shutil.rmtree(note.with_suffix(""))  # Some stores have only the note.
    note.write_text("")
    with pytest.raises(CorruptError, match="are revoked"):
        resolver(cache=tmp_path / "not-mounted").obtain(REQUEST)
    good = publish(cache, tmp_path, binary=b"rebuilt")
    assert resolver().obtain(REQUEST).artifact == good.artifact
    assert not note.exists() and revoked.id in resolver().local_ops.revoked(REQUEST.op)


def test_a_store_that_is_refused_still_bars_what_it_knows_to_be_revoked(tmp_path, revoked, resolver):
    (tmp_path / "store").chmod(0o777)
    assert not resolver().local(REQUEST)


def test_a_site_store_that_is_closed_to_this_user_is_passed_over(as_root, shared):
    (root := Path(tempfile.mkdtemp(dir=shared))).chmod(0o750)
    os.chown(root, 0, 12345)
    os.seteuid(54321)
    try:
        chosen = settings(site_store=root, store=root / "none")
        assert store.readable_stores(chosen) == store.refused_stores(chosen) == []
    finally:
        os.seteuid(0)


def test_a_child_that_is_forked_while_a_thread_asks_the_cache_can_ask_too(tmp_path, cache, resolver, monkeypatch):
    def stall(*arguments):
        if os.getpid() == parent:
            asking.set()
            forked.wait()
        return ["fused_adam"]

    needs("a fork")  # A pure run would stop at it, and leave the thread waiting.
    parent, asking, forked, loader = os.getpid(), threading.Event(), threading.Event(), loader_of(resolver())
    monkeypatch.setattr(type(cache), "ops", stall)
    (thread := threading.Thread(target=loader.is_available, args=[REQUEST])).start()
    asking.wait()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of this very danger.
        child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(not loader.is_available(REQUEST))
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_revoked_id_from_a_cache_is_never_a_path(tmp_path, cache, resolver):
    publish(cache, tmp_path)
    index = tmp_path / "cache" / layout.op_index(STACK.key, "fused_adam")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"revoked": [f"{tmp_path}/planted"]}))
    assert resolver().fetch(REQUEST).is_intact() and not (tmp_path / "planted").exists()


@pytest.mark.parametrize("later", [{"cpu_features": ["amx"]}, {"cpu_level": "x86-64-v5"}])
def test_an_unknown_requirement_is_never_met_and_spoils_no_other_build(tmp_path, cache, resolver, later):
    fields = make_artifact(cpu=4).to_json()
    fields["manifest"]["requirements"] |= later
    Publisher(cache).prepare()
    Publisher(cache).publish(*make_wheel(tmp_path, Artifact.parse(fields)))
    assert obstacles(resolver().obtain(REQUEST)) == [Obstacle.UNKNOWN_REQUIREMENT]
    advice = advice_for(resolver())
    assert repr(min(later)) in advice.reason and advice.fix.startswith("Upgrade")
    assert publish(cache, tmp_path, cpu=3).artifact == resolver().obtain(REQUEST).artifact


def test_a_miss_says_that_the_index_has_entries_that_cannot_be_read(tmp_path, cache, resolver):
    publish(cache, tmp_path)
    index = tmp_path / "cache" / layout.op_index(STACK.key, "fused_adam")
    index.write_text(index.read_text().replace('"inputs"', '"sources"'))
    assert "1 damaged build" in advice_for(resolver()).reason


def test_a_later_releases_folder_in_the_store_is_left_alone(tmp_path, cache, resolver):
    publish(cache, tmp_path)
    held = resolver().obtain(REQUEST)
    (later := held.folder.with_name("0" * 20)).mkdir()
    (later / "manifest.json").write_text('{"format": 2}')
    assert resolver().local(REQUEST) == held
    dsprebuild("gc", "--this-node", "--max-size", "0", "--delete")
    assert later.exists() and not held.folder.exists()


def test_a_store_that_a_tmp_cleaner_emptied_is_as_a_new_one(tmp_path, cache, resolver):
    publish(cache, tmp_path)
    held = resolver().obtain(REQUEST)
    run("find", tmp_path / "store", "-type", "f", "-delete")
    assert is_available(resolver(), REQUEST)
    dsprebuild("gc", "--this-node", "--delete")
    assert not held.folder.exists()


def test_a_damaged_wheel_gives_way_to_the_next_best(tmp_path, cache, resolver, capsys):
    slow, fast = publish(cache, tmp_path, cpu=3), publish(cache, tmp_path, cpu=4)
    cache.storage.write(layout.wheel(fast.wheel), b"cut")
    assert resolver().obtain(REQUEST).artifact == resolver().fetch(REQUEST).artifact == slow.artifact
    assert "damaged build" in capsys.readouterr().err


def test_a_new_site_store_is_within_every_users_reach(tmp_path):
    root, previous = tmp_path / "var/cache/ops", os.umask(0o077)
    try:
        writable_store(settings(store=root, site_store=root))
    finally:
        os.umask(previous)
    assert {folder.stat().st_mode & 0o777 for folder in (root, *root.parents[:2])} == {0o755}


def test_the_site_store_serves_users(tmp_path, cache, resolver):
    publish(cache, tmp_path)
    resolver(store=tmp_path / "site_store").obtain(REQUEST)
    shutil.rmtree(tmp_path / "cache")
    assert resolver().obtain(REQUEST).source == "site store"


def test_unsafe_default_folders_are_passed_over(tmp_path, monkeypatch):
    link, open_to_all, impossible, good = (tmp_path / name for name in ("link", "open", "file/below", "good"))
    link.symlink_to(tmp_path)
    open_to_all.mkdir()
    open_to_all.chmod(0o777)
    impossible.parent.touch()
    use_folders(monkeypatch, lambda _: [link, open_to_all, impossible, good])
    assert writable_store(settings()).root == good
    assert [each.root for each in store.readable_stores(settings(site_store=impossible))] == [good]
    assert good.stat().st_mode & 0o777 == 0o700


def test_another_users_folder_is_never_a_store(tmp_path, monkeypatch):
    use_folders(monkeypatch, lambda _: [tmp_path])
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(ForbiddenError, match=r"another user.*DSPREBUILD_STORE"):
        writable_store(settings())


def test_a_user_with_no_name_and_no_home_gets_a_store_past_a_noexec_folder(tmp_path):
    mounts = "mount -t tmpfs -o noexec none /var/tmp && mount -t tmpfs none /tmp"
    program = f"""
import os, subprocess
from dsprebuild.resolver.stores import writable_store
from dsprebuild.settings import load_settings
import pwd
subprocess.run({mounts!r}, shell=True, check=True)
os.environ.clear()
os.seteuid(54321)
print(writable_store(load_settings(None)).root)
"""
    assert run("unshare", "--mount", sys.executable, "-c", program).stdout == "/tmp/dsprebuild-54321\n"


def test_a_commands_miss_of_a_recorded_op_advises_a_recording(resolver):
    [answer] = look_up(resolver(), "cuda", ["extension_toy_0123"])
    assert (answer.miss.request.record, answer.miss.request.ops.names) == (("COMMAND",), ())
