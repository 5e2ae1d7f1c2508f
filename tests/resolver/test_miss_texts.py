"""The full text of the misses that need only a cache and a node. Other tests assert values."""

import pytest

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.cache.publisher import Publisher
from dsprebuild.misses.explain import explain
from dsprebuild.model.selection import OpRequest
from dsprebuild.node.facts import Description, Node
from dsprebuild.resolver.resolver import Resolver
from support.artifacts import SOURCE, STACK, open_cache, publish, settings, stand_in_environment

REQUEST = OpRequest("fused_adam", "cuda")


@pytest.fixture
def cache(tmp_path):
    return open_cache(tmp_path / "cache")


@pytest.fixture
def environment(tmp_path):
    return stand_in_environment(tmp_path / "env")


@pytest.fixture
def advise(tmp_path, cache, environment):
    """Gives the advice of a node with one A100 and AVX2."""

    def advice(trusted_keys=()):
        node = Node(environment, trusted_keys, Description(parse_archs("8.0"), 3))
        resolver = Resolver(settings(cache=cache, store=tmp_path / "store", site_store=tmp_path / "none"), node)
        return explain(resolver, resolver.obtain(REQUEST))

    return advice


def test_the_lines_of_a_miss(tmp_path, cache, advise):
    publish(cache, tmp_path, "cpu_adam")
    advice = advise()
    assert advice.error().cause.splitlines() == [
        "No prebuilt fused_adam fits this node.",
        f"  node:  {advice.node}",
        f"  cache: {cache}",
        "  why:   the cache has no build of it",
    ]


def test_an_empty_cache(advise):
    assert advise().reason == "the cache is empty or does not exist; if your ops are elsewhere, set DSPREBUILD_CACHE"


def test_a_revoked_build(tmp_path, cache, advise):
    Publisher(cache).revoke(publish(cache, tmp_path))
    assert advise().reason == "the cache has no build of it (1 revoked)"


@pytest.mark.parametrize(
    ("traits", "text"),
    [
        ({"stack": STACK._replace(torch="2.6.0")}, "torch differs: it is for '2.6.0', and here it is '2.5.1+cu124'"),
        ({"accelerator": "cpu"}, "it is for the cpu accelerator, not cuda"),
        ({"arch": "9.0"}, "it has GPU code for 9.0, which does not run on arch 8.0"),
        ({"cpu": 4}, "it needs CPU level x86-64-v4, not x86-64-v3"),
        ({"libraries": ("libcufile.so.9",)}, "it needs the library libcufile.so.9, which this node lacks"),
    ],
    ids=["stack", "accelerator", "GPU", "CPU", "library"],
)
def test_a_build_for_another_node(tmp_path, cache, advise, traits, text):
    record = publish(cache, tmp_path, **traits)
    assert advise().reason == f"the nearest is {record.artifact}, but {text}"


@pytest.mark.parametrize(
    ("version", "text"),
    [
        ("0.15.4", f"deepspeed/{SOURCE} differs from the file that it was built from"),
        ("0.15.3", "it was built for DeepSpeed 0.15.3, and this is 0.15.4"),
    ],
    ids=["edited", "upgraded"],
)
def test_a_build_of_other_sources(tmp_path, cache, environment, advise, version, text):
    record = publish(cache, tmp_path, version=version)
    (environment.roots["deepspeed"] / SOURCE).write_text("// another text")
    assert advise().reason == f"the nearest is {record.artifact}, but {text}"


def test_an_untrusted_build(tmp_path, cache, advise):
    record = publish(cache, tmp_path)
    assert advise(trusted_keys=(bytes(32),)).error().cause == f"{record.artifact} fits this node, but it is not signed."
