"""The provider of Triton's kernels. Only a recorded job makes its ops."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...model.providers import PROVIDERS
from ..base import Collected, Provider


class Kernels(Provider):
    kind = PROVIDERS["kernels"]
    has_binaries = False

    def reports_misses_of(self, op: str) -> bool:
        return False  # No worker could make a pack.

    def collect(self, folder: Path) -> Iterator[Collected]:
        from .recording import packs_in

        return packs_in(folder)


PROVIDER = Kernels
