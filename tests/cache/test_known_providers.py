"""What readers of a cache know about providers agrees with the providers themselves."""

from dsprebuild.cache.known_providers import KNOWN_PROVIDERS, known_provider
from dsprebuild.providers import ANY, _kinds


def test_the_table_agrees_with_each_provider(tmp_path):
    providers = [kind(tmp_path) for kind in _kinds(ANY)]
    assert [provider.package for provider in providers] == list(KNOWN_PROVIDERS)
    for provider, known in zip(providers, KNOWN_PROVIDERS.values(), strict=True):
        assert (known.title, known.is_primary) == (provider.title, provider.is_primary)
        for op in ("triton_helper", "triton_launcher_0123", "extension_0123", "fused_adam"):
            if op.startswith(provider.op_prefix) and (provider.op_prefix or op == "fused_adam"):
                assert known.is_recorded(op) == provider.is_recorded(op)


def test_a_provider_of_a_later_release_is_shown_by_its_name_and_never_built():
    assert known_provider("later").describe("1.0") == "later 1.0"
    assert known_provider("later").is_recorded("later_op")
