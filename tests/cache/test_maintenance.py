"""`list`, `verify`, `copy` and `revoke`."""

import os
import random
import shutil
import zipfile
from functools import partial
from itertools import count, pairwise

import pytest

import lab
from dsprebuild.cache import layout
from dsprebuild.cache.index import OpIndex
from dsprebuild.cache.maintenance.skimming import skim
from dsprebuild.cache.maintenance.verify import Verifier
from dsprebuild.cache.publisher import Publisher
from dsprebuild.cache.storage.directory import DirectoryStorage
from dsprebuild.errors import CorruptError
from dsprebuild.lookups import fetch_ops
from dsprebuild.model import document, trust
from dsprebuild.model.selection import OpRequest
from dsprebuild.node import finding
from dsprebuild.node.finding import find_environment
from dsprebuild.resolver.stores import writable_store
from released.stand_in import make_environment
from support.artifacts import (
    SOURCE,
    STACK,
    listed_in,
    make_artifact,
    make_wheel,
    open_cache,
    settings,
    stand_in_environment,
)
from support.faults import faulty_server
from support.misses import obstacles
from support.nginx import nginx
from support.slurm import USER

REQUEST = OpRequest("fused_adam", "cuda")


@pytest.fixture
def publish_hook(tmp_path):
    def publish(cache):
        with zipfile.ZipFile(file := tmp_path / "dsprebuild-0.1.0+h0123-py3-none-any.whl", "w") as wheel:
            wheel.writestr(zipfile.ZipInfo("dsprebuild-0.1.0+h0123.dist-info/METADATA"), "Name: dsprebuild\n")
        Publisher(cache).publish_hook(file)

    return publish


def ids(*records):
    return sorted(record.artifact.id for record in records)


def test_list_says_what_was_proven_and_who_signed(cache, publish, make_key, command, monkeypatch):
    key = make_key("site")
    gpu = publish(cache, arch="8.0")
    cpu = publish(cache, "cpu_adam", cpu=3, checks=("loaded", "ran fp32", "ran bf16"), key=key.private)
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", key.public_file)
    output = command("list")
    signer = trust.key_id(trust.public_key_of(key.private))
    assert [" ".join(line.split()[:-2]) for line in output.stdout.splitlines()[1:]] == [
        f"{cpu.artifact.id} {STACK.key} 0.15.4 cpu_adam x86-64-v3 ran fp32, bf16 {signer}",
        f"{gpu.artifact.id} {STACK.key} 0.15.4 fused_adam GPU 8.0 loaded, not run unsigned (not trusted)",
    ]
    assert output.stderr.startswith("2 artifacts")


def test_list_filters(any_cache, publish, command):
    python = lab.environment("cpu")
    ours = find_environment(str(python)).stack("deepspeed")
    first, second, third = publish(any_cache), publish(any_cache, stack=ours), publish(any_cache, "cpu_adam")

    def listed(*flags):
        return sorted(each["id"] for each in command("list", "--cache", any_cache, "--json", *flags).json["artifacts"])

    assert listed() == listed("--ops", "all") == ids(first, second, third)
    assert listed("--ops", "fused-adam") == ids(first, second)
    assert listed("--python", python) == ids(second)
    assert "Did you mean 'cpu_adam'?" in command("list", "--cache", any_cache, "--ops", "cpu_adm", status=2).stderr


def test_where_there_is_no_cache_none_is_made(command, tmp_path):
    assert "There is no cache" in command("list").stderr
    for words in (
        ["verify", "--repair"],
        ["gc", "--delete"],
        ["revoke", "abcd"],
        ["copy", tmp_path / "a", tmp_path / "b"],
    ):
        assert "There is no cache" in command(*words, status=1).stderr
    assert list(tmp_path.iterdir()) == []


def test_verify_finds_and_repairs_each_derived_file(listable_cache, publish, publish_hook):
    cache, storage = listable_cache, listable_cache.storage
    record = publish(cache)
    publish_hook(cache)
    paths = [
        *layout.indexes_of(record),
        layout.wheel_metadata(record.wheel),
        layout.HOOK_INDEX,
        layout.page("dsprebuild"),
    ]
    for path in paths:
        good = storage.read(path)
        for damage in (storage.delete, partial(storage.write, data=b"{}")):
            damage(path)
            [problem] = Verifier(cache).run().problems
            assert path in problem
            assert Verifier(cache, repair=True).run().repaired == [path]
            assert {storage.read(copy) for copy in storage.copies_of(path)} == {good}
    assert Verifier(cache).run() == (1, [], [], [])


