"""Say what pip or uv should install. Neither can pick the right artifact, so every requirement is exact."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from packaging.version import Version

from ..errors import CorruptError, MissError, NewerFormatError, UntrustedError
from ..model import HOOK_PROJECT
from ..model.selection import standing
from ..model.wheel import Record, Wheel
from . import layout
from .own_wheel import own_wheel
from .reader import Cache
from .site import revision_of
from .storage.location import is_loopback
from .vouching import is_vouched_hook, require_vouched


def index_url(cache: Cache) -> str:
    return f"{cache.storage.url}/simple"


def stack_index_url(cache_url: str, wheel: Wheel) -> str:
    """Return the index that has a package's wheel. It has only those for one build of torch."""
    return f"{cache_url}/{layout.PAGES}{layout.page_of(wheel.filename).partition('/')[0]}"


def hook_wheel(cache: Cache, trusted_keys: Collection[bytes]) -> Wheel:
    """Take this very dsprebuild if the cache has it, or else the latest build of the newest release."""
    if not (wheels := [wheel for wheel in cache.hook_wheels() if not revision_of(wheel.version)]):
        raise MissError(f"The cache at {cache} lacks dsprebuild's own wheel.", fix="Any `dsprebuild build` adds it.")
    if not (wheels := [wheel for wheel in wheels if is_vouched_hook(cache, wheel, trusted_keys)]):
        raise UntrustedError(
            f"No trusted key has signed dsprebuild's own wheel in {cache}, and it is not the running dsprebuild, "
            f"{own_wheel().version}.",
            fix="Have a key's holder run any `dsprebuild build` with that dsprebuild, which adds its wheel.",
        )
    if ours := [wheel for wheel in wheels if wheel.version == own_wheel().version]:
        return ours[0]
    # The local part of a version is a digest, so only the time of publishing tells which build is the later one.
    release = max((Version(wheel.version).public for wheel in wheels), key=Version)
    builds = [wheel for wheel in wheels if Version(wheel.version).public == release]
    return max(builds, key=lambda wheel: (_published(cache, wheel), Version(wheel.version)))


def _published(cache: Cache, wheel: Wheel) -> float:
    with suppress(CorruptError, NewerFormatError, LookupError, TypeError, ValueError, OverflowError):
        return float(cache.hook_record(wheel)["published"])
    return 0


def best_of_each_project(records: Iterable[Record]) -> list[Record]:
    """An environment holds one build of a project, so a better one takes the place of its twins."""
    best = {each.wheel.project: each for each in sorted(records, key=lambda each: standing(each.artifact))}
    return sorted(best.values(), key=lambda each: each.wheel.pin)


def wheels_to_install(cache: Cache, records: Iterable[Record], trusted_keys: Collection[bytes]) -> list[Wheel]:
    """With trusted keys, each wheel is checked. That holds only for its hash, so an installer has to get that too."""
    best = best_of_each_project(records)
    require_vouched(cache, best, trusted_keys)
    return [hook_wheel(cache, trusted_keys), *(record.wheel for record in best)]


def url_pin(cache_url: str, wheel: Wheel) -> str:
    """An installer notes such a URL, so the environment remembers its cache. S3 would read a raw `+` as a space."""
    return f"{wheel.project}@{cache_url}/{layout.wheel(wheel).replace('+', '%2B')}#sha256={wheel.content.sha256}"


def options_for(wheels: Iterable[Wheel]) -> list[str]:
    """Return the option that keeps an installer from replacing torch, if a package's wheel requires one.

    torch has only wheels. With those barred, the installed torch meets the requirement, or else the install stops.
    """
    return [] if all(wheel.project.startswith(HOOK_PROJECT) for wheel in wheels) else ["--no-binary=torch"]


def install_command(*words: str) -> str:
    return shlex.join(["pip", "install", *words])


def site_command(cache_url: str, wheel: Wheel, *, by_hash: bool = False) -> str:
    """Return the line that installs a site's wheel."""
    if by_hash:
        return install_command(url_pin(cache_url, wheel))
    return install_command("--extra-index-url", f"{cache_url}/simple", wheel.pin)


def install_caveat(cache: Cache) -> str:
    """Return why that command may not work as it is, or an empty string."""
    url = urlsplit(cache.storage.url)
    if str(cache).startswith("s3://"):
        return "pip can read the bucket only if it is public. If not, put `dsprebuild serve` in front of it."
    if url.scheme == "http" and not is_loopback(url.hostname or ""):
        return f"pip skips plain HTTP unless you add `--trusted-host {url.hostname}`, and it checks no signatures."
    return ""
