"""`sign`, and what it means for `revoke`."""

import zipfile

import pytest

from dsprebuild.builder import packing
from dsprebuild.cache import layout
from dsprebuild.cache.pins import best_of_each_project
from dsprebuild.cache.publisher import Publisher
from dsprebuild.model import trust
from dsprebuild.model.manifest import Artifact
from dsprebuild.model.selection import Obstacle, OpRequest
from released.site import contents
from support.artifacts import STACK, listed_in, make_artifact, make_wheel
from support.misses import obstacles

REQUEST = OpRequest("fused_adam", "cuda")


@pytest.fixture
def old(make_key):
    return make_key("old")


@pytest.fixture
def new(make_key):
    return make_key("new")


@pytest.fixture
def sign(command):
    def sign(cache, key, *flags, status=0):
        secret = key.public_file.removesuffix(".pub")
        return command("sign", "--cache", cache, "--signing-key", secret, "--json", *flags, status=status).json

    return sign


def live(cache):
    return {record.artifact.id for record in listed_in(cache)}


def test_a_site_starts_using_keys_with_no_compile(any_cache, publish, new, sign, resolver_from, command, monkeypatch):
    environments = [STACK, STACK._replace(provider="triton"), STACK._replace(machine="aarch64")]
    records = [publish(any_cache, arch="8.0", stack=each) for each in environments]
    resolver_from(any_cache).obtain(REQUEST)  # The node's store holds the unsigned build.
    wary = resolver_from(any_cache, trusted_keys=new.public_file)
    assert set(obstacles(wary.obtain(REQUEST))) == {Obstacle.TRUST}
    twins = {each["from"]: each["id"] for each in sign(any_cache, new)["signed"]}
    assert twins.keys() == {record.artifact.id for record in records}
    loaded = wary.obtain(REQUEST)
    assert (loaded.artifact.id, loaded.main_file.read_bytes()) == (twins[records[0].artifact.id], b"binary")
    assert {each.artifact.id for each in best_of_each_project(listed_in(any_cache))} == set(twins.values())
    again = sign(any_cache, new)
    assert (again["signed"], again["present"]) == ([], sorted(twins.values()))
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", new.public_file)
    assert command("verify", "--cache", any_cache, "--json").json["artifacts"] == 6


def test_published_files_never_change_and_a_dry_run_changes_nothing(cache, publish, new, sign, tmp_path):
    publish(cache)
    before = contents(tmp_path / "cache")
    assert len(sign(cache, new, "--dry-run")["signed"]) == 1 and contents(tmp_path / "cache") == before
    sign(cache, new)
    published = {path: data for path, data in before.items() if path.startswith(("wheels/", "manifests/"))}
    assert len(published) == 3 and published.items() <= contents(tmp_path / "cache").items()


def test_during_a_change_of_keys_either_key_loads_the_new_twin(cache, publish, old, new, sign, resolver_from):
    publish(cache, arch="8.0")
    sign(cache, old)
    [twin] = sign(cache, new)["signed"]
    for key in (old, new):
        assert resolver_from(cache, trusted_keys=key.public_file).published(REQUEST).artifact.id == twin["id"]


def test_with_trusted_keys_only_what_they_signed_is_signed(cache, publish, old, new, make_key, sign, monkeypatch):
    ours = publish(cache, key=old.private)
    publish(cache, "cpu_adam")
    publish(cache, "async_io", key=make_key("stranger").private)
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", old.public_file)
    report = sign(cache, new, status=1)
    assert [each["from"] for each in report["signed"]] == [ours.artifact.id]
    assert ["--untrusted" in problem for problem in report["problems"]] == [True, True]
    assert len(sign(cache, new, "--untrusted")["signed"]) == 2


def test_nothing_that_fails_a_check_is_signed(cache, publish, new, sign, tmp_path):
    good = publish(cache)
    cache.storage.write(layout.wheel(publish(cache, "cpu_adam").wheel), b"cut short")
    forged = Artifact.parse(
        {**make_artifact("pin_memory").to_json(), "signatures": make_artifact(key=new.private).signatures}
    )
    for artifact, traits in [
        (make_artifact("async_io"), {"binary": b"others"}),
        (make_artifact("quantizer"), {"extra": {"start.pth": "import os"}}),
        (forged, {}),
    ]:
        Publisher(cache).publish(*make_wheel(tmp_path / "made", artifact, **traits))
    report = sign(cache, new, "--untrusted", status=1)
    assert [each["from"] for each in report["signed"]] == [good.artifact.id]
    for words in ("is truncated", "wrong hash", "also holds 'start.pth'", "changed after it was signed"):
        assert sum(words in problem for problem in report["problems"]) == 1


