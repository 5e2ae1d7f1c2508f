"""`pin` with the setting `upstream`."""

import zipfile

import pytest

from dsprebuild.cache.publisher import Publisher
from dsprebuild.cli import scope
from support.artifacts import open_cache, publish, stand_in_environment


@pytest.fixture
def mine(tmp_path):
    return open_cache(tmp_path / "cache")


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    environment = stand_in_environment(tmp_path / "env")
    monkeypatch.setattr(scope, "find_environment", lambda *_: environment)
    monkeypatch.setenv("DSPREBUILD_UPSTREAM", str(tmp_path / "site"))
    publish(site := open_cache(tmp_path / "site"), tmp_path, "cpu_adam")
    with zipfile.ZipFile(hook := tmp_path / "dsprebuild-0.2.0+h0123456789ab-py3-none-any.whl", "w") as wheel:
        wheel.writestr("dsprebuild-0.2.0+h0123456789ab.dist-info/METADATA", "Name: dsprebuild\n")
    Publisher(site).publish_hook(hook)
    return site


def test_each_url_leads_to_the_first_cache_that_has_the_wheel(mine, site, command, tmp_path):
    for cache in (mine, site):
        publish(cache, tmp_path, "fused_adam", arch="8.0")
    pins = command("pin", "--urls").stdout.split()
    caches = [pin.partition("@")[2].partition("/wheels/")[0] for pin in pins]
    assert caches == [site.storage.url, site.storage.url, mine.storage.url] and "fused-adam" in pins[2]
    report = command("pin", "--json").json
    assert (report["index_url"], report["extra_index_urls"]) == (f"{caches[2]}/simple", [f"{caches[0]}/simple"])


def test_pins_without_urls_come_with_the_indexes_that_they_need(site, command):
    assert command("pin").stderr.endswith(f"give the installer: --extra-index-url {site.storage.url}/simple\n")


def test_what_upstream_has_revoked_is_not_pinned(mine, site, command, tmp_path):
    records = [publish(cache, tmp_path, "fused_adam", arch="8.0") for cache in (mine, site)]
    command("revoke", records[0].artifact.id, "--cache", site)
    assert "fused-adam" not in command("pin").stdout


def test_nothing_is_pinned_while_a_cache_is_down(site, command, tmp_path, monkeypatch):
    monkeypatch.setenv("DSPREBUILD_UPSTREAM", f"{site},{tmp_path}/unmounted")
    assert f"{tmp_path}/unmounted" in command("pin", status=1).stderr
