"""A site's keys, which `fix` gives an environment together with the site's cache, as the site's wheel does."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from ..cache.reader import Cache
from ..cache.site import current_offer
from ..lookups import Lookup
from ..model.trust import distrust, public_key_of
from ..settings import Settings, fix_file
from ..settings.keys import read_signing_key


def keys_file(prefix: Path) -> Path:
    return fix_file(prefix).with_suffix(".pub")


def keys_of_site(settings: Settings) -> frozenset[bytes]:
    """Return the keys of the cache's latest site's wheel. Keys that are set stay, and a default cache is no site."""
    if settings.trusted_keys or "cache" not in settings.origins:
        return frozenset()
    offer = current_offer(Cache.open(settings), None, ())
    return offer.site.keys if offer else frozenset()


def would_pass(keys: Collection[bytes], settings: Settings, lookups: Sequence[Lookup], *, builds: bool) -> bool:
    """Tell whether a job that trusts these keys would load what was found, and what is about to be built."""
    if builds and not (settings.signing_key and public_key_of(read_signing_key(settings.signing_key)) in keys):
        return False
    return not any(distrust(each.artifact, keys) for each in lookups if each.artifact)
