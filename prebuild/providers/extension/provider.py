"""The provider of extensions. It can list none ahead of time: a recorded call names its own sources."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ..base import Provider, ReferenceCheck
from .call import MODULE, OP_PREFIX

if TYPE_CHECKING:
    from ...model.document import Document
    from ...model.manifest import Identity
    from ...model.recipe import Capture, Recorded
    from ...model.request import BuildRequest
    from ...node.environment import Environment
    from ...versions import Version
    from .extension import Extension


@dataclass(unsafe_hash=True)
class Extensions(Provider):
    package: ClassVar[str] = "extension"
    imported_as: ClassVar[str] = "torch"
    title: ClassVar[str] = "Extensions"
    op_prefix: ClassVar[str] = OP_PREFIX
    extension: Extension | None = field(default=None, compare=False)  # the one to build

    @property
    def job(self) -> Extension | None:
        return self.extension

    def is_recorded(self, op: str) -> bool:
        return True

    def record(self, call: Document, folder: Path) -> tuple[Provider, Recorded]:
        from .recipes import read_call

        extension, recorded = read_call(call)
        return Extensions(self.root, self.machine, extension), recorded

    def capture(self, environment: Environment, request: BuildRequest, cuda: Version) -> Capture:
        from .recipes import capture

        assert self.extension
        return capture(self.extension, environment, request)

    def reference_check(self, identity: Identity) -> ReferenceCheck:
        kind, _, rest = identity.builder.partition(" ")
        return ReferenceCheck(None, {"run": False, "module": rest.rpartition(" ")[0] if kind == MODULE else ""})
