"""Say what the reader of a cache must know about each provider, where the provider's package may not be installed.

Servers and workers meet providers only as names in records and reports, and `cache/` may not import `providers/`.
"""

from __future__ import annotations

from typing import NamedTuple


class KnownProvider(NamedTuple):
    title: str
    is_primary: bool = False
    has_releases: bool = True
    cuda_ops: tuple[str, ...] = ()  # what it adds to the primary provider's training set on CUDA

    def describe(self, version: str) -> str:
        return f"{self.title} {version}" if self.has_releases else self.title

    def is_recorded(self, op: str) -> bool:
        """Tell whether only a job's call shows the op's sources."""
        return not self.is_primary and op not in self.cuda_ops


KNOWN_PROVIDERS = {
    "deepspeed": KnownProvider("DeepSpeed", is_primary=True),
    "triton": KnownProvider("Triton", cuda_ops=("triton_helper",)),
    "extension": KnownProvider("Extensions", has_releases=False),
}


def known_provider(name: str) -> KnownProvider:
    """A provider of a later release goes by its stored name."""
    return KNOWN_PROVIDERS.get(name) or KnownProvider(name)
