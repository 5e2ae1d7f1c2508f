"""The one requirement that sets an environment up for a site, with real pip and uv."""

import json
import shlex
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

import lab
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.packing import pack
from dsprebuild.builder.site import offer_site
from dsprebuild.cache import layout
from dsprebuild.cache.index import html_page
from dsprebuild.cache.own_wheel import own_wheel
from dsprebuild.cache.pins import hook_wheel
from dsprebuild.cache.publisher import Publisher
from dsprebuild.cache.site import Site, current_offer, next_version, revision_of
from dsprebuild.cli import dsprebuild
from dsprebuild.doctor.checkup.connection import check_site
from dsprebuild.errors import ForbiddenError, UnreachableError, UntrustedError, UsageError
from dsprebuild.fix.plan import look_up_everywhere, make_plan
from dsprebuild.fix.setup import set_up
from dsprebuild.fix.undo import plan_undo
from dsprebuild.misses.explain import explain
from dsprebuild.misses.reporting import report_of
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest, combine
from dsprebuild.model.wheel import Wheel
from dsprebuild.node.facts import Description
from dsprebuild.resolver.resolver import open_resolver
from dsprebuild.settings import environment_file, fix_file, load_settings, saved_settings
from dsprebuild.settings.editing import write_settings
from dsprebuild.settings.keys import generate_keys, read_signing_key, read_trusted_keys
from support.artifacts import open_cache, publish, settings, stand_in_environment
from support.minio import minio
from support.processes import free_port, run
from support.server import serving

RELEASE = own_wheel().version.partition("+")[0]
TOKEN = "a-token-of-this-site"


def command(*words, **variables):
    return CliRunner().invoke(
        dsprebuild, list(map(str, words)), env={name: str(each) for name, each in variables.items()}
    )


def pin_site(*flags, **variables):
    result = command("pin", "--site", "--json", *flags, **variables)
    assert result.exit_code == 0, result.exception
    report = json.loads(result.stdout)
    return report["index_url"], *report["requirements"]


def unpack(pin, cache, site):
    [wheel] = [each for each in cache.hook_wheels() if each.pin == pin]
    with zipfile.ZipFile(Path(str(cache), layout.wheel(wheel))) as archive:
        archive.extractall(site, [name for name in archive.namelist() if "/" not in name or "dist-info" in name])


@pytest.fixture
def key(tmp_path):
    generate_keys(tmp_path / "key")
    return tmp_path / "key"


@pytest.fixture
def cache(tmp_path):
    return open_cache(tmp_path / "cache")


@pytest.fixture
def strangers(tmp_path):
    """An index with packages of our name, in every version that a public one would take."""
    (folder := tmp_path / "public/dsprebuild").mkdir(parents=True)
    names = [pack(folder / f"dsprebuild-{each}-py3-none-any.whl", {"theirs.py": b""}).name for each in ("999", RELEASE)]
    (folder / "index.html").write_bytes(html_page("Links", [f'<a href="{name}">{name}</a>' for name in names]))
    return folder.parent.as_uri()


def listable_bucket(store):
    """uv asks it about every package, and needs the 404 that only such a bucket gives."""
    name = store.bucket().removeprefix("s3://")
    resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": resources}
    store.client.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    return f"s3://{name}"


