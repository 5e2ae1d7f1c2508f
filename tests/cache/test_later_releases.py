"""What cannot be read is passed over by nodes, and never removed."""

import json
import os
import zipfile

from dsprebuild.cache import layout
from dsprebuild.cache.pins import hook_wheel
from dsprebuild.cache.publisher import Publisher
from dsprebuild.model import document
from dsprebuild.model.selection import OpRequest
from support.artifacts import STACK, listed_in, open_cache

INDEX = layout.op_index(STACK.key, "fused_adam")


def edit(cache, path, change):
    change(fields := json.loads(cache.storage.read(path)))
    cache.storage.write(path, document.canonical(fields))


def test_a_damaged_entry_hides_no_other_and_is_repaired(cache, publish, resolver_from, command):
    records = sorted([publish(cache), publish(cache, generation=1)], key=lambda each: each.artifact.id)
    whole = cache.storage.read(INDEX)
    edit(cache, INDEX, lambda fields: fields["artifacts"][0].pop("signatures"))
    assert cache.index(STACK.key, "fused_adam").damaged == 1
    assert resolver_from(cache).fetch(OpRequest("fused_adam", "cuda")).artifact == records[1].artifact
    command("verify", "--repair")
    assert cache.storage.read(INDEX) == whole


def test_gc_keeps_a_wheel_that_only_a_damaged_entry_may_name(cache, publish, command):
    record = publish(cache)
    edit(cache, INDEX, lambda fields: fields["artifacts"][0].pop("signatures"))
    cache.storage.delete(layout.manifest(record.artifact))
    os.utime(cache.storage.root / layout.wheel(record.wheel), (0, 0))
    command("gc", "--delete")
    assert cache.size_of(record.wheel) == record.wheel.content.size


def test_a_manifest_of_a_later_format_stops_gc_and_is_left_behind_by_copy(cache, publish, command, tmp_path):
    readable, later = publish(cache), publish(cache, generation=1)
    edit(cache, path := layout.manifest(later.artifact), lambda fields: fields.update(format=99))
    before = cache.storage.read(path)
    assert "Upgrade dsprebuild" in command("gc", "--max-size", "0", "--delete", status=1).stderr
    command("verify", "--repair", status=1)
    assert cache.storage.read(path) == before and len(listed_in(cache)) == 2
    report = command("copy", cache, tmp_path / "mirror", "--json", status=1).json
    assert report["copied"] == [readable.artifact.id] and "Upgrade dsprebuild" in report["problems"][0]


def test_later_kinds_of_artifact_are_left_alone(cache, publish, command):
    publish(cache)
    name = "wheels/0123456789abcdef/dsprebuild99_op-1+h0-py3-none-any.whl"
    paths = [f"v99/{name}", f"v99/{INDEX}", "v99/manifests/a/b/c.json", "simple/dsprebuild99-op/index.html"]
    for path in paths:
        cache.storage.write(path, b"later")
        os.utime(cache.storage.root / path, (0, 0))
    command("gc", "--max-size", "0", "--delete")
    assert command("verify", "--repair", "--json").json["repaired"] == []
    assert {cache.storage.read(path) for path in paths} == {b"later"}


def test_the_latest_build_of_the_newest_release_is_pinned_also_in_a_copy(cache, make_cache, command, tmp_path):
    Publisher(cache).prepare()
    for version in ("0.1.0+hff", "0.1.0+h00", "0.1.0+h88", "0.0.9+hff"):
        with zipfile.ZipFile(file := tmp_path / f"dsprebuild-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"dsprebuild-{version}.dist-info/METADATA", "Name: dsprebuild\n")
        Publisher(cache).publish_hook(file)
    command("copy", cache, url := make_cache("server"))
    assert hook_wheel(cache, ()).pin == hook_wheel(open_cache(url), ()).pin == "dsprebuild==0.1.0+h88"
