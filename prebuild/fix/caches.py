"""Choosing the cache that `fix` uses, and the settings that lead the environment's jobs there."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from ..cache.reader import Cache
from ..cache.storage.location import without_credentials
from ..errors import DsprebuildError
from ..messages import say
from ..model import HOOK_PROJECT
from ..node.environment import Environment
from ..settings import Settings, default_cache, fix_file, load_settings, merge_settings, saved_settings
from .project import project_of

_WHEEL_URL = re.compile(r"((?:file|https?)://[!-~]{1,500}?)/(?:v\d+/)?wheels/[0-9a-f]{16}/")


def settings_for(environment: Environment, cache: str | None) -> Settings:
    """Return the environment's settings. If they name no cache, it is the one that its wheels came from, or our own."""
    settings, own = load_settings(environment.prefix, environment.path, cache=cache), own_cache(environment)
    if not os.path.exists(own):  # It is made again when it is needed.
        settings = settings._replace(upstream=tuple(each for each in settings.upstream if each != own))
    if "cache" in settings.origins:
        return settings
    if origin := _origin(environment, settings):
        return settings._replace(cache=origin, origins={**settings.origins, "cache": "the installed wheels"})
    spare = [settings.cache] if own != settings.cache and os.path.exists(settings.cache) else []
    return settings._replace(cache=own, upstream=(*settings.upstream, *spare))


def _origin(environment: Environment, settings: Settings) -> str | None:
    """Return the cache from which one of our wheels was last installed by its URL, if that cache still answers."""
    ours = (f"{HOOK_PROJECT}*.dist-info/direct_url.json", f"*.dist-info/{HOOK_PROJECT}/../direct_url.json")
    notes = sorted(environment.package_folders(*ours), key=os.path.getmtime)
    if not (caches := [found[1] for note in notes if (found := _WHEEL_URL.match(installed_from(note.parent)))]):
        return None
    try:
        with closing(Cache.open(settings._replace(cache=without_credentials(caches[-1])))) as cache:
            return str(cache) if cache.exists() else None
    except DsprebuildError as error:
        say(f"Warning: going on without the cache that the environment's wheels came from. {error}")
        return None


def installed_from(record: Path) -> str:
    """Return the URL that pip or uv has noted in a `.dist-info` folder, or an empty string."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((record / "direct_url.json").read_bytes())["url"])
    return ""


def own_cache(environment: Environment) -> str:
    """Return the user's default cache, or one inside the environment if the other users of that can't reach it."""
    is_shared = _who_may_enter(environment.prefix) & ~_who_may_enter(Path(default_cache()))
    if is_shared and os.access(environment.prefix, os.W_OK) and not project_of(environment):
        return str(cache_inside(environment))
    return default_cache()


def cache_inside(environment: Environment) -> Path:
    return environment.prefix / "var/cache/dsprebuild"


def _who_may_enter(folder: Path) -> int:
    """Return the bits of the group and of all others, where every folder on the way has them or will get them."""
    os.umask(umask := os.umask(0o077))
    bits = 0o011
    for each in (folder, *folder.parents):
        bits &= each.stat().st_mode if os.path.exists(each) else ~umask
    return bits


def settings_to_save(environment: Environment, caches: Sequence[str]) -> dict[str, object]:
    """Return what our file must add so that jobs read these caches. A cache that another file names stays the first."""
    saved, file = saved_settings(environment.prefix, environment.path), fix_file(environment.prefix)
    first, *_ = wanted = [without_credentials(each) for each in caches]
    known = [without_credentials(each) for each in (saved.cache, *saved.upstream)]
    changes: dict[str, object] = {}
    if "cache" not in saved.origins or (saved.origins["cache"] == str(file) and first != saved.cache):
        changes["cache"] = known[0] = first
    if further := [each for each in wanted if each not in known]:
        earlier = merge_settings({}, {}, [file]).upstream if file.exists() else ()
        changes["upstream"] = [*earlier, *further]
    return changes if os.access(environment.prefix, os.W_OK) else {}
