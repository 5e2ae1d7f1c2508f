"""What a log shows of the job's stack and environment. Where it shows two values of one thing, neither counts."""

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


def versions_in(hits: Mapping[str, Hit]) -> Versions:
    """Tags and dotted versions are compared by their digits, so `py311` agrees with `python3.11`."""
    python = _agreed([text.replace(".", "") for text in values(hits, "python", "versions", "package-path")])
    cuda_digits = _agreed([removeprefix(text, "cu").replace(".", "") for text in values(hits, "cuda", "versions")])
    cuda: Version | None = None
    if cuda_digits:
        cuda = () if cuda_digits == "cpu" else (int(cuda_digits[:2]), int(cuda_digits[2:]))
    return Versions(
        system="Windows" if "windows" in hits else "macOS" if "macos" in hits else "",
        machine=_agreed(values(hits, "machine", "machine") + ["aarch64"] * ("nvidia-arm" in hits)),
        accelerator=_accelerator(hits, cuda),
        python=parse_version(python and f"{python[0]}.{python[1:]}"),
        torch=_agreed(values(hits, "torch", "versions")),
        cuda=cuda,
    )


def _accelerator(hits: Mapping[str, Hit], cuda: Version | None) -> str:
    """A launcher that sees no GPU announces cpu, so any other accelerator in the log counts for more."""
    announced = set(values(hits, "accelerator", "accelerator"))
    if suggested := values(hits, "accelerator", "suggested-accelerator"):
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
    return _agreed(values(hits, "release", "versions"))


def environment_in(hits: Mapping[str, Hit]) -> Path | None:
    """Return the environment's folder. It is read from the quoted line, because squeezing alters paths."""
    for rule in ("deepspeed-frame", "torch-frame", "package-path"):
        if rule in hits and (found := _PREFIX.search(hits[rule].quote.text)):
            prefix = os.path.normpath(found[1] or found[2])
            if not _NO_ENVIRONMENT.search(prefix):
                return Path(prefix)
    return None


def _agreed(texts: list[str]) -> str:
    return texts[0] if len(set(texts)) == 1 else ""
