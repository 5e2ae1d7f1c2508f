"""What a later release wrote is passed over by readers, and kept by writers."""

import json
import os
import time
import zipfile

import pytest

from dsprebuild.cache import layout
from dsprebuild.cache.index import project_page
from dsprebuild.cache.pins import hook_pin
from dsprebuild.cache.publisher import Publisher
from dsprebuild.formats import v1
from dsprebuild.model import document
from dsprebuild.model.selection import OpRequest
from support.artifacts import STACK, make_artifact, make_wheel, open_cache

INDEX = layout.op_index(STACK.key, "fused_adam")


def add_later_record(cache, sibling, kind):
    """Write what a later release might, on the page of `sibling`. Return its entry and its files."""
    entry = json.loads(document.canonical(sibling.to_json()))
    entry["manifest"]["provenance"]["compiler"] = {"name": "g++"}
    name = v1.artifact_id(entry["manifest"], entry["signatures"])
    wheel = sibling.wheel._replace(filename=sibling.wheel.filename.replace(sibling.artifact.id, name))
    entry["wheel"] = wheel.to_json()
    files = {layout.wheel(wheel): b"wheel", layout.wheel_metadata(wheel): b"metadata"}
    if kind != "no manifest":
        manifest = layout.manifest(sibling.artifact).replace(sibling.artifact.id, name)
        files[manifest] = document.dump(**entry, format=2 if kind == "newer format" else 1)
    for path, data in files.items():
        cache.storage.write(path, data)
    index = json.loads(cache.storage.read(INDEX))
    artifacts = sorted([*index["artifacts"], entry], key=lambda each: each["wheel"]["filename"].partition("+h")[2])
    cache.storage.write(INDEX, document.dump(**index | {"artifacts": artifacts, "mirrors": ["a"]}))
    cache.storage.write(layout.page(wheel.project), project_page([sibling.wheel, wheel]))
    return entry, files


@pytest.mark.parametrize("kind", ["odd values", "newer format", "no manifest"])
def test_a_record_that_cannot_be_parsed_is_skipped_and_kept(kind, cache, publish, resolver_from, command):
    sibling = publish(cache)
    entry, files = add_later_record(cache, sibling, kind)
    for file in cache.storage.root.rglob("*"):
        os.utime(file, (time.time() - 10 * 86400,) * 2)
    assert resolver_from(cache).fetch(OpRequest("fused_adam", "cuda")).artifact == sibling.artifact
    assert [each["id"] for each in command("list", "--json").json["artifacts"]] == [sibling.artifact.id]

    for step in (
        lambda: publish(cache, generation=1),
        lambda: command("verify", "--repair"),
        lambda: command("revoke", sibling.artifact.id),
        lambda: command("gc", "--max-size", "0", "--delete"),
        lambda: command("verify", "--repair"),
    ):
        step()
        index = json.loads(cache.storage.read(INDEX))
        assert entry in index["artifacts"] and index["mirrors"] == ["a"]
        assert entry["wheel"]["filename"].encode() in cache.storage.read(layout.page(sibling.wheel.project))
        assert {path: cache.storage.read(path) for path in files} == files
    assert list(cache.records()) == []


def test_copy_says_what_it_cannot_read_and_brings_the_rest(cache, publish, command, tmp_path):
    add_later_record(cache, sibling := publish(cache), "newer format")
    report = command("copy", cache, tmp_path / "mirror", "--json", status=1).json
    assert report["copied"] == [sibling.artifact.id] and "Upgrade dsprebuild" in report["problems"][0]


def test_an_index_of_a_later_format_is_left_alone(cache, publish, command):
    record = publish(cache)
    cache.storage.write(INDEX, b'{"format":2}')
    command("verify", "--repair")
    command("gc", "--max-size", "0", "--delete")
    assert cache.storage.read(INDEX) == b'{"format":2}' and cache.storage.read(layout.manifest(record.artifact))


def test_later_kinds_of_artifact_are_left_alone(cache, publish, command):
    publish(cache)
    name = "wheels/0123456789abcdef/dsprebuild3_op-1+h0-py3-none-any.whl"
    paths = [f"v3/{name}", f"v3/{INDEX}", "v3/manifests/a/b/c.json", "simple/dsprebuild3-op/index.html"]
    for path in paths:
        cache.storage.write(path, b"later")
        os.utime(cache.storage.root / path, (0, 0))
    command("gc", "--max-size", "0", "--delete")
    assert command("verify", "--repair", "--json").json["repaired"] == []
    assert {cache.storage.read(path) for path in paths} == {b"later"}


def test_unknown_fields_survive_copy_the_server_and_indexing(cache, make_cache, command, tmp_path):
    record, file = make_wheel(tmp_path, make_artifact())
    record = record._replace(unknown={"attested": {"by": "ci"}})
    Publisher(cache).prepare()
    Publisher(cache).publish(record, file)
    command("copy", cache, make_cache("server"))
    behind = open_cache(tmp_path / "home")
    behind.storage.delete(INDEX)
    command("verify", "--repair", "--cache", behind)
    for path in (INDEX, layout.manifest(record.artifact)):
        assert b'"attested":{"by":"ci"}' in behind.storage.read(path)


def test_the_latest_build_of_the_newest_release_is_pinned_also_in_a_copy(cache, make_cache, command, tmp_path):
    Publisher(cache).prepare()
    for version in ("0.1.0+hff", "0.1.0+h00", "0.1.0+h88", "0.0.9+hff"):
        with zipfile.ZipFile(file := tmp_path / f"dsprebuild-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"dsprebuild-{version}.dist-info/METADATA", "Name: dsprebuild\n")
        Publisher(cache).publish_hook(file)
    command("copy", cache, url := make_cache("server"))
    assert hook_pin(cache) == hook_pin(open_cache(url)) == "dsprebuild==0.1.0+h88"
