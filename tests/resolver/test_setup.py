import shlex
import sys
import zipfile

import pytest

from dsprebuild.hook import activation
from dsprebuild.load.local import is_set_up
from dsprebuild.misses.job import advise_job
from dsprebuild.model.providers import PROVIDERS
from dsprebuild.model.selection import OpRequest
from dsprebuild.resolver.resolver import open_resolver
from dsprebuild.settings.keys import generate_keys
from support.artifacts import SOURCE, open_cache, publish, settings, stand_in_environment

REQUEST = OpRequest("fused_adam", "cuda")
DEEPSPEED = PROVIDERS["deepspeed"]


@pytest.fixture
def untouched(tmp_path, monkeypatch):
    """The settings of a user who has set nothing. Their default cache is `tmp_path/dsprebuild/cache`."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    return settings(store=tmp_path / "store", site_store=tmp_path / "none")


@pytest.fixture
def environment(tmp_path):
    return stand_in_environment(tmp_path / "env")


def install(tmp_path, record, environment):
    with zipfile.ZipFile(tmp_path / record.wheel.filename) as wheel:
        wheel.extractall(environment.path[0])


def miss_of_job(environment, chosen, op):
    resolver = open_resolver(environment, chosen)
    return advise_job(resolver, resolver.obtain(REQUEST._replace(op=op)))


def test_a_miss_alone_sets_nothing_up(untouched, environment):
    miss_of_job(environment, untouched, "fused_adam")
    assert not is_set_up(untouched, environment.path, DEEPSPEED)


@pytest.mark.parametrize("setting", [{"cache": "/ops"}, {"on_miss": "error"}, {"trusted_keys": "site.pub"}])
def test_a_setting_counts(untouched, setting):
    assert is_set_up(settings(store=untouched.store, site_store=untouched.site_store, **setting), [], DEEPSPEED)


@pytest.mark.parametrize("place", ["default cache", "store", "environment"])
def test_only_an_op_in_the_environment_itself_counts(tmp_path, untouched, environment, place):
    location = untouched.cache if place == "default cache" else str(tmp_path / "elsewhere")
    record = publish(open_cache(location), tmp_path)
    if place == "store":
        open_resolver(environment, untouched._replace(cache=location)).obtain(REQUEST)
    if place == "environment":
        install(tmp_path, record, environment)
    assert is_set_up(untouched, environment.path, DEEPSPEED) == (place == "environment")
    assert (environment.stack("deepspeed").key in activation._keys_with_ops(untouched)) == (place != "environment")


def command_in(advice):
    return shlex.split(advice.fix.splitlines()[-1])


def test_a_jobs_miss_names_one_short_command(tmp_path, untouched, environment):
    words = command_in(miss_of_job(environment, untouched, "quantizer"))
    assert words[:6] == [environment.python, "-m", "dsprebuild", "fix", "--missed", "quantizer"]
    assert words[6::2] == ["--arch", "--cpu"]


def test_where_only_signed_ops_load_it_names_the_build_for_a_keys_holder(tmp_path, untouched, environment):
    generate_keys(tmp_path / "site")
    signed = untouched._replace(trusted_keys=(tmp_path / "site.pub",))
    assert "build" in command_in(miss_of_job(environment, signed, "quantizer"))


@pytest.mark.parametrize(("compiler", "is_offered"), [(sys.executable, True), ("/no/c++", False)])
def test_compiling_is_offered_only_where_there_is_a_compiler(untouched, environment, monkeypatch, compiler, is_offered):
    monkeypatch.setenv("CXX", compiler)
    assert ("DSPREBUILD_ON_MISS=jit" in miss_of_job(environment, untouched, "quantizer").postscript) == is_offered


def test_after_an_upgrade_the_miss_says_so(tmp_path, untouched, environment):
    install(tmp_path, publish(open_cache(untouched.cache), tmp_path, version="0.15.3"), environment)
    (environment.roots["deepspeed"] / SOURCE).write_text("// the next release")
    reason = miss_of_job(environment, untouched, "fused_adam").reason
    assert "DeepSpeed 0.15.3" in reason and reason.endswith("0.15.4")