def test_verify_checks_the_page_that_a_bucket_shows_to_pip(s3, publish, command):
    cache = open_cache(s3.bucket())
    page = f"simple/{publish(cache).wheel.project}/"
    cache.storage.delete(page)
    assert "is missing" in command("verify", "--cache", cache, status=1).stdout
    command("verify", "--cache", cache, "--repair")
    assert cache.storage.read(page) == cache.storage.read(f"{page}index.html")


def test_repair_needs_only_wheels_and_manifests(cache, publish, command):
    record, root = publish(cache), cache.storage.root
    for folder in ("index", "simple"):
        shutil.rmtree(root / folder)
    (root / layout.MARKER).unlink()
    command("verify", "--repair")
    assert cache.exists()
    assert listed_in(cache) == [record]


@pytest.mark.parametrize("over_http", [False, True])
def test_verify_names_each_damaged_file_and_its_cure(
    over_http, cache, publish, make_key, command, monkeypatch, tmp_path
):
    key, root = make_key("site"), cache.storage.root
    _, altered, missing, unreadable, unlinked = (publish(cache, f"op_{name}", key=key.private) for name in "abcde")
    unsigned = publish(cache)
    (root / layout.wheel(altered.wheel)).write_bytes(bytes(altered.wheel.content.size))
    (root / layout.wheel(missing.wheel)).unlink()
    (root / layout.manifest(unreadable.artifact)).write_text("{")
    (root / layout.page(unlinked.wheel.project)).write_text("")
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", key.public_file)
    with nginx(root, tmp_path / "nginx") as url:
        problems = command("verify", "--cache", url if over_http else root, "--json", status=1).json["problems"]

    def reported(*words):
        return any(all(word in problem for word in words) for problem in problems)

    assert reported("was altered", f"dsprebuild revoke {altered.artifact.id}")
    assert reported("is missing", f"dsprebuild revoke {missing.artifact.id}")
    assert reported(layout.manifest(unreadable.artifact), "restore")
    assert reported(unlinked.wheel.project, "--repair")
    assert reported(unsigned.artifact.id, "not signed")
    assert not reported("op_a") and not reported("op-a")


def test_an_unfinished_publisher_is_a_note_only_for_its_own_files(cache, publish, command, monkeypatch):
    other = publish(cache, "cpu_adam")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Publisher, "reindex", lambda *arguments: 1 / 0)
        publish(cache)
    report = command("verify", "--json").json
    assert report["notes"] and all("not finished" in note for note in report["notes"])

    cache.storage.delete(layout.page(other.wheel.project))
    assert len(command("verify", "--json", status=1).json["problems"]) == 1
    command("verify", "--repair")
    assert command("verify", "--json").json["notes"] == []


def test_copy_passes_through_every_home(cache, make_cache, publish, publish_hook, command, tmp_path):
    kept, doomed = publish(cache), publish(cache, "cpu_adam")
    publish_hook(cache)
    route = [str(cache), make_cache("s3"), make_cache("server"), make_cache("s3"), str(tmp_path / "air-gapped")]

    def copy_along():
        return [command("copy", source, destination, "--json").json for source, destination in pairwise(route)]

    assert all(step["copied"] == ids(kept, doomed) for step in copy_along())
    command("revoke", doomed.artifact.id)
    for step in copy_along():
        assert (step["copied"], step["present"], step["revoked"]) == ([], ids(kept), ids(doomed))
    for location in route:
        command("verify", "--cache", location)
        assert listed_in(open_cache(location)) == [kept]
        assert open_cache(location).hook_wheels() == cache.hook_wheels() != []


@pytest.fixture
def far_environment(tmp_path, monkeypatch):
    """Stands in for the environment that `--python` names."""
    environment = stand_in_environment(tmp_path / "env", STACK._replace(python="cp312"))
    monkeypatch.setattr(finding, "_probe", lambda *_, **__: environment)
    return environment


def test_copy_for_an_environment_that_no_op_fits_fails_with_the_build(
    cache, publish, command, far_environment, tmp_path
):
    publish(cache, stack=far_environment.stack("deepspeed"), version="0.15.3")
    (far_environment.roots["deepspeed"] / SOURCE).write_text("// the next release")
    errors = command("copy", cache, tmp_path / "usb", "--python", far_environment.python, status=1).stderr
    assert "DeepSpeed 0.15.3" in errors and " build --ops fused_adam " in errors
    assert not (tmp_path / "usb").exists()