@pytest.mark.parametrize("home", ["directory", "server", "bucket"])
def test_every_installer_takes_the_line_and_no_strangers_package(home, tmp_path, key, strangers, monkeypatch):
    with ExitStack() as servers:
        location = address = str(tmp_path / "shared ops")
        flags = []
        if home == "server":
            location = address = servers.enter_context(serving(location, variables={"DSPREBUILD_TOKEN": TOKEN}))
        if home == "bucket":
            store = servers.enter_context(minio(tmp_path))
            for name, value in store.variables.items():
                monkeypatch.setenv(name, value)
            location = f"{listable_bucket(store)}/ops"
            flags = ["--public-url", address := store.http_url(location)]
        flags += ["--cache", location, "--on-miss", "wait"]
        index, pin = pin_site(*flags, DSPREBUILD_SIGNING_KEY=key, DSPREBUILD_TOKEN=TOKEN)
        assert len(pin) < 40

        (project := tmp_path / "project").mkdir()
        (project / "pyproject.toml").write_text('[project]\nname = "p"\nversion = "1"\nrequires-python = ">=3.11"\n')
        indexes = ["--extra-index-url", index, "--extra-index-url", strangers]
        for name in ("pip", "uv"):
            run(sys.executable, "-m", "venv", "--without-pip", tmp_path / name)
        run(
            sys.executable,
            "-m",
            "pip",
            "--python",
            tmp_path / "pip",
            "install",
            "--no-deps",
            "--no-compile",
            *indexes,
            pin,
        )
        lab.install(tmp_path / "uv", "--no-deps", "--index-strategy", "unsafe-best-match", *indexes, pin)
        lab.uv("--directory", project, "add", "--python", sys.executable, "--index", index, pin)

    for prefix in (tmp_path / "pip", tmp_path / "uv", project / ".venv"):
        found = saved_settings(prefix, [lab.site_packages(prefix)])
        assert (found.cache, found.on_miss) == (address, "wait")
        assert read_trusted_keys(found.trusted_keys) == read_trusted_keys([key.with_suffix(".pub")])
        lab.uv("pip", "uninstall", "--python", prefix, "dsprebuild")
        assert list(prefix.rglob("*dsprebuild*")) == []


@given(
    st.text("aZ09/-. é").map("/{}".format) | st.text("aZ09/-.").map("https://ops.example.org/{}".format),
    st.sampled_from(["0.2.1", "10.10.10"]),
)
def test_any_address_gives_a_short_pin_with_a_local_version(address, release):
    class Empty:
        hook_wheels = list

    version = next_version(Empty, release, address)
    assert len(str(Requirement(f"dsprebuild=={version}"))) < 40 and revision_of(version) == 1
    content = {"sha256": "0" * 64, "size": 1}
    assert Wheel.parse({"filename": f"dsprebuild-{version}-py3-none-any.whl", **content, "metadata": content})


def test_two_sites_have_two_lines(tmp_path):
    assert pin_site("--cache", tmp_path / "ours")[1] != pin_site("--cache", tmp_path / "theirs")[1]


def test_only_a_flag_changes_the_line_and_the_earlier_one_stays(cache, key):
    _, first = pin_site("--on-miss", "wait", DSPREBUILD_SIGNING_KEY=key)
    assert pin_site(DSPREBUILD_ON_MISS="jit")[1] == pin_site("--on-miss", "wait")[1] == first
    assert isinstance(command("pin", "--site", "--on-miss", "jit").exception, UntrustedError)
    _, second = pin_site("--on-miss", "error", DSPREBUILD_SIGNING_KEY=key)
    keys = read_trusted_keys([key.with_suffix(".pub")])
    assert current_offer(cache, str(cache), keys).site == Site(str(cache), frozenset(keys), "error")
    assert {wheel.pin for wheel in cache.hook_wheels()} == {first, second} != {first}
    assert command("verify").exit_code == 0


def test_a_change_never_drops_the_keys_that_another_publisher_sets_meanwhile(cache, key, monkeypatch):
    def prepare(publisher):
        monkeypatch.setattr(Publisher, "prepare", real)
        pin_site("--trusted-keys", f"{key}.pub", DSPREBUILD_SIGNING_KEY=key)

    pin_site()
    real = Publisher.prepare
    monkeypatch.setattr(Publisher, "prepare", prepare)
    with pytest.raises(ForbiddenError):
        offer_site(settings(cache=str(cache), on_miss="wait"), sets_on_miss=True)
    assert current_offer(cache, None, ()).site.keys == set(read_trusted_keys([Path(f"{key}.pub")]))


