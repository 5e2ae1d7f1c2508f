"""An environment whose ops came through pip or uv, and which has no cache set."""

import json
import os
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import lab
from dsprebuild.cache.pins import url_pin
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import MissError, UntrustedError
from dsprebuild.misses import origin
from dsprebuild.model.selection import OpRequest
from dsprebuild.resolver.resolver import open_resolver
from dsprebuild.settings.keys import generate_keys, read_signing_key
from support import toy
from support.artifacts import open_cache, publish, settings, stand_in_environment
from support.misses import or_raise
from support.processes import dsprebuild, free_port, run
from support.scripts import BUILDERS_ONLY
from support.server import serving


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    return stand_in_environment(tmp_path / "env")


@pytest.fixture
def cache(tmp_path):
    return open_cache(tmp_path / "shared ops")


@pytest.fixture
def install(tmp_path, cache, environment):
    """Installs pin_memory from the cache as pip does. With a URL, pip leaves a note of it."""

    def install(url):
        wheel = publish(cache, tmp_path, "pin_memory").wheel
        with zipfile.ZipFile(tmp_path / wheel.filename) as archive:
            archive.extractall(environment.path[0])
        if url:
            note = {"url": url_pin(url, wheel).partition("@")[2].partition("#")[0], "archive_info": {}}
            (next(environment.path[0].glob("*.dist-info")) / "direct_url.json").write_text(json.dumps(note))

    return install


@pytest.fixture
def miss_of(tmp_path, environment):
    def miss_of(op, **flags):
        resolver = open_resolver(environment, settings(store=tmp_path / "store", site_store=tmp_path / "no", **flags))
        with pytest.raises((MissError, UntrustedError)) as caught:
            or_raise(resolver.obtain, OpRequest(op, "cuda"))
        assert not list(tmp_path.glob("store/**/*.so"))
        return caught.value

    return miss_of


def projects_in(error):
    return [
        word.partition("@")[0].rpartition("-")[0] for word in shlex.split(error.fix.splitlines()[-1]) if "@" in word
    ]


def test_the_miss_installs_every_training_op_that_the_origin_has_and_loads_none(tmp_path, cache, install, miss_of):
    install(cache.storage.url)
    for op, traits in [("cpu_adam", {"cpu": 1}), ("cpu_adam", {"cpu": 2}), ("async_io", {}), ("quantizer", {})]:
        publish(cache, tmp_path, op, **traits)
    error = miss_of("cpu_adam")
    assert projects_in(error) == ["dsprebuild-async-io", "dsprebuild-cpu-adam-v1", "dsprebuild-cpu-adam-v2"]
    assert f"cache: {cache}\n" in str(error)


def test_a_revoked_or_untrusted_build_is_never_advised(tmp_path, cache, install, miss_of):
    install(cache.storage.url)
    generate_keys(tmp_path / "key")
    Publisher(cache).revoke(publish(cache, tmp_path, "cpu_adam", key=read_signing_key(tmp_path / "key")))
    publish(cache, tmp_path, "cpu_adam", binary=b"another")
    error = miss_of("cpu_adam", trusted_keys=tmp_path / "key.pub")
    assert isinstance(error, UntrustedError) and projects_in(error) == []


def test_what_the_origin_lacks_is_built_into_it(cache, install, miss_of):
    install(cache.storage.url)
    assert shlex.split(miss_of("cpu_adam").fix)[-2:] == ["--cache", str(cache)]


def test_neither_a_token_nor_a_password_goes_to_the_origin(tmp_path, cache, install, miss_of, monkeypatch):
    publish(cache, tmp_path, "cpu_adam")
    monkeypatch.setenv("DSPREBUILD_READ_TOKENS", secret := "a-token-that-may-read")
    with serving(Path(str(cache))) as url:
        install(url.replace("://", f"://me:{secret}@"))
        error = miss_of("cpu_adam", token=secret)
    assert "can't be read here" in str(error) and error.fix.endswith(f"--cache {url}") and secret not in str(error)


def test_an_origin_that_is_down_is_named_and_never_called_empty(install, miss_of, monkeypatch):
    monkeypatch.setattr("dsprebuild.cache.storage.base.pause", lambda *_, **__: None)
    install(url := f"http://127.0.0.1:{free_port()}")
    assert f"{url} is unreachable" in miss_of("cpu_adam").cause


def test_a_cache_that_is_set_wins(tmp_path, cache, install, miss_of):
    install(cache.storage.url)
    publish(cache, tmp_path, "cpu_adam")
    assert miss_of("cpu_adam", cache=tmp_path / "other").fix.endswith(f"--cache {tmp_path}/other")


def test_with_no_origin_the_miss_does_not_blame_the_default_folder(install, miss_of):
    install(None)
    assert "no wheel that fits is installed, and no cache is set" in miss_of("cpu_adam").cause


@pytest.mark.parametrize("note", ["{", "[]", '{"url": 1}', '{"url": "git+https://example.org/dsprebuild"}'])
def test_a_note_that_names_no_cache_is_passed_over(environment, note):
    (folder := environment.path[0] / "dsprebuild-0.1.0.dist-info").mkdir()
    (folder / "direct_url.json").write_text(note)
    assert origin.origin_of(environment) is None


def job(prefix, builder, **options):
    program = f"{BUILDERS_ONLY}from deepspeed.ops.op_builder import {builder}; {builder}().load()"
    return run(prefix / "bin/python", "-c", program, variables={"DSPREBUILD_CACHE": None}, **options)


def follow(message):
    """Run the command in a miss, in a shell that has uv."""
    [command] = [line for line in message.splitlines() if line.startswith("  ") and " install " in line]
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "UV_SYSTEM_CERTS": 1}
    return run("sh", "-c", command, variables=variables | {"DSPREBUILD_CACHE": None})


@pytest.mark.parametrize("installer", ["pip", pytest.param("uv", marks=pytest.mark.matrix)])
def test_the_line_in_a_real_miss_cures_it(cpu_base, cpu_cache, tmp_path, monkeypatch, installer):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    prefix = lab.clone(cpu_base, tmp_path / "env", without=["pip"] * (installer == "uv"))
    with serving(cpu_cache) as url:
        pins = dsprebuild("pin", "--python", prefix, "--cache", url, "--ops", "cpu_adam", "--urls").stdout
        (tmp_path / "ops.txt").write_text(pins)
        if installer == "pip":
            run(prefix / "bin/python", "-m", "pip", "install", "--no-compile", "-r", tmp_path / "ops.txt")
        else:
            lab.install(prefix, "-r", tmp_path / "ops.txt")
        follow(job(prefix, "CPUAdagradBuilder", status=1).stderr)
    job(prefix, "CPUAdagradBuilder")


@pytest.mark.matrix
def test_a_base_install_gets_the_build_extra_before_it_is_told_to_build(toy_env, tmp_path, monkeypatch, cpu_cache):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    origin = shutil.copytree(cpu_cache, tmp_path / "origin")  # The advice builds into the wheels' cache.
    lab.install(toy_env, *origin.glob("wheels/*/dsprebuild_deepspeed_shm_comm*.whl"))
    message = job(toy_env, "ReflowCPULionBuilder", status=1).stderr
    follow(re.sub(r" fix --ops \S+", f" fix --yes --ops {toy.OP}", message))  # The other ops would take minutes.
    job(toy_env, "ReflowCPULionBuilder")