def test_a_revoked_artifact_is_not_signed(any_cache, publish, new, sign, command):
    command("revoke", publish(any_cache).artifact.id, "--cache", any_cache)
    assert sign(any_cache, new)["signed"] == [] and live(any_cache) == set()


def test_another_key_does_not_bring_back_a_revoked_twin(cache, publish, old, new, sign):
    """Release 0.1.0 revokes just the id that it is given."""
    source = publish(cache)
    sign(cache, old)
    Publisher(cache).revoke(next(record for record in listed_in(cache) if record != source))
    for key in (old, new):
        assert sign(cache, key)["withheld"] == [source.artifact.id]
    assert live(cache) == set()


def test_a_revocation_that_cannot_be_read_keeps_its_stack_from_being_signed(cache, publish, new, sign):
    source = publish(cache)
    cache.storage.write(layout.revocation(trust.sign(source.artifact, new.private)), b"{")
    assert "may be a revocation" in sign(cache, new, status=1)["problems"][0]
    assert live(cache) == {source.artifact.id}


def test_a_revocation_during_the_signing_takes_the_twin_too(cache, publish, new, sign, monkeypatch):
    source, pack = publish(cache), packing.pack_twin
    packer = "dsprebuild.cli.maintenance.sign.pack_twin"
    monkeypatch.setattr(packer, lambda *given: Publisher(cache).revoke(source) and pack(*given))
    assert sign(cache, new)["withheld"] == [source.artifact.id] and live(cache) == set()


def test_revoking_a_twin_leaves_nodes_nothing_to_fall_back_on(any_cache, publish, old, new, sign, command):
    publish(any_cache)
    sign(any_cache, old)
    [twin] = sign(any_cache, new)["signed"]
    other = publish(any_cache, binary=b"another")
    assert len(command("revoke", twin["id"], "--cache", any_cache, "--json").json["revoked"]) == 3
    assert live(any_cache) == {other.artifact.id}


def test_revoking_the_old_keys_artifact_takes_the_new_keys_too(cache, publish, old, new, sign, command):
    source = publish(cache, key=old.private)
    [twin] = sign(cache, new)["signed"]
    assert command("revoke", source.artifact.id, "--json").json["revoked"] == [source.artifact.id, twin["id"]]
    assert live(cache) == set()


def test_ids_and_ops_choose_and_prerequisites_go_first(cache, publish, new, sign):
    publish(cache, "async_io", loads_first=("pin_memory",))
    publish(cache, "pin_memory")
    named, _ = publish(cache, "cpu_adam"), publish(cache)
    assert [each["op"] for each in sign(cache, new, "--ops", "async_io")["signed"]] == ["pin_memory", "async_io"]
    assert [each["op"] for each in sign(cache, new, named.artifact.id[:6])["signed"]] == ["cpu_adam"]


def test_a_node_passes_over_its_unsigned_wheel_and_fetches_the_twin(cache, publish, new, sign, resolver_from, tmp_path):
    with zipfile.ZipFile(tmp_path / "made" / publish(cache, arch="8.0").wheel.filename) as wheel:
        wheel.extractall(tmp_path / "env/site-packages")
    sign(cache, new)
    assert resolver_from(cache).obtain(REQUEST).source == "installed wheel"
    assert resolver_from(cache, trusted_keys=new.public_file).obtain(REQUEST).source == "store"


def test_a_copy_with_the_new_key_trusted_takes_the_twins_alone(
    cache, publish, new, sign, command, tmp_path, monkeypatch
):
    publish(cache)
    [twin] = sign(cache, new)["signed"]
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", new.public_file)
    assert command("copy", cache, tmp_path / "mirror", "--json").json["copied"] == [twin["id"]]


def test_with_no_key_it_says_how_to_make_one(cache, publish, command):
    publish(cache)
    assert "dsprebuild keygen" in command("sign", status=2).stderr
