"""Show a cache's location safely, and decide what may be sent there."""

from __future__ import annotations

import ipaddress
import re
from urllib.parse import urlsplit

from ...settings import Settings

_PORTS = {"http": 80, "https": 443}


def without_credentials(location: str) -> str:
    """Return a URL with no user, password or query. It need not be valid, since errors quote invalid ones."""
    if "://" not in location or location.lower().startswith("file:"):
        return location
    return re.sub(r"://.*@", "://", location).partition("?")[0]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def token_for_cache(settings: Settings) -> str | None:
    """A token in a file was meant for one cache, and not for any that a command names."""
    is_elsewhere = settings.token_home is not None and server_of(settings.cache) != server_of(settings.token_home)
    return None if is_elsewhere else settings.token


def server_of(location: str) -> tuple[str, str | None, int] | None:
    """Return the scheme, the host and the port of a web address."""
    try:
        url = urlsplit(location)
        return url.scheme, url.hostname, url.port or _PORTS[url.scheme]
    except (KeyError, ValueError):
        return None
