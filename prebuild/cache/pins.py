"""What to tell pip or uv. Neither can pick the right build, so every requirement is exact."""

import shlex
from collections.abc import Iterable

from packaging.version import Version

from ..errors import MissError
from ..model.wheel import Record
from .own_wheel import own_wheel
from .reader import Cache


def index_url(cache: Cache) -> str:
    return f"{cache.storage.url}/simple"


def pins_of(cache: Cache, records: Iterable[Record]) -> list[str]:
    """The hook, which is this very dsprebuild if the cache has it, and then the ops."""
    ours = own_wheel().version
    hook = max(cache.hook_wheels(), key=lambda wheel: (wheel.version == ours, Version(wheel.version)), default=None)
    if not hook:
        raise MissError(f"The cache at {cache} lacks dsprebuild's own wheel. Any `dsprebuild build` adds it.")
    return [hook.pin, *sorted({record.wheel.project: record.wheel.pin for record in records}.values())]


def install_command(cache: Cache, pins: Iterable[str]) -> str:
    return shlex.join(["pip", "install", "--extra-index-url", index_url(cache), *pins])
