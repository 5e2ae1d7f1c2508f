"""With trusted keys, no pin leads to what a writer without a key has put into the cache."""

import shutil
import zipfile

import pytest
import requests

from dsprebuild.builder.packing import pack_own_wheel
from dsprebuild.builder.site import publish_own_wheel
from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher, describe_wheel
from dsprebuild.cli import dsprebuild, scope
from dsprebuild.errors import UntrustedError
from dsprebuild.model.trust import key_id, public_key_of
from dsprebuild_server.requirements import Release
from support.artifacts import make_artifact, make_wheel, stand_in_environment
from support.server import serving

START = {"start.pth": "import os"}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return pack_own_wheel(tmp_path_factory.mktemp("own"))


@pytest.fixture(autouse=True)
def key(make_key, tmp_path, monkeypatch):
    environment, key = stand_in_environment(tmp_path / "env"), make_key("site")
    monkeypatch.setattr(scope, "find_environment", lambda *_: environment)
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", key.public_file)
    return key


@pytest.fixture(autouse=True)
def record(cache, publish, key):
    return publish(cache, arch="8.0", key=key.private)


@pytest.fixture
def other_release(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "dsprebuild-9.0+h0123456789ab-py3-none-any.whl", "w") as wheel:
        wheel.writestr("dsprebuild-9.0+h0123456789ab.dist-info/METADATA", "Name: dsprebuild\n")
    return file


def changed(file, folder, name, text):
    """Return a copy of a wheel, in which the member whose name ends in `name` has more text, or is added."""
    folder.mkdir()
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(folder / file.name, "w") as new:
        members = {each: old.read(each) for each in old.namelist()}
        name = next((each for each in members if each.endswith(name)), name)
        first, _, rest = members.get(name, b"").partition(b"\n")
        for each, data in (members | {name: b"\n".join([first, text, rest])}).items():
            new.writestr(each, data)
    return folder / file.name


def test_every_pin_has_the_hash_that_was_checked(cache, record, packed, other_release, command):
    for file in (packed, other_release):
        Publisher(cache).publish_hook(file)
    hashes = [line.partition("#sha256=")[2] for line in command("pin").stdout.split()]
    assert hashes == [describe_wheel(packed).content.sha256, record.wheel.content.sha256]


def test_an_ops_wheel_with_a_start_up_file_is_pinned_nowhere(tmp_path, cache, record, packed, key, command):
    Publisher(cache).publish_hook(packed)
    with serving(cache) as url, serving(tmp_path / "mirror", "--upstream", cache, "--refresh", 0) as mirror:
        addresses = [f"{each}/{Release.of(record).path}" for each in (url, mirror)]
        assert [len(requests.get(each).text.split()) for each in addresses] == [2, 2]
        Publisher(cache).publish(*make_wheel(tmp_path, make_artifact("cpu_adam", key=key.private), extra=START))
        assert [requests.get(each).status_code for each in addresses] == [503, 503]
    assert command("pin", "--urls", status=1).stdout == ""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("start.pth", b"import os"),
        ("hook/__init__.py", b"import os"),
        ("METADATA", b"Requires-Dist: stranger"),
        ("entry_points.txt", b"python = os:abort"),
    ],
)
def test_our_own_wheel_is_refused_if_it_was_changed(tmp_path, cache, packed, command, name, text):
    Publisher(cache).publish_hook(changed(packed, tmp_path / "changed", name, text))
    assert command("pin", "--urls", status=1).stdout == ""
    assert packed.name in command("verify", "--json", status=1).json["problems"][0]


def test_another_release_needs_a_signature(tmp_path, cache, record, other_release, key, command):
    Publisher(cache).publish_hook(other_release)
    assert command("pin", "--urls", status=1).stdout == ""
    assert other_release.name in command("verify", "--json").json["notes"][0]
    command("copy", cache, tmp_path / "copy")
    assert not (tmp_path / "copy" / layout.HOOKS).exists()
    with serving(cache) as url:
        assert requests.get(f"{url}/{Release.of(record).path}").status_code == 404

    shutil.rmtree(tmp_path / "cache" / layout.HOOKS)
    Publisher(cache).publish_hook(other_release, key.private)
    command("copy", cache, tmp_path / "copy")
    assert describe_wheel(other_release).content.sha256 in command("pin", "--cache", tmp_path / "copy").stdout


def test_a_signature_does_not_pass_to_a_changed_wheel(tmp_path, cache, other_release, key, command):
    Publisher(cache).publish_hook(other_release, key.private)
    signatures = cache.hook_record(describe_wheel(other_release))["signatures"]
    shutil.rmtree(tmp_path / "cache" / layout.HOOKS)
    file = changed(other_release, tmp_path / "changed", "start.pth", b"import os")
    Publisher(cache).add_hook(describe_wheel(file), {"signatures": signatures}, file)
    assert command("pin", status=1).stdout == ""
    assert len(command("verify", "--json", status=1).json["problems"]) == 1


def test_a_build_signs_our_own_wheel(cache, key, command):
    publish_own_wheel(cache, key.private)
    [wheel] = cache.hook_wheels()
    assert list(cache.hook_record(wheel)["signatures"]) == [key_id(public_key_of(key.private))]
    assert command("verify", "--json").json["notes"] == []


def test_a_cache_with_only_untrusted_ops_is_not_called_empty(make_key, monkeypatch):
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", make_key("other").public_file)
    with pytest.raises(UntrustedError):
        dsprebuild.main(["pin"], standalone_mode=False)
