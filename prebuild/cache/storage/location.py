"""Judging and showing where a cache is."""

import ipaddress
import re


def without_credentials(location: str) -> str:
    """A URL with no user, password or query. It needs no valid URL: errors quote invalid ones."""
    if "://" not in location or location.lower().startswith("file:"):
        return location
    return re.sub(r"://.*@", "://", location).partition("?")[0]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
