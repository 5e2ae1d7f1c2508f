"""A revocation follows the binary, whatever id it comes back under."""

import shutil
import zipfile

import pytest

from dsprebuild.builder.finishing import Finisher
from dsprebuild.builder.workshop import Workshop
from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import CorruptError
from dsprebuild.model import trust
from dsprebuild.model.request import BuildRequest
from dsprebuild.model.selection import OpRequest
from support.artifacts import listed_in, make_wheel, open_cache
from support.misses import obstacles

REQUEST = OpRequest("fused_adam", "cuda")


@pytest.fixture
def site_key(make_key):
    return make_key("site")


@pytest.fixture
def original(cache, publish, site_key):
    return publish(cache, arch="8.0", key=site_key.private)


@pytest.fixture
def team(tmp_path, original, make_key):
    """A cache with a twin of the original, which has the team's signature too."""
    team = open_cache(tmp_path / "team")
    Publisher(team).prepare()
    Publisher(team).publish(*make_wheel(tmp_path / "made", trust.sign(original.artifact, make_key("key").private)))
    return team


def test_copying_back_brings_no_twin(cache, original, team, command):
    command("revoke", original.artifact.id)
    outcome = command("copy", team, cache, "--json").json
    assert (outcome["copied"], outcome["withheld"]) == ([], [each.artifact.id for each in listed_in(team)])


def test_a_copied_revocation_takes_the_destinations_twin(cache, original, team, command):
    [twin] = listed_in(team)
    command("revoke", original.artifact.id)
    assert set(command("copy", cache, team, "--json").json["revoked"]) == {original.artifact.id, twin.artifact.id}
    assert command("list", "--cache", team, "--json").json["artifacts"] == []


def test_a_node_drops_its_twin_and_remembers_that(cache, original, team, site_key, resolver_from, command):
    resolver_from(team).obtain(REQUEST)
    command("revoke", original.artifact.id)
    for upstream in ({"upstream": cache}, {}):
        assert obstacles(resolver_from(team, trusted_keys=site_key.public_file, **upstream).fetch(REQUEST)) == []


def test_an_installed_twin_is_barred(tmp_path, cache, original, team, resolver_from, command):
    with zipfile.ZipFile(tmp_path / "made" / listed_in(team)[0].wheel.filename) as wheel:
        wheel.extractall(tmp_path / "env/site-packages")
    command("revoke", original.artifact.id)
    assert obstacles(resolver_from(cache).fetch(REQUEST)) == []
    assert resolver_from(cache).local(REQUEST) is None


def test_the_binary_under_another_manifest_is_not_served(any_cache, publish, resolver_from, command):
    command("revoke", publish(any_cache, arch="8.0").artifact.id, "--cache", any_cache)
    publish(any_cache, arch="8.0", version="0.16.0")
    assert obstacles(resolver_from(any_cache).obtain(REQUEST)) == []


def test_verify_names_a_twin_of_a_revoked_artifact(cache, original, publish, command):
    command("revoke", original.artifact.id)
    twin = publish(cache, arch="8.0")
    [note] = command("verify", "--json").json["notes"]
    assert f"dsprebuild revoke {twin.artifact.id}" in note


def test_losing_the_revocation_and_the_index_does_not_bring_it_back(tmp_path, cache, original, resolver_from, command):
    command("revoke", original.artifact.id)
    cache.storage.delete(layout.revocation(original.artifact))
    shutil.rmtree(tmp_path / "cache/index")
    command("verify", "--repair", status=1)
    with pytest.raises(CorruptError):
        resolver_from(cache).obtain(REQUEST)


def test_a_new_compile_with_the_same_bytes_replaces_what_upstream_revoked(tmp_path, cache, publish, resolver_from):
    site = open_cache(tmp_path / "site")
    Publisher(site).revoke(revoked := publish(site, arch="8.0", generation=3))
    node, manifest = resolver_from(cache, upstream=site), revoked.artifact.manifest
    compiled = manifest._replace(provenance=manifest.provenance._replace(generation=0))
    workshop = Workshop(node.environment, BuildRequest(), node.settings, "deepspeed")
    artifact = Finisher(workshop, None, None)._sealed(compiled)
    Publisher(cache).publish(*make_wheel(tmp_path / "made", artifact))
    assert node.obtain(REQUEST).artifact.manifest.provenance.generation == 4
