"""A node that reads its own cache and upstream ones."""

import shutil

import pytest

from dsprebuild.cache import layout
from dsprebuild.cache.publisher import Publisher
from dsprebuild.doctor.checkup.connection import check_cache, shown_settings
from dsprebuild.errors import CorruptError, ForbiddenError, UnreachableError
from dsprebuild.load.local import is_set_up
from dsprebuild.lookups import obtain_ops
from dsprebuild.misses.explain import explain
from dsprebuild.model.providers import PROVIDERS
from dsprebuild.model.selection import Obstacle, OpRequest
from dsprebuild.resolver.stores import writable_store
from dsprebuild.settings import merge_settings
from dsprebuild.slurm.staging import asking_cache
from support import artifacts
from support.artifacts import STACK, listed_in, open_cache
from support.misses import obstacles
from support.server import serving

REQUEST = OpRequest("fused_adam", "cuda")
DOWN = "http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("dsprebuild.cache.storage.base.pause", lambda *_, **__: None)


@pytest.fixture
def site(tmp_path):
    return open_cache(tmp_path / "site")


def test_a_node_with_an_empty_cache_takes_the_op_from_upstream(any_cache, cache, publish, resolver_from):
    record = publish(any_cache, arch="8.0")
    node = resolver_from(cache, upstream=any_cache)
    assert node.known_ops("cuda") == ["fused_adam"]
    assert node.obtain(REQUEST).artifact == record.artifact
    assert not cache.exists()


def test_ops_of_format_2_come_from_upstream_too(cache, site, publish, resolver_from):
    environment = STACK._replace(provider="triton")
    record = publish(site, "triton_helper", stack=environment)
    assert listed_in(resolver_from(cache, upstream=site).cache) == [record]


def test_the_best_build_wins_wherever_it_is(cache, site, publish, resolver_from):
    publish(cache, arch="7.0+PTX")
    best = publish(site, arch="8.0")
    assert resolver_from(cache, upstream=site).obtain(REQUEST).artifact == best.artifact


@pytest.mark.parametrize("revoker", [0, 1, 2])
def test_a_revocation_anywhere_wins(tmp_path, publish, resolver_from, revoker):
    members = [open_cache(tmp_path / name) for name in ("mine", "team", "site")]
    record, *_ = [publish(member, arch="8.0") for member in members]
    node = resolver_from(members[0], upstream=f"{members[1]},{members[2]}")
    node.obtain(REQUEST)
    Publisher(members[revoker]).revoke(record)
    miss = node.fetch(REQUEST)
    assert (obstacles(miss), miss.listed.revoked) == ([], {record.artifact.id})
    assert not node.local(REQUEST)


def test_the_node_checks_the_signatures_of_upstream(cache, site, publish, resolver_from, make_key):
    ours, theirs = make_key("ours"), make_key("theirs")
    publish(site, arch="8.0", key=theirs.private)
    miss = resolver_from(cache, upstream=site, trusted_keys=ours.public_file).obtain(REQUEST)
    assert obstacles(miss) == [Obstacle.TRUST]
    assert resolver_from(cache, upstream=site, trusted_keys=theirs.public_file).obtain(REQUEST).is_intact()


@pytest.mark.parametrize("gone", [DOWN, "not-mounted", "mount-point"])
def test_a_cache_that_is_out_of_reach_never_counts_as_empty(tmp_path, cache, publish, resolver_from, capsys, gone):
    upstream = gone if gone == DOWN else tmp_path / gone
    (tmp_path / "mount-point").mkdir()
    publish(cache, arch="9.0")
    with pytest.raises(UnreachableError, match=gone):
        obtain_ops(resolver_from(cache, upstream=upstream), "cuda", [REQUEST.op])
    assert not list((tmp_path / "cache/misses").glob("*"))

    record, node = publish(cache, arch="8.0"), resolver_from(cache, upstream=upstream)
    capsys.readouterr()
    assert node.obtain(REQUEST).artifact == record.artifact
    assert capsys.readouterr().err.count("without its revocations") == 1
    assert not node.local_ops.were_checked_within(600)


def test_upstream_serves_while_the_first_cache_is_down(site, publish, resolver_from):
    record = publish(site, arch="8.0")
    assert resolver_from(DOWN, upstream=site).obtain(REQUEST).artifact == record.artifact
    with pytest.raises(UnreachableError):
        obtain_ops(resolver_from(DOWN, upstream=f"{DOWN}/other"), "cuda", ["cpu_adam"])


def test_a_damaged_wheel_gives_way_to_the_copy_upstream(tmp_path, cache, site, publish, resolver_from):
    record, _ = publish(cache, arch="8.0"), publish(site, arch="8.0")
    cache.storage.write(layout.wheel(record.wheel), b"damaged")
    assert resolver_from(cache, upstream=site).obtain(REQUEST).artifact == record.artifact
    shutil.rmtree(tmp_path / "store")
    site.storage.write(layout.wheel(record.wheel), b"damaged")
    with pytest.raises(CorruptError):
        resolver_from(cache, upstream=site).obtain(REQUEST)


def test_each_member_has_its_own_token(tmp_path, cache, site, publish, resolver_from, monkeypatch):
    record = publish(site, arch="8.0")
    with serving(site, variables={"DSPREBUILD_READ_TOKENS": "site-secret"}) as url:
        with pytest.raises(ForbiddenError, match="its own"):
            resolver_from(cache, upstream=url, token="site-secret").published(REQUEST)
        with_token = url.replace("://", "://site-secret@")
        assert resolver_from(cache, upstream=with_token, token="another").published(REQUEST) == record
        settings = artifacts.settings(cache=cache, upstream=f"{site},{with_token}")
        assert "site-secret" not in repr([shown_settings(settings), list(check_cache(settings))])

        (tmp_path / "netrc").write_text("machine 127.0.0.1 login anyone password site-secret\n")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        assert resolver_from(cache, upstream=url).published(REQUEST) == record


def test_upstream_alone_sets_an_environment_up_and_a_file_may_list_it(tmp_path):
    (file := tmp_path / "config.toml").write_text('upstream = ["team", "https://ops.example.org"]\n')
    settings = merge_settings({"store": str(tmp_path / "store")}, {}, [file])
    assert settings.upstream == (str(tmp_path / "team"), "https://ops.example.org")
    assert is_set_up(settings, [], PROVIDERS["deepspeed"])


def test_a_miss_names_every_cache_and_builds_into_the_first(cache, site, publish, resolver_from):
    publish(site, arch="9.0")
    node = resolver_from(cache, upstream=site)
    advice = explain(node, node.obtain(REQUEST))
    assert (advice.cache, advice.upstream) == (str(cache), str(site))
    assert str(site) in advice.error().cause and advice.fix.endswith(f"--cache {cache}")


def test_a_prolog_pauses_after_going_on_without_a_member(tmp_path, cache, publish, resolver_from):
    publish(cache, arch="8.0")
    node = resolver_from(cache, upstream=DOWN)
    with asking_cache(node, store := writable_store(node.settings)):
        assert node.fetch(REQUEST).is_intact()
    with pytest.raises(UnreachableError, match="Not asking again"), asking_cache(node, store):
        pass
