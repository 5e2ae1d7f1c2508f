"""What `fix` changes in an environment, and what `--undo` takes out again. The installer is a stand-in."""

import json
import os
import shutil
from pathlib import Path

import pytest

from dsprebuild.cache.locks import best_effort_lock
from dsprebuild.cache.pins import url_pin
from dsprebuild.errors import DsprebuildError
from dsprebuild.fix import run
from dsprebuild.fix.caches import cache_inside, own_cache, settings_for
from dsprebuild.fix.plan import describe, make_plan, plan_without_ops
from dsprebuild.fix.receipt import Receipt, lock_file
from dsprebuild.fix.setup import add_packages
from dsprebuild.fix.undo import plan_undo, undo, what_stays
from dsprebuild.installer.packages import constraints_for
from dsprebuild.installer.programs import Installer
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.node.compiler import compiler_in, compilers_folder
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from dsprebuild.settings import builder_file, default_cache, environment_file, fix_file, saved_settings
from dsprebuild.settings.editing import write_settings
from support import packages
from support.artifacts import listed_in, open_cache, publish, settings, stand_in_environment
from support.server import serving

SCRATCH = "file:///tmp/dsprebuild-73b2qpyg"


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.delenv("DSPREBUILD_CACHE")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    environment = stand_in_environment(tmp_path / "env")
    (environment.path[0] / "pip").mkdir()
    return environment


def add(environment, name, *requirements, url=None):
    (record := environment.path[0] / f"{name}.dist-info").mkdir()
    (record / "METADATA").write_text("".join(f"Requires-Dist: {each}\n" for each in requirements))
    (record / "direct_url.json").write_text(json.dumps({"url": url}))


@pytest.fixture
def fix(tmp_path, environment, monkeypatch):
    def install(*_):
        add(environment, "dsprebuild-99+h0", "click", "requests", "packaging", "boto3; extra == 's3'")
        for name, *requirements in [("click-8.1",), ("requests-2.32", "idna"), ("idna-3",)]:
            add(environment, name, *requirements)

    monkeypatch.setattr(run, "find_environment", lambda _: environment)
    monkeypatch.setattr(run, "cpu_level", lambda: 3)
    monkeypatch.setattr(Installer, "install", install)
    monkeypatch.setattr(Installer, "remove", lambda *_: None)

    def fix(cache=None, *, level=3, errors=None, has_hook=False):
        monkeypatch.setattr(DeepSpeed, "load_as_job", lambda *_: ({"cpu_adam": "op.so"}, errors or {}))
        request = BuildRequest(OpChoice.of("cpu_adam"), (Target(level),), "cuda")
        found = environment._replace(has_hook=has_hook)
        return run.carry_out(make_plan(found, settings_for(found, cache and str(cache)), request, request))

    return fix


@pytest.fixture
def cache(tmp_path):
    publish(cache := open_cache(tmp_path / "cache"), tmp_path, "cpu_adam")
    return cache


def caches_of_jobs(environment):
    saved = saved_settings(environment.prefix, environment.path)
    return [saved.cache, *saved.upstream]


def test_undo_takes_the_hook_and_what_only_it_requires(fix, cache, environment):
    add(environment, "packaging-24")
    fix(cache)
    add(environment, "later-1", "idna")
    fix(cache, has_hook=True)
    assert plan_undo(environment).packages == ["click", "dsprebuild", "requests"]
    undo(plan_undo(environment))
    assert sorted(each.name for each in environment.prefix.iterdir()) == ["site-packages"]


def test_a_hook_that_was_there_stays(fix, cache, environment):
    add(environment, "dsprebuild-99")
    fix(cache, has_hook=True)
    assert plan_undo(environment).packages == [] and fix_file(environment.prefix) in plan_undo(environment).files


