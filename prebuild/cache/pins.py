"""What to tell pip or uv. Neither can pick the right build, so every requirement is exact."""

import shlex
from collections.abc import Iterable
from urllib.parse import urlsplit

from packaging.version import Version

from ..errors import MissError
from ..model.selection import standing
from ..model.wheel import Record
from .own_wheel import own_wheel
from .reader import Cache
from .storage.location import is_loopback


def index_url(cache: Cache) -> str:
    return f"{cache.storage.url}/simple"


def pins_of(cache: Cache, records: Iterable[Record]) -> list[str]:
    """The hook, which is this very dsprebuild if the cache has it, and then the ops."""
    ours = own_wheel().version
    hook = max(cache.hook_wheels(), key=lambda wheel: (wheel.version == ours, Version(wheel.version)), default=None)
    if not hook:
        raise MissError(f"The cache at {cache} lacks dsprebuild's own wheel. Any `dsprebuild build` adds it.")
    # An environment holds one build of a project, so a better one takes the place of its twins.
    best = {each.wheel.project: each.wheel.pin for each in sorted(records, key=lambda each: standing(each.artifact))}
    return [hook.pin, *sorted(best.values())]


def install_command(cache: Cache, pins: Iterable[str]) -> str:
    return shlex.join(["pip", "install", "--extra-index-url", index_url(cache), *pins])


def install_caveat(cache: Cache) -> str:
    """Why that command may not work as it is, or nothing."""
    url = urlsplit(cache.storage.url)
    if str(cache).startswith("s3://"):
        return "pip can read the bucket only if it is public. If not, put `dsprebuild serve` in front of it."
    if url.scheme == "http" and not is_loopback(url.hostname or ""):
        return f"pip skips plain HTTP unless you add `--trusted-host {url.hostname}`, and it checks no signatures."
    return ""
