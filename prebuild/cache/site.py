"""A site's wheel: dsprebuild itself, with the settings that set an environment up for one cache.

Its version has a local part, which PyPI forbids, so no stranger's package can meet a pin of it. It never changes:
other settings make a new revision. It is listed, signed and kept as dsprebuild's other wheels are.
"""

from __future__ import annotations

import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from packaging.version import Version

from ..errors import CorruptError, UsageError
from ..model import HOOK_PROJECT
from ..model.document import RUN_VERIFY, matching, typed
from ..model.wheel import Wheel
from ..settings import SITE_WHEEL_FILE, read_config_file
from ..settings.keys import dump_trusted_keys, read_trusted_keys
from ..settings.textfile import VERSION
from .contents import DAMAGE
from .reader import Cache
from .vouching import downloaded, is_vouched_hook

_KEYS_FILE = "dsprebuild_site.pub"
_LONGEST_PIN = 39
_MAX_FILE_BYTES = 2**20
_sites: dict[Wheel, Site] = {}  # A wheel's hash is part of it, so one download lasts.


class Site(NamedTuple):
    """All that a site's wheel sets. Everyone who installs it can read this, so no secret has a place here."""

    address: str  # of the cache, as nodes reach it
    keys: frozenset[bytes] = frozenset()
    on_miss: str = "error"

    def files(self) -> dict[str, bytes]:
        import tomlkit

        settings: dict[str, object] = {"version": VERSION, "cache": self.address, "on_miss": self.on_miss}
        if not self.keys:
            return {SITE_WHEEL_FILE: tomlkit.dumps(settings).encode()}
        return {
            SITE_WHEEL_FILE: tomlkit.dumps({**settings, "trusted_keys": [_KEYS_FILE]}).encode(),
            _KEYS_FILE: dump_trusted_keys(self.keys),
        }


class Offer(NamedTuple):
    """A site's wheel, and what it sets."""

    wheel: Wheel
    site: Site


def revision_of(version: str) -> int:
    """Return the number of a site's wheel, or 0 for the version of any other."""
    found = re.search(r"\+site\.(\d{1,9})", version)
    return int(found[1]) if found else 0


def next_version(cache: Cache, release: str, address: str) -> str:
    """Return a version that the cache lacks. It ends in words of the address, so that installers tell sites apart."""
    revision = 1 + max((revision_of(wheel.version) for wheel in cache.hook_wheels()), default=0)
    if "://" in address:
        words = re.findall(r"[a-z0-9]+", "".join(urlsplit(address.lower())[1:3]))
    else:
        words = re.findall(r"[a-z0-9]+", address.lower())[-2:]
    pin = ".".join([f"{HOOK_PROJECT}=={release}+site", str(revision), *words])[:_LONGEST_PIN]
    return str(Version(pin.partition("==")[2].rstrip(".")))


def current_offer(cache: Cache, address: str | None, trusted_keys: Collection[bytes]) -> Offer | None:
    """Return the latest wheel for this address, or for any. With trusted keys, one of them must have signed it."""
    wheels = [wheel for wheel in cache.hook_wheels() if revision_of(wheel.version)]
    for wheel in sorted(wheels, key=lambda each: revision_of(each.version), reverse=True):
        if is_vouched_hook(cache, wheel, trusted_keys) and address in ((site := _site_in(cache, wheel)).address, None):
            return Offer(wheel, site)
    return None


def _site_in(cache: Cache, wheel: Wheel) -> Site:
    """Read the settings from the wheel itself, since its signature covers nothing else."""
    if wheel not in _sites:
        with downloaded(cache, wheel) as file:
            try:
                _sites[wheel] = _unpacked(file)
            except (*DAMAGE, TypeError, UsageError):
                raise CorruptError(f"{wheel.filename} does not hold a site's settings.", fix=RUN_VERIFY) from None
    return _sites[wheel]


def _unpacked(wheel: Path) -> Site:
    with zipfile.ZipFile(wheel) as archive:

        def extracted(name: str) -> Path:
            with archive.open(name) as member:
                wheel.with_name(name).write_bytes(member.read(_MAX_FILE_BYTES))
            return wheel.with_name(name)

        settings = read_config_file(extracted(SITE_WHEEL_FILE))
        keys = read_trusted_keys([extracted(_KEYS_FILE)]) if "trusted_keys" in settings else []
    return Site(typed(settings["cache"], str), frozenset(keys), matching(settings["on_miss"], "[a-z]{1,9}"))
