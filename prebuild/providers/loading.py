"""What a provider's patch may ask of the hook.

A provider's folder has a module `patch`, with `apply(name, module, get_loader)` and `IS_DEFERRED`. A deferred patch
does nothing before the first load, so it is applied without reading any setting. Any other patch also has
`applies(name, origin)`, which tells whether a module of a watched name is really the provider's.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Protocol, TypeVar

from ..errors import DsprebuildError
from ..lazy import NamedTuple
from ..model.document import Document
from ..model.selection import OpRequest
from ..node.facts import Node
from .base import Provider

WAY_OUT = "Run `dsprebuild doctor` here. With DSPREBUILD_DISABLE=1, jobs compile their ops as they do without us."
RECORDER = "DSPREBUILD_RECORDER"  # `build --record` sets this variable for its command.
T = TypeVar("T")


class Unservable(DsprebuildError):
    """No prebuilt binary can stand for this load. The message says why, as a clause."""


class _OwnCompile(threading.local):
    is_running = False  # A provider compiles an op that it missed, so the next one down must not take it for its own.


own_compile = _OwnCompile()


class HeldFile(NamedTuple):
    path: Path
    sha256: str


class Holdings(Protocol):
    """All of a provider's ops on this node, for a patch that searches them."""

    def ops(self) -> list[str]: ...

    def revoked(self) -> list[str]:
        """Return the ops of which this node knows a revocation."""

    def file_of(self, op: str) -> HeldFile | None:
        """Return the op's main file, if this job may load it."""

    def fetch(self, prefix: str, since: float) -> list[str]:
        """Fetch and return the cache's ops whose names start so. A list that the node got after `since` will do."""

    def stores(self) -> list[Path]: ...

    def writable_store(self) -> Path: ...

    def turn(self, name: str) -> AbstractContextManager[Path]:
        """Wait while another process of the node compiles. The lock is the store's file of this name."""


class OpLoader(Protocol):
    provider: Provider
    node: Node
    may_compile: bool  # A miss does not stop the job.

    @property
    def holdings(self) -> Holdings: ...

    def is_available(self, request: OpRequest) -> bool: ...

    def load(self, request: OpRequest, *, is_error_swallowed: bool = False) -> ModuleType | None:
        """Return the op, or None if the package is to compile it. An error that the caller would hide is printed."""

    def serve(
        self, request: OpRequest, open_binary: Callable[[Path], T], stock: Callable[[], T], call: Document | None = None
    ) -> T:
        """Open the op's binary or, if the package is to compile it, call `stock`. `call` is for `Provider.record`."""

    def pass_over(self, name: str, reason: str) -> None:
        """Note that a load is left to the package."""


class GetLoader(Protocol):
    def __call__(self, is_loading: bool = False) -> OpLoader | None:
        """Return None where the package is to work as it does without us. A probe is not loading."""


def import_binary(name: str, binary: Path) -> ModuleType:
    """Python takes the init symbol from the last part of `name`."""
    spec = spec_from_loader(name, ExtensionFileLoader(name, str(binary)))
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
