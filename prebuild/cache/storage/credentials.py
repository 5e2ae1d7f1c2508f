"""Which server may see the token. One in a file was meant for one cache, not for any that a command names."""

from urllib.parse import urlsplit

from ...settings import Settings

_PORTS = {"http": 80, "https": 443}


def token_for_cache(settings: Settings) -> str | None:
    is_elsewhere = settings.token_home is not None and _server(settings.cache) != _server(settings.token_home)
    return None if is_elsewhere else settings.token


def _server(location: str) -> tuple[str, str | None, int] | None:
    try:
        url = urlsplit(location)
        return url.scheme, url.hostname, url.port or _PORTS[url.scheme]
    except (KeyError, ValueError):
        return None
