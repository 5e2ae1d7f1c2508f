"""Which server may see the token. One in a file was meant for one cache, not for any that a command names."""

import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from ...settings import Settings, config_files, merge_settings, variable_name

_PORTS = {"http": 80, "https": 443}
Server = tuple[str, str | None, int]


def has_token_from_file(settings: Settings) -> bool:
    return _file_of("token", settings) is not None


def token_for_cache(settings: Settings) -> str | None:
    if (file := _file_of("token", settings)) and _server(settings.cache) != _home_of_token(file, settings):
        return None
    return settings.token


def _home_of_token(file: Path, settings: Settings) -> Server | None:
    """The server that the token's own file names or, if that names none, the one that the other files do."""
    cache_file = _file_of("cache", settings)
    if cache_file == file:
        return _server(settings.cache)
    others = [cache_file] if cache_file else config_files(Path(sys.prefix))
    servers = (_server(merge_settings({}, {}, [each]).cache) for each in [file, *others] if os.path.isfile(each))
    return next(filter(None, servers), None)


def _file_of(name: str, settings: Settings) -> Path | None:
    origin = settings.origins.get(name)
    return Path(origin) if origin and origin not in (f"--{name}", variable_name(name)) else None


def _server(location: str) -> Server | None:
    try:
        url = urlsplit(location)
        return url.scheme, url.hostname, url.port or _PORTS[url.scheme]
    except (KeyError, ValueError):
        return None