def test_copy_of_a_part_brings_what_it_loads_first(cache, publish, command, far_environment, tmp_path):
    python, ours = far_environment.python, far_environment.stack("deepspeed")
    wanted = [publish(cache, "async_io", loads_first=("pin_memory",), stack=ours)]
    wanted.append(publish(cache, "pin_memory", stack=ours))
    publish(cache, stack=ours)
    publish(cache, "async_io")
    command("copy", cache, tmp_path / "part", "--ops", "async_io", "--python", python)
    assert ids(*listed_in(open_cache(tmp_path / "part"))) == ids(*wanted)


def test_copy_leaves_out_the_damaged_and_the_untrusted(cache, publish, make_key, command, monkeypatch, tmp_path):
    key = make_key("site")
    good, damaged = publish(cache, key=key.private), publish(cache, "cpu_adam", key=key.private)
    publish(cache, "quantizer")
    cache.storage.write(layout.wheel(damaged.wheel), b"short")
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", key.public_file)
    errors = command("copy", cache, tmp_path / "copy", status=1).stderr
    assert "is truncated" in errors and "not signed" in errors
    assert listed_in(open_cache(tmp_path / "copy")) == [good]
    command("verify", "--cache", tmp_path / "copy")


def test_copy_does_not_bring_back_what_the_destination_revoked(cache, publish, command, tmp_path):
    record, mirror = publish(cache), tmp_path / "mirror"
    command("copy", cache, mirror)
    command("revoke", record.artifact.id, "--cache", mirror)
    assert command("copy", cache, mirror, "--json").json["withheld"] == ids(record)
    assert listed_in(open_cache(mirror)) == []


def test_copy_shows_the_token_only_to_the_destination(cache, make_cache, publish, command):
    record, destination = publish(cache), make_cache("server")
    Publisher(cache).revoke(unseen := publish(cache, "cpu_adam"))  # which the destination never had
    with faulty_server(cache.storage.root) as source:
        report = command("copy", source.url, destination, "--json").json
    assert (report["copied"], report["revoked"]) == (ids(record), ids(unseen))
    assert {headers["Authorization"] for _, headers in source.requests} == {None}


def test_nodes_drop_a_revoked_artifact_at_their_next_fetch(any_cache, publish, resolver_from, command):
    record = publish(any_cache)
    held = resolver_from(any_cache).fetch(REQUEST)
    assert "Revoked fused_adam" in command("revoke", record.artifact.id[:6].upper(), "--cache", any_cache).stdout
    assert "already revoked" in command("revoke", record.artifact.id, "--cache", any_cache).stdout
    miss = resolver_from(any_cache).fetch(REQUEST)
    assert (obstacles(miss), miss.listed.revoked) == ([], {record.artifact.id})
    assert not held.folder.exists()
    assert record.wheel.filename.encode() not in (any_cache.storage.read(layout.page(record.wheel.project)) or b"")

    rebuilt = publish(any_cache, generation=1)
    assert resolver_from(any_cache).fetch(REQUEST).artifact == rebuilt.artifact
    command("verify", "--cache", any_cache)


def test_one_bad_id_revokes_nothing(cache, publish, command):
    record = publish(cache)
    assert "No artifact" in command("revoke", record.artifact.id, "0" * 20, status=1).stderr
    assert "is not an id" in command("revoke", record.artifact.id, "", status=2).stderr
    assert listed_in(cache) == [record]


def test_an_ambiguous_prefix_is_refused(cache, publish, command):
    seen = {}
    for number in count():
        name = make_artifact(generation=number).id
        if name[:4] in seen:
            break
        seen[name[:4]] = number
    first, second = (publish(cache, generation=each) for each in (seen[name[:4]], number))
    error = command("revoke", name[:4], status=2).stderr
    assert first.artifact.id in error and second.artifact.id in error
    command("revoke", first.artifact.id)
    assert listed_in(cache) == [second]