def test_a_configuration_that_was_there_is_neither_changed_nor_undone(fix, cache, environment, tmp_path):
    publish(open_cache(tmp_path / "far"), tmp_path, "quantizer")
    write_settings(file := environment_file(environment.prefix), {"cache": "/ops", "upstream": str(tmp_path / "far")})
    text = file.read_text()
    fix(cache)
    assert caches_of_jobs(environment) == ["/ops", str(tmp_path / "far"), str(cache)]
    undo(plan_undo(environment))
    assert (list(file.parent.iterdir()), file.read_text()) == ([file], text)


def test_a_later_init_wins_over_fix(fix, cache, environment):
    fix(cache)
    assert caches_of_jobs(environment) == [str(cache)]
    write_settings(environment_file(environment.prefix), {"cache": "/ops"})
    assert caches_of_jobs(environment) == ["/ops"]


def test_undo_covers_a_package_at_any_moment_and_its_requirements_come_first(environment, tmp_path, monkeypatch):
    def install(_, arguments):
        add(environment, "einops-1" if "einops" in arguments else f"flash_attn-{record.wheel.version}")
        if_killed_now.append(plan_undo(environment).packages)

    record = packages.publish(cache := open_cache(tmp_path / "cache"), tmp_path / "dist", requires="einops")
    if_killed_now = []
    monkeypatch.setattr(Installer, "install", install)
    add_packages(environment, [(settings(cache=cache), record)])
    assert if_killed_now == [["einops"], ["einops", "flash-attn"]]
    assert Receipt.read(environment).added == {"einops==1", record.wheel.pin}


def test_two_runs_never_install_at_once(fix, cache, environment, monkeypatch):
    def install(*_):
        with best_effort_lock(lock_file(environment), wait=0) as is_free:
            found_free.append(is_free)

    found_free = []
    monkeypatch.setattr(Installer, "install", install)
    fix(cache)
    assert found_free == [False]


