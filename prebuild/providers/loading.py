"""What a provider's patch may ask of the hook.

A provider's folder has a module `patch`, with `applies(name, origin)` and `apply(name, module, get_loader)`.
"""

from __future__ import annotations

from types import ModuleType
from typing import Protocol

from ..model.selection import OpRequest
from ..node.facts import Node

WAY_OUT = "Run `dsprebuild doctor` here. With DSPREBUILD_DISABLE=1, jobs compile their ops as they do without us."


class OpLoader(Protocol):
    node: Node
    may_compile: bool  # A miss does not stop the job.

    def is_available(self, request: OpRequest) -> bool: ...

    def load(self, request: OpRequest, *, is_error_swallowed: bool = False) -> ModuleType | None:
        """Return the op, or None if the package is to compile it. An error that the caller would hide is printed."""


class GetLoader(Protocol):
    def __call__(self, is_loading: bool = False) -> OpLoader | None:
        """Return None where the package is to work as it does without us. A probe is not loading."""
