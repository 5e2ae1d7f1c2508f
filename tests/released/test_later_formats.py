"""Format 2 is stored where 0.1.0 never looks, so that it neither stumbles over it nor removes it.

Those places are `v2/` and `simple/dsprebuild2-NAME/` in a cache, `v2/` in a store, and `dsprebuild2_ops/` in an
environment. The artifacts have the op name of one of format 1, so only their place can protect them.
"""

import shutil

import pytest

from dsprebuild.store.store import Store
from released.site import EXAMPLES, Site, age, contents, copy_store
from support import artifacts


def _plant_later_files(site):
    """Returns their folders."""
    [packages] = site.environment.glob("lib/*/site-packages")
    cache, pages = artifacts.open_cache(site.cache), []
    ours = next(cache.records()).artifact.environment
    for environment in (ours._replace(provider="extension"), ours._replace(machine="aarch64")):
        record = artifacts.publish(cache, site.folder / "made", "pin_memory", environment=environment)
        local = Store(site.store).add(cache, record)
        shutil.copytree(local.folder, packages / record.artifact.folder_in_wheel)
        site.write(local.folder.parent / ".draft-0123456789abcdef/wheel", "half a file")
        pages.append(site.cache / "simple" / record.wheel.project)
    age(site.cache, site.store, packages / "dsprebuild2_ops")
    return [site.cache / "v2", *pages, site.store / "v2", packages / "dsprebuild2_ops"]


@pytest.fixture
def site(first, tmp_path):
    site = Site(first, tmp_path / "site")
    copy_store(EXAMPLES / "site/store", site.store)
    return site


def test_readers_pass_over_them(site):
    def answers():
        node = ["--python", site.python]
        commands = [["fetch", *node], ["status", *node], ["pin", *node], ["list"], ["verify"]]
        return [site.json(*command) for command in commands]

    before = answers()
    _plant_later_files(site)
    assert answers() == before


def test_maintenance_leaves_them_byte_for_byte(site):
    folders = _plant_later_files(site)
    before = [contents(folder) for folder in folders]
    shutil.rmtree(site.cache / "index")
    assert site.json("verify", "--repair")["repaired"]
    for place in ([], ["--store", site.store]):
        [cleaning] = site.json("gc", *place, "--older-than", "1d", "--max-size", "1", "--delete")["places"]
        assert cleaning["removals"] and not cleaning["kept"]
    # The cache now has no artifact of format 1, which must not make the rest look abandoned.
    site.json("verify", "--repair")
    site.json("gc", "--delete")
    assert all(before) and [contents(folder) for folder in folders] == before


def test_maintenance_that_is_pointed_at_their_folder_changes_nothing(site):
    folder = _plant_later_files(site)[0]
    before = contents(folder)
    for command in (["gc", "--delete"], ["verify", "--repair"]):
        assert site.run(*command, "--cache", folder).returncode == 1
    assert contents(folder) == before


def test_its_server_goes_on_serving_format_1(site):
    with site.serving() as url:
        before = site.json("list", "--cache", url)
        _plant_later_files(site)
        assert site.json("list", "--cache", url) == before
        # Today's reader finds no trace of format 2 there, and takes that for no fault.
        assert {record.artifact.environment.format for record in artifacts.open_cache(url).records()} == {1}