def test_undo_covers_a_run_that_was_interrupted_in_the_install(fix, cache, environment, monkeypatch):
    def interrupted(*_):
        (environment.path[0] / "dsprebuild_hook.pth").touch()
        (environment.path[0] / "dsprebuild/hook").mkdir(parents=True)
        raise KeyboardInterrupt

    before = sorted(environment.prefix.rglob("*"))
    monkeypatch.setattr(Installer, "install", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fix(cache)
    undo(plan_undo(environment))
    assert sorted(environment.prefix.rglob("*")) == before


def test_undo_knows_what_an_earlier_release_added(environment):
    add(environment, "dsprebuild_a-1+h0", url=f"{SCRATCH}/dsprebuild_a-1%2Bh0-py3-none-any.whl")
    add(environment, "dsprebuild_pinned-1+h0", url="https://ops.example.org/wheels/0/dsprebuild_pinned-1.whl")
    write_settings(builder_file(environment.prefix), {"builder_python": "/gone"})
    assert plan_undo(environment)[1:3] == (["dsprebuild-a"], [builder_file(environment.prefix)])


def test_an_earlier_releases_hook_goes_although_fix_has_upgraded_it(fix, cache, environment):
    add(environment, "dsprebuild-0.1.0+h0", url=f"{SCRATCH}/dsprebuild-0.1.0%2Bh0-py3-none-any.whl")
    fix(cache, has_hook=True)
    shutil.rmtree(environment.path[0] / "dsprebuild-0.1.0+h0.dist-info")
    assert "dsprebuild" in plan_undo(environment).packages


def test_what_a_bundle_installed_stays(environment):
    add(environment, "dsprebuild-0.2.0+h0")
    (environment.path[0] / "dsprebuild-0.2.0+h0.dist-info/direct_url.json").unlink()
    add(environment, "dsprebuild_a-1+h0", url=f"{SCRATCH}/dsprebuild_a-1%2Bh0-py3-none-any.whl")
    assert plan_undo(environment).is_empty


def test_what_the_user_has_installed_in_place_of_ours_stays(environment):
    add(environment, "dsprebuild-0.2.1", url="file:///home/me/dsprebuild-releases/dsprebuild-0.2.1-py3-none-any.whl")
    for name in ("flash_attn-2.9", "einops-0.8"):
        add(environment, name)
    assert plan_undo(environment).is_empty
    Receipt(had=frozenset(), added=frozenset({"flash-attn==2.8.3+h0", "einops==0.8"})).write(environment)
    assert plan_undo(environment).packages == ["einops"]


def test_files_that_others_put_into_our_folders_stay(environment, tmp_path):
    record = publish(inside := open_cache(cache_inside(environment)), tmp_path)
    compiler_in(environment.prefix, environment.abi).parent.mkdir(parents=True)
    (prolog := compilers_folder(environment.prefix) / "dsprebuild-prolog").touch()
    undo(plan_undo(environment))
    assert (list(prolog.parent.iterdir()), listed_in(inside)) == ([prolog], [record])
    assert str(inside) in dict(what_stays(environment, settings()))


def test_the_plan_warns_of_a_sites_wheel_that_the_uv_project_lacks(tmp_path):
    environment = stand_in_environment(tmp_path / "project/.venv")._replace(has_hook=True)
    add(environment, "dsprebuild-99+site.1")
    plan = plan_without_ops(environment, settings())
    for lock, is_warned in [("", True), ('name = "dsprebuild"\nversion = "99+site.1"\n', False)]:
        (tmp_path / "project/uv.lock").write_text(lock)
        assert ("Warning" in dict(describe(plan))) == is_warned


def test_a_load_that_fails_is_an_error(fix, cache):
    with pytest.raises(DsprebuildError, match="no symbol"):
        fix(cache, errors={"cpu_adam": "no symbol"})


def test_ops_for_newer_cpus_are_not_tried(fix, cache):
    result = fix(cache, level=4, errors={"cpu_adam": "illegal instruction"})
    assert result.installed and not result.loaded


def test_a_password_is_not_saved(fix, cache, environment):
    with serving(Path(str(cache))) as url:
        fix(url.replace("://", "://me:hunter2@"))
    assert caches_of_jobs(environment) == [url]


def test_the_cache_that_pinned_wheels_came_from_is_the_environments(cache, environment, tmp_path):
    pin = url_pin(cache.storage.url, publish(cache, tmp_path).wheel)
    add(environment, "dsprebuild_fused_adam-1+h0", url=pin.partition("@")[2])
    assert settings_for(environment, None).cache == str(cache)
    assert settings_for(environment, "/ops").cache == "/ops"


def test_an_environment_that_others_use_keeps_its_ops_where_they_can_read_them(fix, shared, tmp_path, monkeypatch):
    environment = stand_in_environment(shared / "for everyone")._replace(has_hook=True)
    record = publish(open_cache(default_cache()), tmp_path, "cpu_adam")
    monkeypatch.setattr(run, "find_environment", lambda _: environment)
    monkeypatch.setattr(DeepSpeed, "load_as_job", lambda *_: ({}, {}))
    request, usual = BuildRequest(OpChoice.of("cpu_adam"), (Target(3),), "cuda"), os.umask(0o077)
    try:
        run.carry_out(make_plan(environment, settings_for(environment, None), request, request))
    finally:
        os.umask(usual)
    assert caches_of_jobs(environment) == [own_cache(environment)] == [str(cache_inside(environment))]
    assert listed_in(open_cache(cache_inside(environment))) == [record]
    assert all(each.stat().st_mode & 0o004 for each in environment.prefix.glob("[ev][ta][cr]/**/*"))


def test_the_installer_is_held_to_every_version_but_ours(environment):
    for name in ("dsprebuild-0.1.0", "Flask-1.1.4", "torch-2.5.1+cu124", "odd-not_a_version"):
        add(environment, name)
    (develop := environment.path[0] / "apex.egg-info").mkdir()
    (develop / "PKG-INFO").write_text("Name: apex\nVersion: 0.1\n")
    assert constraints_for(environment).split() == ["flask==1.1.4", "torch==2.5.1+cu124", "apex==0.1"]