def test_a_further_address_keeps_the_sites_keys_and_on_miss(cache, key):
    pin_site("--on-miss", "wait", DSPREBUILD_SIGNING_KEY=key)
    url = "https://ops.invalid"
    assert isinstance(command("pin", "--site", "--public-url", url).exception, UntrustedError)
    pin_site("--public-url", url, DSPREBUILD_SIGNING_KEY=key)
    assert current_offer(cache, url, ()).site == current_offer(cache, str(cache), ()).site._replace(address=url)


def test_another_key_does_not_take_the_line_over_unasked(tmp_path, cache, key):
    pin_site(DSPREBUILD_SIGNING_KEY=key)
    generate_keys(other := tmp_path / "other")
    with pytest.raises(UntrustedError):
        offer_site(settings(cache=cache, signing_key=other))
    pin_site("--trusted-keys", f"{key}.pub,{other}.pub", DSPREBUILD_SIGNING_KEY=other)
    assert len(current_offer(cache, str(cache), ()).site.keys) == 2


def test_with_keys_a_wheel_that_they_did_not_sign_is_not_offered(cache, key):
    _, signed = pin_site(DSPREBUILD_SIGNING_KEY=key)
    folder = Path(str(cache)).parent
    Publisher(cache).publish_hook(
        pack(folder / f"dsprebuild-{RELEASE}+site.9-py3-none-any.whl", Site(str(cache)).files())
    )
    assert pin_site(DSPREBUILD_TRUSTED_KEYS=f"{key}.pub")[1] == signed


def test_a_newer_release_renews_the_wheel_with_the_same_settings(cache, monkeypatch):
    pin_site("--on-miss", "wait")
    monkeypatch.setattr("dsprebuild.builder.site.own_wheel", lambda: own_wheel()._replace(version="99.0+h0"))
    wheel, site = offer_site(settings(cache=cache))
    assert wheel.version.startswith("99.0+site.2") and site.on_miss == "wait"


def test_no_secret_goes_into_the_wheel(tmp_path, cache, key):
    with serving(Path(str(cache)), variables={"DSPREBUILD_TOKEN": TOKEN}) as url:
        _, pin = pin_site("--cache", url.replace("://", f"://me:{TOKEN}@"), DSPREBUILD_SIGNING_KEY=key)
    unpack(pin, cache, site := tmp_path / "site-packages")
    text = pin + "".join(file.read_text() for file in site.rglob("*") if file.is_file())
    assert url in text and TOKEN not in text and key.read_text().split()[1] not in text


def test_a_line_that_nodes_would_refuse_is_not_published(cache):
    assert isinstance(command("pin", "--site", "--public-url", "http://ops.invalid").exception, UsageError)
    assert cache.hook_wheels() == []


@pytest.mark.parametrize("place", ["environment", "user"])
def test_the_wheels_keys_never_replace_or_widen_other_keys(tmp_path, cache, key, monkeypatch, place):
    _, pin = pin_site(DSPREBUILD_SIGNING_KEY=key)
    monkeypatch.delenv("DSPREBUILD_CACHE")
    unpack(pin, cache, site := tmp_path / "env/site-packages")
    file = environment_file(tmp_path / "env") if place == "environment" else tmp_path / "config/dsprebuild/config.toml"
    file.parent.mkdir(parents=True)
    file.write_text('trusted_keys = ["own.pub"]')
    found = load_settings(tmp_path / "env", [site])
    assert (found.trusted_keys, found.cache) == ((file.with_name("own.pub"),), str(cache))


