"""`gc` keeps what a fleet needs and what was downloaded lately."""

import os
import time

import pytest

from dsprebuild.cache import layout
from dsprebuild.cache.maintenance.gc import used_since
from dsprebuild.node.finding import find_environment
from dsprebuild_server.downloads import DownloadNotes
from released.site import age
from released.stand_in import make_environment
from support import packages
from support.artifacts import STACK, listed_in, open_cache
from support.server import serving

FLEET = """
ops = ["fused_adam", "async_io"]
[environments.train]
python = "env/bin/python"
[nodes.mixed]
arch = "7.0;8.0"
cpu = "x86-64-v3"
"""
EVERYTHING = ["--older-than", "0s", "--delete"]


def left(cache):
    return {record.artifact.id for record in listed_in(cache)}


def ids(*records):
    return {record.artifact.id for record in records}


@pytest.fixture
def fleet(tmp_path):
    """The fleet file, and the stack of its environment."""
    (tmp_path / "nothing").mkdir()
    prefix = make_environment(tmp_path / "env", tmp_path / "nothing")
    (tmp_path / "fleet.toml").write_text(FLEET)
    return tmp_path / "fleet.toml", find_environment(str(prefix)).stack("deepspeed")


def test_what_any_job_on_a_fleets_nodes_would_load_stays(listable_cache, publish, fleet, command):
    file, stack = fleet

    def add(*op, stack=stack, **traits):
        return publish(listable_cache, *op, stack=stack, **traits)

    needed = [add(arch="7.0;8.0", mixed=True), add(arch="8.0"), add("pin_memory")]
    needed.append(add("async_io", loads_first=("pin_memory",), generation=1))
    add("async_io"), add(arch="9.0"), add("cpu_adam"), add(arch="8.0", stack=STACK)
    command("gc", "--cache", listable_cache, "--keep-fleet", file, *EVERYTHING)
    assert left(listable_cache) == ids(*needed)


def test_a_library_that_only_the_nodes_have_does_not_cost_them_their_op(cache, publish, fleet, command):
    record = publish(cache, "async_io", stack=fleet[1], libraries=("libonly-on-nodes.so.1",))
    command("gc", "--keep-fleet", fleet[0], *EVERYTHING)
    assert left(cache) == ids(record)


@pytest.mark.parametrize("spec", ["flash-attn==3", "./flash-attn"])
def test_a_package_that_is_yet_to_be_built_again_keeps_its_builds(cache, fleet, command, tmp_path, spec):
    file, stack = fleet
    (source := tmp_path / "flash-attn").mkdir()
    (source / "setup.py").write_text("# edited since the build")
    file.write_text(f'packages = ["{spec}"]{FLEET}')
    record = packages.publish(cache, tmp_path / "dist", str(source), arch="7.0;8.0", stack=stack)
    packages.publish(cache, tmp_path / "dist", str(source), arch="7.0;8.0", stack=STACK)
    command("gc", "--keep-fleet", file, *EVERYTHING)
    assert left(cache) == ids(record)


def test_an_environment_that_cannot_be_read_stops_the_removal(cache, publish, fleet, command, tmp_path):
    record = publish(cache)
    (tmp_path / "env/bin/python").unlink()
    assert "Nothing was removed" in command("gc", "--keep-fleet", fleet[0], *EVERYTHING, status=1).stderr
    assert left(cache) == ids(record)


def test_a_directory_goes_by_when_its_wheels_were_read(cache, publish, command, tmp_path):
    read = publish(cache, "async_io", loads_first=("pin_memory",))
    prerequisite, _ = publish(cache, "pin_memory"), publish(cache)
    other = publish(cache, stack=STACK._replace(provider="triton"))
    age(tmp_path / "cache", days=100)
    for record in (read, other):  # A real read would not do on a noatime mount.
        os.utime(tmp_path / "cache" / layout.wheel(record.wheel), (time.time() - 20 * 86400, 0))
    command("gc", "--keep-used", "30d", *EVERYTHING)
    assert left(cache) == ids(read, prerequisite, other)


def test_a_bucket_goes_by_what_its_server_sent(make_cache, publish, command, tmp_path):
    bucket = open_cache(make_cache("s3"))
    sent, _ = publish(bucket), publish(bucket, "cpu_adam")
    flags = ["gc", "--cache", bucket, "--keep-used", "30d"]
    assert "no download" in command(*flags).stderr
    with serving(bucket) as url:
        open_cache(url).download(sent.wheel, tmp_path / "wheel")
    command(*flags, *EVERYTHING)
    assert left(bucket) == ids(sent)


def test_a_wheel_is_noted_once_a_day_and_its_note_goes_after_it(cache, publish, command, tmp_path):
    downloads, path = DownloadNotes(cache.storage), layout.wheel(publish(cache).wheel)
    downloads.note(path)
    age(tmp_path / "cache", days=100)
    downloads.note(path)
    assert used_since(cache.storage, time.time() - 86400) == set()
    command("gc", "--delete")
    assert len(list(cache.storage.files(layout.NOTES))) == 1
    for _ in range(2):
        command("gc", "--keep-used", "30d", *EVERYTHING)
    assert list(cache.storage.files(layout.NOTES)) == [] and left(cache) == set()


def test_a_revoked_artifact_goes_although_it_was_used(cache, publish, command, tmp_path):
    record = publish(cache)
    command("revoke", record.artifact.id)
    command("gc", "--keep-used", "30d", "--delete")
    assert not (tmp_path / "cache" / layout.wheel(record.wheel)).exists()


def test_maintenance_passes_over_misses_and_a_mirrors_copies(cache, publish, command, tmp_path):
    publish(cache)
    for path in (others := ["misses/123.json", "upstream/0123/manifests/env/op/0123.json"]):
        cache.storage.write(path, b"{")
    age(tmp_path / "cache", days=100)
    command("verify", "--repair")
    command("copy", cache, tmp_path / "copy")
    command("gc", *EVERYTHING)
    assert [cache.storage.read(path) for path in others] == [b"{"] * 2 and not (tmp_path / "copy" / others[0]).exists()


@pytest.mark.parametrize("flags", [["--this-node", "--keep-used", "1d"], ["--build-dir", "--keep-fleet", "file"]])
def test_only_a_cache_takes_these_flags(command, flags):
    assert "only apply" in command("gc", *flags, status=2).stderr
