"""Publishes dsprebuild's own wheel, and a site's, whose pin is the one line that sets an environment up for a cache."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..cache.own_wheel import own_wheel
from ..cache.publisher import Publisher, describe_wheel
from ..cache.reader import Cache
from ..cache.site import Offer, Site, current_offer, next_version
from ..cache.storage import open_storage
from ..errors import DiskError, ForbiddenError, UntrustedError
from ..model import HOOK_PROJECT
from ..model.trust import public_key_of
from ..settings import Settings
from ..settings.keys import read_signing_key
from ..versions import parse_version
from .packing import pack, pack_own_wheel


def publish_own_wheel(cache: Cache, signing_key: bytes | None) -> None:
    if own_wheel().version not in [wheel.version for wheel in cache.hook_wheels()]:
        with tempfile.TemporaryDirectory(prefix="dsprebuild-") as folder:
            Publisher(cache).publish_hook(pack_own_wheel(Path(folder)), signing_key)


def offer_site(settings: Settings, address: str = "", *, sets_keys: bool = False, sets_on_miss: bool = False) -> Offer:
    """Return the site's wheel for an address, which is by default the cache's own. Publish one if that is due.

    The first takes its keys and `on_miss` from `settings`. A later one, also for another address, keeps them unless
    it is told to set them, so one publisher's own settings never change the site's.
    """
    cache, keys = Cache.open(settings), set(settings.read_keys())
    address = address or str(cache)
    # Chosen before any wheel is read, it collides with a change that another publisher makes meanwhile.
    version = next_version(cache, own_wheel().version.partition("+")[0], address)
    signing_key = read_signing_key(settings.signing_key) if settings.signing_key else None
    signers = keys | {public_key_of(signing_key)} if signing_key else keys
    ours = Site(address, frozenset(keys or signers), settings.on_miss)
    if not (current := _nearest_offer(cache, address, signers)):
        latest = _nearest_offer(cache, address, ())
        if latest and latest.site.keys and not sets_keys:
            raise UntrustedError(
                f"No key that is trusted here has signed the site's wheel {latest.wheel.filename}.",
                fix="If the site's keys have changed, name them with `dsprebuild pin --site --trusted-keys FILES`.",
            )
        return _publish(cache, settings, ours, signing_key, version)
    site = Site(address, (ours if sets_keys else current.site).keys, (ours if sets_on_miss else current.site).on_miss)
    if site != current.site:
        return _publish(cache, settings, site, signing_key, version)
    if parse_version(current.wheel.version) < parse_version(own_wheel().version):
        with suppress(DiskError, ForbiddenError, UntrustedError):  # The earlier release's wheel serves meanwhile.
            return _publish(cache, settings, site, signing_key, version)
    return current


def _nearest_offer(cache: Cache, address: str, keys: Collection[bytes]) -> Offer | None:
    return current_offer(cache, address, keys) or current_offer(cache, None, keys)


def _publish(cache: Cache, settings: Settings, site: Site, signing_key: bytes | None, version: str) -> Offer:
    if site.keys and not (signing_key and public_key_of(signing_key) in site.keys):
        raise UntrustedError(
            "A site's wheel that names keys has to be signed by one of them.",
            fix="Have a key's holder run `dsprebuild pin --site` with DSPREBUILD_SIGNING_KEY set.",
        )
    if not site.address.startswith("s3://"):  # Refuse what nodes would refuse, such as plain HTTP with no keys.
        open_storage(settings._replace(cache=site.address, allow_http=bool(site.keys), trusted_keys=()))
    own, publisher = own_wheel(), Publisher(cache)
    metadata = own.metadata
    if site.address.startswith("s3://"):  # Its nodes need that extra.
        metadata = re.sub(r"""; extra == ['"]s3['"]""", "", metadata)
    publisher.prepare()
    name = f"{HOOK_PROJECT}-{version}-py3-none-any.whl"
    with tempfile.TemporaryDirectory(prefix="dsprebuild-") as folder:
        file = pack(Path(folder, name), {**own.files, **site.files()}, metadata, own.commands)
        publisher.publish_hook(file, signing_key)
        wheel = describe_wheel(file)
    if wheel not in cache.hook_wheels():
        raise ForbiddenError(f"Another publisher has just added {name}.", fix="Run this command again.")
    return Offer(wheel, site)
