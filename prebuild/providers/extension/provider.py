"""The provider of extensions. It can list none ahead of time: a recorded call names its own sources."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ...model.providers import PROVIDERS
from ..base import Provider, ReferenceCheck
from .call import MODULE

if TYPE_CHECKING:
    from ...model.document import Document
    from ...model.manifest import Identity
    from ...model.recipe import Capture, Recorded
    from ...model.request import BuildRequest
    from ...versions import Version
    from .extension import Extension


class Extensions(Provider):
    kind = PROVIDERS["extension"]
    job: Extension | None = None

    def record(self, call: Document, folder: Path) -> tuple[Provider, Recorded]:
        from .recipes import read_call

        provider = Extensions(self.environment)
        provider.job, recorded = read_call(call)
        provider.recorded_op = recorded.op
        return provider, recorded

    def capture(self, request: BuildRequest, cuda: Version) -> Capture:
        from .recipes import capture

        assert self.job
        return capture(self.job, self.environment, request)

    def reference_check(self, identity: Identity) -> ReferenceCheck:
        kind, _, rest = identity.builder.partition(" ")
        return ReferenceCheck(None, {"run": False, "module": rest.rpartition(" ")[0] if kind == MODULE else ""})


PROVIDER = Extensions