def test_fix_brings_the_sites_keys_until_a_later_line_or_an_undo(tmp_path, cache, key):
    def plan(op):
        wanted = BuildRequest(OpChoice.of(op), combine((3,), parse_archs("8.0")), "cuda")
        return make_plan(environment, settings(cache=cache), wanted, wanted)

    def saved():
        return saved_settings(environment.prefix, environment.path)

    environment = stand_in_environment(tmp_path / "env")._replace(has_hook=True)
    pin_site(DSPREBUILD_SIGNING_KEY=key)
    publish(cache, tmp_path, "fused_adam", key=read_signing_key(key))
    publish(cache, tmp_path, "cpu_adam")
    assert [(plan(op).keys, plan(op).lacks_keys) for op in ("cpu_adam", "quantizer")] == [(set(), True)] * 2
    set_up(plan("fused_adam"), [str(cache)], [])
    assert saved().read_keys() == read_trusted_keys([key.with_suffix(".pub")])
    assert list(check_site(environment, saved())) == []

    generate_keys(new := tmp_path / "new")
    _, later = pin_site("--trusted-keys", f"{key}.pub,{new}.pub", DSPREBUILD_SIGNING_KEY=key)
    assert len(list(check_site(environment, saved()))) == len(saved().read_keys()) == 1
    unpack(later, cache, environment.path[0])
    assert len(saved().read_keys()) == 2
    assert set(plan_undo(environment).files) == set(environment.prefix.glob("etc/dsprebuild/*"))


def test_the_keys_of_fix_hold_for_another_cache_and_a_refusal_says_how_to_end_them(tmp_path, cache, key):
    environment = stand_in_environment(tmp_path / "env")._replace(has_hook=True)
    pin_site(DSPREBUILD_SIGNING_KEY=key)
    publish(cache, tmp_path, "fused_adam", key=read_signing_key(key))
    wanted = BuildRequest(OpChoice.of("fused_adam"), combine((3,), parse_archs("8.0")), "cuda")
    set_up(make_plan(environment, settings(cache=cache), wanted, wanted), [str(cache)], [])

    publish(other := open_cache(tmp_path / "other"), tmp_path, "fused_adam")
    for_now = load_settings(environment.prefix, environment.path, cache=str(other))
    [lookup] = look_up_everywhere(environment, for_now, wanted)
    assert lookup.miss.is_untrusted and str(fix_file(environment.prefix)) in str(lookup.miss.error())
    with pytest.raises(UntrustedError) as refusal:
        make_plan(environment, for_now, wanted, wanted)
    assert shlex.split(refusal.value.fix.splitlines()[-1])[1:] == ["fix", "--undo", "--python", environment.python]


def test_the_job_is_told_where_its_keys_are_set_and_the_caches_readers_are_not(tmp_path, cache, key):
    environment = stand_in_environment(tmp_path / "env")
    write_settings(file := environment_file(environment.prefix), {"trusted_keys": [str(key.with_suffix(".pub"))]})
    publish(cache, tmp_path, "fused_adam")
    given = load_settings(environment.prefix, environment.path, cache=str(cache))
    resolver = open_resolver(environment, given, other_node=Description(parse_archs("8.0")))
    miss = resolver.published(resolver.request_for("fused_adam", "cuda"))
    report = report_of(resolver, miss, advice := explain(resolver, miss))
    assert str(file) in str(advice.error()) and b"/" not in report.dump()


def test_init_keeps_the_keys_of_fix_and_says_where_they_are_set(tmp_path, key, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(prefix := tmp_path / "env"))
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    write_settings(fix_file(prefix), {"cache": "/shared/ops", "trusted_keys": [str(key.with_suffix(".pub"))]})

    told = command("init", "--cache", tmp_path / "other").stderr
    assert saved_settings(prefix, ()).trusted_keys == (key.with_suffix(".pub"),)
    assert str(fix_file(prefix)) in told


def test_fix_brings_no_keys_that_would_bar_the_environments_own_cache(tmp_path, cache, key):
    environment = stand_in_environment(tmp_path / "env")._replace(has_hook=True)
    command("init", "--file", environment_file(environment.prefix), "--cache", tmp_path / "unsigned")
    pin_site(DSPREBUILD_SIGNING_KEY=key)
    publish(cache, tmp_path, "fused_adam", key=read_signing_key(key))
    wanted = BuildRequest(OpChoice.of("fused_adam"), combine((3,), parse_archs("8.0")), "cuda")
    plan = make_plan(environment, settings(cache=cache), wanted, wanted)
    assert (plan.keys, plan.lacks_keys) == (set(), True)


