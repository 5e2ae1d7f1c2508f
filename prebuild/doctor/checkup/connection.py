"""Checks of the settings, and of the cache that they name."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ...cache.chain import open_chain, open_upstream
from ...cache.pins import site_command
from ...cache.reader import Cache
from ...cache.site import current_offer, revision_of
from ...cache.storage.location import without_credentials
from ...errors import DsprebuildError, ForbiddenError
from ...node.environment import Environment
from ...settings import PARSERS, SECRETS, Settings, fix_file, variable_name
from ...settings.values import shown_channel
from ...text import count, suggestion
from .finding import RUN_FIX, Finding, Level, problem

_NOT_SETTINGS = ("DSPREBUILD_CONFIG", "DSPREBUILD_READ_TOKENS", "DSPREBUILD_EXPORTED_FOR", "DSPREBUILD_LAB")


def shown_settings(settings: Settings) -> list[tuple[str, str, str]]:
    """Return each setting's name, value and origin, with no secret among them."""

    def shown(name: str) -> str:
        value = getattr(settings, name)
        if value in (None, ()):
            return "-"
        if name in SECRETS:
            return "(hidden)"
        if name == "conda_channel":
            return shown_channel(value)
        return ", ".join(without_credentials(str(each)) for each in (value if isinstance(value, tuple) else [value]))

    return [(name, shown(name), settings.origins.get(name, "default")) for name in PARSERS]


def check_variables(settings: Settings) -> Iterator[Finding]:
    known = [*map(variable_name, PARSERS), *_NOT_SETTINGS]
    for name in sorted(os.environ):
        if name.upper().startswith("DSPREBUILD_") and name not in known:
            nearest = suggestion(name[len("DSPREBUILD_") :], PARSERS)
            yield Finding("settings", Level.WARNING, f"{name!r} is not a setting, so it does nothing", nearest)
    if settings.origins.get("cache") == variable_name("cache"):
        text = "the cache is set by a variable, which DeepSpeed's launcher does not pass to other nodes"
        yield Finding("settings", Level.WARNING, text, "Run `dsprebuild init` to put it into the environment's file.")


def check_cache(settings: Settings) -> Iterator[Finding]:
    for location in settings.upstream:
        yield _check_upstream(settings, location)
    cache = open_chain(settings._replace(upstream=()))
    cache.refuse_index_url()
    if not cache.exists():
        if settings.upstream:
            yield Finding("cache", Level.OK, f"{cache} is empty, so all ops come from upstream")
            return
        yield Finding("cache", Level.WARNING, f"{cache} is empty or does not exist", RUN_FIX)
        return
    yield _answers("cache", cache)
    try:
        cache.storage.read("simple/a-package-that-is-not-ours/")
    except ForbiddenError:
        text = "it answers 403 for a package that it lacks. pip carries on, but uv stops"
        yield Finding("cache", Level.WARNING, text, "Allow s3:ListBucket, which turns those answers into 404.")


def check_site(environment: Environment, settings: Settings) -> Iterator[Finding]:
    """Warn of a later wheel of the site's, since its keys and settings reach an environment only by an install."""
    if not environment.site_wheel and settings.origins.get("trusted_keys") != str(fix_file(environment.prefix)):
        return
    cache, keys = Cache.open(settings), settings.read_keys()
    offer = current_offer(cache, str(cache), keys)
    if not offer or not (environment.site_wheel or offer.site.keys != set(keys)):
        return
    if revision_of(offer.wheel.version) > revision_of(environment.site_wheel):
        text = f"{cache} has a later site's wheel, with other settings or a newer dsprebuild"
        # For a bare name, the cache's page could offer a wheel that nobody has signed.
        command = site_command(cache.storage.url, offer.wheel, by_hash=bool(keys))
        yield Finding("site", Level.WARNING, text, command)


def _check_upstream(settings: Settings, location: str) -> Finding:
    try:
        if (cache := open_upstream(settings, location)).exists():
            return _answers("upstream", cache)
    except DsprebuildError as error:
        return problem("upstream", error)
    return Finding("upstream", Level.WARNING, f"{cache} is empty or does not exist", "Check its address.")


def _answers(topic: str, cache: Cache) -> Finding:
    return Finding(topic, Level.OK, f"{cache} answers, with {count(len(cache.stacks()), 'environment')}")
