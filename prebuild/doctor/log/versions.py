"""What a log shows of the job's stack, environment and cache. Of two values for one thing, neither counts."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ...accelerators import ACCELERATORS
from ...backports import removeprefix
from ...model.support import Versions
from ...versions import Version, parse_version
from .scan import Hit, values

# A path in quotes may hold spaces. Any other must start a word or follow a compiler's flag.
_PREFIX = re.compile(
    r"""(?: ["'](/[\w./@+=,~() -]*?) | (?:^|[\s=(]|\s-[IL])(/[\w./@+=,~-]*?) )
        /lib(?:64)?/python3\.\d\d?t?/site-packages/(?:deepspeed|torch)/""",
    re.VERBOSE,
)
# Packages lie below these folders too: a user's own site, and what pip and uv set up to build a package.
_NO_ENVIRONMENT = re.compile(r"/\.local$|/pip-build-env-|/builds-v\d+/")
_CACHE = re.compile(r"cache: +((?:/|(?:https?|s3)://)[\w./:+=%~\[\] -]+?)(?:, and upstream .*)?")


def versions_in(hits: Mapping[str, Hit]) -> Versions:
    """Return the job's stack. Versions are compared by their digits, so `py311` agrees with `python3.11`."""
    python = _agreed([text.replace(".", "") for text in values(hits, "python", "versions", "package-path")])
    cuda_digits = _agreed([removeprefix(text, "cu").replace(".", "") for text in values(hits, "cuda", "versions")])
    cuda: Version | None = None
    if cuda_digits:
        cuda = () if cuda_digits == "cpu" else (int(cuda_digits[:2]), int(cuda_digits[2:]))
    machines = values(hits, "machine", "machine")
    if "nvidia-arm" in hits:
        machines.append("aarch64")
    return Versions(
        system="Windows" if "windows" in hits else "macOS" if "macos" in hits else "",
        machine=_agreed(machines),
        accelerator=_accelerator(hits, cuda),
        python=parse_version(python and f"{python[0]}.{python[1:]}"),
        torch=_agreed(values(hits, "torch", "versions")),
        cuda=cuda,
    )


def _accelerator(hits: Mapping[str, Hit], cuda: Version | None) -> str:
    """Return the job's accelerator. A launcher that sees no GPU announces cpu, so any other counts for more."""
    announced = set(values(hits, "accelerator", "accelerator"))
    if "no-accelerator" in hits:
        announced.add("cpu")
    if suggested := values(hits, "accelerator", "suggested-accelerator", "miss-node"):
        return suggested[0]  # The hook printed it, and knew which one the job used.
    if "rocm" in hits and not cuda:
        return "rocm"
    if foreign := announced.difference(ACCELERATORS):
        return min(foreign)
    if not announced:
        return ""
    if cuda == ():
        return "cpu"  # Early releases of DeepSpeed announce cuda even with a CPU-only torch.
    return "cuda" if "cuda" in announced or "compiled-arch" in hits else "cpu"


def release_in(hits: Mapping[str, Hit]) -> str:
    """Return DeepSpeed's version, or an empty string."""
    return _agreed(values(hits, "release", "installed-release") or values(hits, "release", "versions"))


def environment_in(hits: Mapping[str, Hit]) -> Path | None:
    """Return the environment's folder. It is read from the quoted line, because squeezing alters paths."""
    for rule in ("deepspeed-frame", "torch-frame", "package-path"):
        if rule in hits and (found := _PREFIX.search(hits[rule].quote.text)):
            prefix = os.path.normpath(found[1] or found[2])
            if not _NO_ENVIRONMENT.search(prefix):
                return Path(prefix)
    return None


def cache_in(hits: Mapping[str, Hit]) -> str:
    """Return the cache that a miss of ours names. Anyone can write a log, so it is only a claim."""
    facts = [line for hit in hits.values() for line in hit.quote.rest]
    return _agreed([found[1] for found in map(_CACHE.fullmatch, facts) if found])


def _agreed(texts: list[str]) -> str:
    return texts[0] if len(set(texts)) == 1 else ""