@pytest.mark.parametrize("remains", [None, b"PK"])
def test_copy_heals_wheels_that_are_missing_or_cut_short(
    cache, listable_cache, publish, publish_hook, command, remains
):
    record, storage = publish(cache), listable_cache.storage
    publish_hook(cache)
    command("copy", cache, listable_cache)
    for path in map(layout.wheel, [record.wheel, *cache.hook_wheels()]):
        storage.write(path, remains) if remains else storage.delete(path)
    assert command("copy", cache, listable_cache, "--json").json["copied"] == ids(record)
    command("verify", "--cache", listable_cache)


def test_repair_restores_a_manifest_from_the_index_and_a_revocation_from_its_manifest(cache, publish, command):
    kept, revoked = publish(cache), publish(cache, "cpu_adam")
    Publisher(cache).revoke(revoked)
    paths = sorted([layout.manifest(kept.artifact), layout.revocation(revoked.artifact)])
    for path in paths:
        cache.storage.write(path, b"")
    assert "is corrupt" in command("revoke", kept.artifact.id, status=1).stderr
    assert command("verify", "--repair", "--json").json["repaired"] == paths
    assert listed_in(cache) == [kept]


def test_what_macos_leaves_beside_a_revocation_is_ignored(cache, publish, command):
    record = publish(cache)
    folder, _, name = layout.revocation(record.artifact).rpartition("/")
    cache.storage.write(f"{folder}/._{name}", b"\0\5")
    Publisher(cache).revoke(record)
    command("verify")


@pytest.mark.parametrize(
    "path", [layout.op_index(STACK.key, "fused_adam"), layout.ops_index(STACK.key)], ids=["op", "ops"]
)
def test_over_http_a_listed_index_that_is_missing_is_no_empty_one(cache, publish, command, tmp_path, path):
    publish(cache)
    cache.storage.delete(path)
    with faulty_server(cache.storage.root) as server:
        assert f"{path} is listed, but missing" in command("verify", "--cache", server.url, status=1).stdout
        command("copy", server.url, tmp_path / "copy", status=1)


def test_fetch_says_when_there_is_no_cache_to_ask_for_revocations(cache, publish, resolver_from, tmp_path, capsys):
    publish(cache)
    resolver_from(cache).fetch(REQUEST)
    notes = {file: file.stat().st_ino for file in tmp_path.glob("store/**/.*.json")}
    assert fetch_ops(resolver_from(tmp_path / "not mounted"), "cuda", [REQUEST.op])[0].artifact
    assert "not checked" in capsys.readouterr().err
    assert {file: file.stat().st_ino for file in notes} == notes != {}


def test_what_root_publishes_belongs_to_the_caches_owner(cache, publish):
    cache.storage.root.mkdir()
    os.chown(cache.storage.root, USER.pw_uid, USER.pw_gid)
    publish(cache)
    files = [file for folder in ("index", "manifests", "wheels") for file in (cache.storage.root / folder).rglob("*")]
    assert {(file.stat().st_uid, file.stat().st_gid) for file in files} == {(USER.pw_uid, USER.pw_gid)}


def test_copy_cannot_heal_with_a_wheel_that_was_packed_otherwise(cache, publish, command, tmp_path):
    record, mirror = publish(cache), open_cache(tmp_path / "mirror")
    twin, file = make_wheel(tmp_path / "twin", record.artifact, extra={"dsprebuild_ops/." + record.artifact.id: ""})
    Publisher(mirror).publish(twin, file)
    assert command("copy", cache, mirror, "--json").json["present"] == ids(record)
    mirror.storage.delete(layout.wheel(twin.wheel))
    assert "packed otherwise" in command("copy", cache, mirror, status=1).stderr


def test_a_site_store_is_for_all_users_whatever_the_umask(tmp_path):
    previous = os.umask(0o077)
    try:
        store = writable_store(settings(store=tmp_path / "site", site_store=tmp_path / "site"))
    finally:
        os.umask(previous)
    assert store.root.stat().st_mode & 0o777 == 0o755


def test_repair_unlists_nothing_behind_a_link(cache, publish, command, tmp_path):
    record, folder = publish(cache), cache.storage.root / layout.manifests(STACK.key)
    folder.symlink_to(folder.rename(tmp_path / "another disk"))
    report = command("verify", "--repair", "--json", status=1).json
    assert report["repaired"] == [] and "symbolic link" in report["problems"][0]
    assert listed_in(cache) == [record] and cache.storage.read(layout.page(record.wheel.project))


