"""What `fix` plans for an installed package that no longer fits."""

import json
import shlex
import zipfile

import pytest

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.cache.pins import url_pin
from dsprebuild.errors import UsageError
from dsprebuild.fix import compiled
from dsprebuild.fix.caches import settings_for
from dsprebuild.model.package import Spec
from dsprebuild.model.request import BuildRequest
from dsprebuild.node.facts import Description
from dsprebuild.package_lookups import look_up_installed
from dsprebuild.resolver.resolver import open_resolver
from support import artifacts, packages
from support.artifacts import STACK


@pytest.fixture
def cache(tmp_path):
    return artifacts.open_cache(tmp_path / "cache")


@pytest.fixture
def settings(cache, tmp_path):
    packages.publish(cache, tmp_path / "dist", "mamba-ssm", name="mamba-ssm")
    return artifacts.settings(cache=cache, store=tmp_path / "store")


def environment_with(folder, *arguments, **traits):
    environment = artifacts.stand_in_environment(folder)
    zipfile.ZipFile(packages.make_wheel(folder / "dist", *arguments, **traits)[1]).extractall(environment.path[0])
    return environment


def test_a_folder_that_is_gone_or_holds_another_source_is_not_built_unasked(settings, tmp_path):
    folder = tmp_path / "toy"
    environment = environment_with(tmp_path, str(folder), stack=STACK._replace(torch="2.4.0"))
    assert compiled.plan_packages(environment, settings, BuildRequest()) == []
    with pytest.raises(UsageError):
        compiled.plan_packages(environment, settings, BuildRequest(packages=(Spec("flash-attn"),)))
    packages.toy(tmp_path)
    assert compiled.plan_packages(environment, settings, BuildRequest()) == []


def test_the_sites_new_wheel_is_taken_where_its_folder_cannot_be_read(cache, settings, tmp_path):
    environment = environment_with(tmp_path, "/only/on/the/builder", stack=STACK._replace(torch="2.4.0"))
    rebuilt = packages.publish(cache, tmp_path / "dist", "/only/on/the/builder")
    assert [plan.found for plan in compiled.plan_packages(environment, settings, BuildRequest())] == [rebuilt]


def test_a_wheel_that_lacks_the_nodes_gpu_is_replaced_by_one_for_both(cache, settings, tmp_path, monkeypatch):
    environment = environment_with(tmp_path)
    packages.publish(cache, tmp_path / "dist")
    both = packages.publish(cache, tmp_path / "dist", arch="8.0;9.0")
    resolver = open_resolver(environment, settings, other_node=Description(gpus=parse_archs("9.0")))
    [lookup] = look_up_installed([resolver])
    assert "9.0" in shlex.split(lookup.miss.command)
    monkeypatch.setattr(compiled, "open_resolver", lambda *_: resolver)
    [plan] = compiled.plan_packages(environment, settings, BuildRequest())
    assert (plan.found, plan.request.archs) == (both, list(parse_archs("8.0;9.0")))


def test_after_an_upgrade_the_cache_that_a_wheel_came_from_is_asked_first(cache, settings, tmp_path, monkeypatch):
    monkeypatch.delenv("DSPREBUILD_CACHE")
    environment, record = environment_with(tmp_path), packages.publish(cache, tmp_path / "dist")
    [info] = environment.package_folders("flash_attn-*.dist-info")
    url = url_pin(cache.storage.url, record.wheel).partition("@")[2]
    (info / "direct_url.json").write_text(json.dumps({"url": url}))
    assert settings_for(environment, None).cache == str(cache)
