"""What the warm path turns to when nothing on the node fits. `hook/supplier.py` has the answers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from ..errors import DsprebuildError
from ..model.document import Document
from ..model.selection import OpRequest
from .store import LocalArtifact


class Supplier(Protocol):
    def is_listed(self, op: str) -> bool:
        """Tell whether the cache has any build of the op."""

    def obtain(self, request: OpRequest, call: Document | None) -> LocalArtifact: ...

    def obtain_all(
        self, start: OpRequest, since: float, tell: Callable[[OpRequest, DsprebuildError], None]
    ) -> list[str]:
        """Obtain and return the listed ops whose names start as in `start`. `tell` gets the fault of a single one."""

    def writable_store(self) -> Path: ...

    def turn(self, name: str) -> AbstractContextManager[Path]: ...

    def retry(self, load: Callable[[], bool]) -> bool:
        """After a failed compile, call `load` again if more patience may get the op. Return whether it did."""

    def say_fix(self, request: OpRequest) -> None:
        """After a failed compile, tell the miss that led to it."""
