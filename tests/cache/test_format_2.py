"""Other providers' artifacts, and ops for other machines, go through a cache as DeepSpeed's x86-64 ops do."""

import json
import shutil

import pytest

from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import NewerFormatError
from dsprebuild.model import document, trust
from dsprebuild.model.manifest import EMULATED, Artifact
from dsprebuild.model.wheel import Record
from dsprebuild.resolver.stores import WritableStore
from released.site import age
from support.artifacts import STACK, listed_in, make_artifact, make_wheel, open_cache

TRITON = STACK._replace(provider="triton")
ARM = STACK._replace(machine="aarch64")


def listed(command, location, *flags):
    return sorted(each["id"] for each in command("list", "--cache", location, "--json", *flags).json["artifacts"])


def ids(*records):
    return sorted(record.artifact.id for record in records)


def test_its_names_never_change(tmp_path):
    record, _ = make_wheel(tmp_path, make_artifact("triton_helper", stack=TRITON, cpu=3, arch="8.0"))
    assert (
        layout.manifest(record.artifact)
        == "v2/manifests/v2-triton-cp311-torch2.5.1_cu124-f1b8497747d2/triton_helper/957960965813fb67db18.json"
    )
    assert record.wheel.filename == (
        "dsprebuild2_triton_helper_sm80_v3_d3193070-1+h957960965813fb67db18-cp311-cp311-manylinux_2_17_x86_64.whl"
    )
    assert record.artifact.folder_in_wheel == f"dsprebuild2_ops/triton/triton_helper/{record.artifact.id}"
    assert record.artifact.message.startswith(b"dsprebuild manifest 2\n{")
    assert ARM.key == "v2-deepspeed-cp311-torch2.5.1_cu124-263a27ff6c37"


def test_a_record_states_its_format_its_provider_and_the_name_of_its_cpu_level(tmp_path):
    record, _ = make_wheel(tmp_path, make_artifact(stack=TRITON, cpu=3))
    stored = json.loads(document.dump(**record.to_json()))
    manifest = stored["manifest"]
    assert (stored["format"], manifest["format"], manifest["identity"]["environment"]["provider"]) == (2, 2, "triton")
    assert (manifest["requirements"]["cpu_level"], manifest["provenance"]["version"]) == ("x86-64-v3", "0.15.4")
    assert Record.parse(stored) == record


def test_a_cpu_level_that_this_release_does_not_know_is_never_met():
    stored = make_artifact(stack=ARM).to_json()
    stored["manifest"]["requirements"]["cpu_level"] = "sve9000"
    artifact = Artifact.parse(stored)
    assert artifact.manifest.requirements.unknown == {"cpu_level": "sve9000"}
    assert "sve9000" in artifact.wheel_filename


@pytest.mark.parametrize(
    ("checks", "proof"),
    [
        (("audited",), "not loaded"),
        (("audited", EMULATED, "loaded"), "loaded under emulation, not run"),
        (("audited", "loaded", "ran fp32", EMULATED), "ran fp32 under emulation"),
    ],
)
def test_what_was_proven_is_told_as_just_that(checks, proof):
    assert make_artifact(stack=ARM, checks=checks).manifest.provenance.proof == proof


def test_the_provider_is_signed(make_key):
    key = make_key("site").private
    stored = make_artifact(stack=TRITON, key=key).to_json()
    assert not trust.distrust(Artifact.parse(stored), [trust.public_key_of(key)])
    stored["manifest"]["identity"]["environment"]["provider"] = "extension"
    assert "changed" in trust.distrust(Artifact.parse(stored), [trust.public_key_of(key)])


def test_it_is_published_listed_fetched_verified_copied_and_revoked(any_cache, publish, command, tmp_path):
    location = any_cache.storage.location
    records = [publish(any_cache, stack=each) for each in (STACK, TRITON, ARM)]
    assert sorted(any_cache.stacks()) == sorted([STACK.key, TRITON.key, ARM.key])
    assert json.loads(any_cache.storage.read("index/environments.json"))["names"] == [STACK.key]
    assert listed(command, location) == ids(*records)
    assert command("verify", "--cache", location, "--json").json["artifacts"] == 3
    page = any_cache.storage.read(layout.page(records[1].wheel.project)).decode()
    assert records[1].wheel.project.startswith("dsprebuild2-") and 'href="../../v2/wheels/' in page

    store = WritableStore(tmp_path)
    local = store.add(any_cache, records[1])
    assert local.folder.is_relative_to(tmp_path / "v2") and list(store.everything()) == [local]

    command("copy", location, tmp_path / "mirror")
    assert listed(command, tmp_path / "mirror") == ids(*records)
    command("revoke", records[1].artifact.id, "--cache", location)
    command("copy", location, tmp_path / "mirror")
    assert open_cache(tmp_path / "mirror").index(TRITON.key, "fused_adam").revoked == {records[1].artifact.id}
    command("verify", "--cache", location)


def test_gc_removes_it_with_its_page_and_its_lists(listable_cache, publish, command):
    storage = listable_cache.storage
    publish(listable_cache, stack=TRITON)
    command("gc", "--cache", storage.location, "--max-size", "1", "--delete")
    assert [*storage.paths("v2/"), *storage.paths("simple/")] == ["v2/index/environments.json"]
    command("verify", "--cache", storage.location)


def test_gc_removes_its_stray_wheels_and_spares_the_others(cache, publish, command, tmp_path):
    kept, lost = (publish(cache, op, stack=TRITON) for op in ("kept", "lost"))
    cache.storage.delete(layout.manifest(lost.artifact))
    cache.storage.delete(layout.op_index(TRITON.key, "lost"))
    age(tmp_path / "cache")
    command("gc", "--delete")
    assert sorted(cache.storage.paths("v2/wheels/")) == [layout.wheel(kept.wheel), layout.wheel_metadata(kept.wheel)]


def test_gc_cleans_a_store_of_it(cache, publish, command, tmp_path):
    (tmp_path / "store").mkdir(0o700)
    local = WritableStore(tmp_path / "store").add(cache, publish(cache, stack=TRITON))
    command("gc", "--store", tmp_path / "store", "--max-size", "1", "--delete")
    assert not local.folder.exists()


def test_repair_rebuilds_its_indexes(cache, publish, command, tmp_path):
    records = [publish(cache, stack=each) for each in (STACK, TRITON)]
    shutil.rmtree(tmp_path / "cache/v2/index")
    shutil.rmtree(tmp_path / "cache/simple")
    command("verify", status=1)
    command("verify", "--repair")
    command("verify")
    assert ids(*listed_in(cache)) == ids(*records)


def test_the_next_publisher_finishes_what_a_killed_one_began(cache, publish, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Publisher, "reindex", lambda *_: 1 / 0)
        publish(cache, stack=TRITON)
    assert not listed_in(cache)
    Publisher(cache).prepare()
    assert [record.artifact.stack for record in listed_in(cache)] == [TRITON]


def test_a_cache_of_format_1_gets_no_folder_for_it(cache, publish, command, tmp_path):
    publish(cache)
    command("verify", "--repair")
    command("gc", "--max-size", "1", "--delete")
    assert not (tmp_path / "cache/v2").exists()


def test_a_later_format_in_its_place_asks_for_an_upgrade():
    with (
        pytest.raises(NewerFormatError, match="up to 2"),
        document.reading(b'{"format":3}', "it", layout.format_at("v2/")),
    ):
        pass