def test_repair_drops_what_has_neither_manifest_nor_wheel(cache, publish, command):
    kept, lost = publish(cache), publish(cache, stack=STACK._replace(python="cp312"))
    for path in (layout.manifest(lost.artifact), layout.wheel(lost.wheel)):
        cache.storage.delete(path)
    cache.storage.write(layout.page("dsprebuild-gone"), b"")
    assert "is left over" in command("verify", status=1).stdout
    command("verify", "--repair")
    assert listed_in(cache) == [kept] and cache.storage.folders(layout.PAGES) == [kept.wheel.project]


def test_a_revocation_whose_file_was_lost_holds_and_is_restored(cache, publish, command):
    Publisher(cache).revoke(record := publish(cache))
    cache.storage.delete(layout.revocation(record.artifact))
    sibling = publish(cache, generation=1)
    assert listed_in(cache) == [sibling]
    assert command("verify", "--repair", "--json").json["repaired"] == [layout.revocation(record.artifact)]


@pytest.mark.parametrize("kind", ["directory", "server"])
def test_copy_replaces_what_an_interrupted_transfer_left(kind, cache, make_cache, publish, command, tmp_path):
    record, destination, behind = publish(cache), make_cache(kind), open_cache(tmp_path / "home")
    for path in (layout.wheel(record.wheel), layout.wheel_metadata(record.wheel)):
        behind.storage.write(path, cache.storage.read(path)[:20])
    assert command("copy", cache, destination, "--json").json["copied"] == ids(record)
    command("verify", "--cache", behind)