def test_doctor_names_a_later_line(tmp_path, cache):
    environment = stand_in_environment(tmp_path / "env")
    unpack(pin_site()[1], cache, environment.path[0])
    assert list(check_site(environment, settings(cache=cache))) == []
    _, later = pin_site("--on-miss", "jit")
    assert [finding.fix.split()[-1] for finding in check_site(environment, settings(cache=cache))] == [later]


def test_with_keys_doctor_names_the_later_wheel_by_its_hash(tmp_path, cache, key):
    environment = stand_in_environment(tmp_path / "env")
    unpack(pin_site(DSPREBUILD_SIGNING_KEY=key)[1], cache, environment.path[0])
    _, later = pin_site("--on-miss", "jit", "--urls", DSPREBUILD_SIGNING_KEY=key)
    [finding] = check_site(environment, settings(cache=cache, trusted_keys=f"{key}.pub"))
    assert shlex.split(finding.fix) == ["pip", "install", later]


def test_pins_and_copies_leave_the_sites_wheel_out(tmp_path, cache):
    Publisher(cache).prepare()
    Publisher(cache).publish_hook(pack(tmp_path / f"dsprebuild-{RELEASE}+h0-py3-none-any.whl", {"a.py": b""}))
    pin_site()
    assert command("copy", cache, tmp_path / "copy").exit_code == 0
    assert open_cache(tmp_path / "copy").hook_wheels() == [hook_wheel(cache, ())]


def test_jobs_that_are_to_wait_may_report_to_a_directory(cache):
    (root := Path(str(cache))).mkdir()
    root.chmod(0o755)
    pin_site()
    assert (root / "misses").stat().st_mode & 0o1777 == 0o1755
    pin_site("--on-miss", "wait")
    assert (root / "misses").stat().st_mode & 0o1777 == 0o1777


def test_the_front_page_never_drops_the_servers_keys(tmp_path, cache, key):
    Publisher(cache).prepare()
    with serving(Path(str(cache)), "--trusted-keys", f"{key}.pub") as url:
        _, unsigned = pin_site("--public-url", url)
        page = requests.get(url).text
        assert unsigned not in page and key.with_suffix(".pub").read_text().strip() in page
        _, signed = pin_site("--public-url", url, DSPREBUILD_SIGNING_KEY=key)
        assert f"pip install --extra-index-url {url}/simple {signed}" in requests.get(url).text


def test_init_checks_the_cache(tmp_path, cache, monkeypatch):
    def init(location, *flags, **variables):
        return command("init", "--file", tmp_path / "config.toml", "--cache", location, *flags, **variables).exception

    monkeypatch.setattr("dsprebuild.cache.storage.base.pause", lambda *_, **__: None)
    Publisher(cache).prepare()
    assert type(init(closed := f"http://127.0.0.1:{free_port()}")) is UnreachableError
    with serving(Path(str(cache)), variables={"DSPREBUILD_READ_TOKENS": TOKEN}) as url:
        assert type(init(url)) is ForbiddenError
        assert init(f"{url}/simple/").fix == init(f"{url}/simple", DSPREBUILD_TOKEN=TOKEN).fix == f"Give {url} instead."
        assert type(init(f"{url}/typo", DSPREBUILD_TOKEN=TOKEN)) is UnreachableError
        assert not (tmp_path / "config.toml").exists()
        assert init(url, DSPREBUILD_TOKEN=TOKEN) is None
    assert init(closed, "--no-check") is None
    with serving(tmp_path / "empty", variables={"DSPREBUILD_TOKEN": TOKEN}) as url:
        assert init(url) is None