def test_a_record_is_refused_when_its_index_is_full(cache, publish, command, monkeypatch):
    records, path = [publish(cache, generation=each) for each in range(2)], layout.op_index(STACK.key, REQUEST.op)
    monkeypatch.setattr(document, "MAX_BYTES", len(cache.storage.read(path)) + 100)
    with pytest.raises(CorruptError, match=r"cannot be listed.*Make room"):
        publish(cache, generation=2)
    assert ids(*listed_in(cache)) == ids(*records)
    assert command("verify", "--json").json["artifacts"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("cure", [["verify", "--repair"], ["gc", "--max-size", "0", "--delete"]], ids=["repair", "gc"])
def test_an_index_that_is_too_large_to_read_is_replaced(cure, cache, publish, command):
    publish(cache)
    os.truncate(cache.storage.root / layout.op_index(STACK.key, REQUEST.op), document.MAX_BYTES + 1)
    assert "--repair" in command("verify", status=1).stdout
    command(*cure)
    command("verify")


def test_over_http_a_lost_list_of_environments_is_noted(cache, publish, command):
    publish(cache)
    cache.storage.delete(layout.STACKS_INDEX)
    with faulty_server(cache.storage.root) as server:
        [note] = command("verify", "--cache", server.url, "--json").json["notes"]
    assert "no artifact was checked" in note and "--repair" in note


def test_over_http_a_cache_that_never_had_an_artifact_has_no_problem(cache, command):
    Publisher(cache).prepare()
    with faulty_server(cache.storage.root) as server:
        assert "Checked 0 artifacts" in command("verify", "--cache", server.url).stdout


def test_copy_brings_a_chain_of_prerequisites_in_load_order(cache, publish, command, tmp_path):
    chain = [publish(cache, "c"), publish(cache, "b", loads_first=("c",)), publish(cache, "a", loads_first=("b",))]
    said = command("copy", cache, tmp_path / "copy", "--ops", "a").stderr
    assert said.splitlines() == [f"Copied {record.artifact}" for record in chain]


def test_list_and_revoke_read_only_the_manifests_that_they_need(cache, publish, command, reads):
    wanted = publish(cache)
    publish(cache, "cpu_adam")
    reads.clear()
    command("list", "--ops", REQUEST.op)
    command("revoke", wanted.artifact.id[:8])
    assert {layout.id_of(path) for path in reads if path.startswith(layout.MANIFESTS)} == {wanted.artifact.id}


@pytest.fixture
def reads(monkeypatch):
    """The paths that are read from any directory."""
    download, paths = DirectoryStorage.download, []
    monkeypatch.setattr(DirectoryStorage, "download", lambda *given: paths.append(given[1]) or download(*given))
    return paths


def test_verify_of_one_op_checks_all_of_its_files_and_reads_no_other_ops(cache, publish, command, reads):
    record, other, root = publish(cache), publish(cache, "cpu_adam"), cache.storage.root
    own = [layout.manifest(record.artifact), layout.wheel(record.wheel), layout.wheel_metadata(record.wheel)]
    reads.clear()
    command("verify", "--ops", REQUEST.op)
    assert [path for path in reads if "cpu_adam" in path.replace("-", "_")] == []
    for file in (root / path for path in own + layout.indexes_of(record)):
        good = file.read_bytes()
        file.write_bytes(b"{}")
        command("verify", "--ops", REQUEST.op, status=1)
        file.write_bytes(good)
        for opened in (file, file.parent):
            opened.chmod((mode := opened.stat().st_mode) | 0o002)
            [problem] = command("verify", "--ops", REQUEST.op, "--json", status=1).json["problems"]
            assert command("verify", "--json", status=1).json["problems"] == [problem]
            opened.chmod(mode)
    cache.storage.delete(page := layout.page(other.wheel.project))
    assert command("verify", "--ops", REQUEST.op, "--repair", "--json").json["repaired"] == [page]


def test_a_repeated_copy_reads_the_manifests_only_of_ops_that_changed(cache, publish, command, reads, tmp_path):
    old = [publish(cache), publish(cache, "triton_helper", stack=STACK._replace(provider="triton"))]
    command("copy", cache, tmp_path / "copy")
    new = publish(cache, "cpu_adam")
    cache.storage.delete(layout.op_index(STACK.key, "cpu_adam"))  # A stale index of the source hides nothing.
    reads.clear()
    report = command("copy", cache, tmp_path / "copy", "--json").json
    assert (report["copied"], report["present"]) == (ids(new), ids(*old))
    assert {layout.id_of(path) for path in reads if layout.MANIFESTS in path} == {new.artifact.id}


def test_a_repeated_copy_brings_new_signatures_and_mends_an_entry(cache, publish, make_key, command, tmp_path):
    unsigned, mirror = publish(cache), open_cache(tmp_path / "mirror")
    command("copy", cache, mirror)
    signed = publish(cache, key=make_key("site").private)
    assert command("copy", cache, mirror, "--json").json["copied"] == ids(signed)
    good = mirror.storage.read(path := layout.op_index(STACK.key, REQUEST.op))
    mirror.storage.write(path, good.replace(b"g++ 12", b"g++ 13"))
    assert command("copy", cache, mirror, "--json").json["copied"] == ids(signed, unsigned)
    assert mirror.storage.read(path) == good


def test_skimming_an_index_agrees_with_parsing_it_whatever_byte_is_changed(cache, publish, make_key):
    records = [publish(cache), publish(cache, key=make_key("site").private)]
    good = cache.storage.read(layout.op_index(STACK.key, REQUEST.op))
    assert {name: each.wheel for name, each in skim(good).items()} == {a.id: wheel for a, wheel in records}
    wheels, chance = {record.wheel.filename for record in records}, random.Random(0)
    for position in range(len(good)):
        data = good[:position] + chance.choice([b"", b"0", b'"', b",", b"}", b"x"]) + good[position + 1 :]
        skimmed = {name: each.wheel for name, each in skim(data).items() if each.wheel.filename in wheels}
        parsed = OpIndex.load(data, "").records if skimmed else ()
        assert skimmed == {artifact.id: wheel for artifact, wheel in parsed}


def test_status_calls_a_wheel_that_was_cut_short_no_hit(any_cache, publish, command, tmp_path):
    (nothing := tmp_path / "nothing").mkdir()
    prefix = make_environment(tmp_path / "env", nothing)
    record = publish(any_cache, stack=find_environment(str(prefix)).stack("deepspeed"))
    status = ["status", "--python", prefix, "--cache", any_cache, "--json"]
    assert command(*status).json["ops"][0]["hit"]
    (open_cache(tmp_path / "home") if any_cache.storage.is_managed else any_cache).storage.write(
        layout.wheel(record.wheel), b"PK"
    )
    assert "is truncated" in command(*status, status=1).json["ops"][0]["reason"]


def test_verify_for_one_python_checks_the_wheels_of_all_its_providers(cache, publish):
    damaged = publish(cache, "triton_helper", stack=STACK._replace(provider="triton"))
    publish(cache)
    publish(cache, stack=STACK._replace(python="cp312"))
    cache.storage.write(layout.wheel(damaged.wheel), b"")
    report = Verifier(cache).run(STACK.key)
    assert report.artifacts == 2
    assert [damaged.wheel.filename in problem for problem in report.problems] == [True]
