"""The provider of Triton's C modules. Its GPU kernels need no C compiler, and keep their own cache."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...errors import UsageError
from ...lazy import cached_property
from ...model.document import fingerprint
from ...model.providers import PROVIDERS
from ..base import Provider, ReferenceCheck

if TYPE_CHECKING:
    from ...model.document import Document
    from ...model.manifest import Identity
    from ...model.recipe import Capture, Recorded
    from ...model.request import BuildRequest
    from ...versions import Version

HELPER, HELPER_MODULE = "triton_helper", "cuda_utils"
LAUNCHER_PREFIX, LAUNCHER_MODULE = "triton_launcher_", "__triton_launcher"
_LAUNCHER_FILE = "launcher.c"

# Every release from 2.1 on gives its compiler these. It also links the driver, which `serving.py` opens instead.
_FLAGS = ("-x", "c", "-O3", "-fPIC", "-Wno-psabi")
_LINK_FLAGS = ("-shared", "-Wl,-z,lazy")  # With lazy binding, a host that has no driver can check the import.


class Layout(NamedTuple):
    """A layout names the files of a series of releases, below Triton's folder."""

    helper: str
    headers: str
    builder: str  # the file that chooses the flags


_LAYOUTS = (
    Layout("backends/nvidia/driver.c", "backends/nvidia/include", "runtime/build.py"),  # from 3.0
    Layout("runtime/backends/cuda.c", "third_party/cuda/include", "common/build.py"),  # 2.1 to 2.3
)


class Triton(Provider):
    """To build a recorded launcher, `root` is a folder with its source and a copy of Triton's files for it."""

    kind = PROVIDERS["triton"]

    @cached_property
    def _layout(self) -> Layout | None:
        return next((each for each in _LAYOUTS if os.path.isfile(self.root / each.helper)), None)

    @cached_property
    def _has_own_header(self) -> bool:
        """conda-forge's Triton brings no `cuda.h`, and takes a toolkit's."""
        return os.path.isfile(self.root / self.layout.headers / "cuda.h")

    def finds_usual_header(self, include_folders: Sequence[str]) -> bool:
        """Tell whether a compile with these folders reads the `cuda.h` that prebuilt modules are made with."""
        own = os.path.realpath(self.root / self.layout.headers)
        return not self._has_own_header or all(os.path.realpath(folder) == own for folder in include_folders[:1])

    @property
    def layout(self) -> Layout:
        if not self._layout:
            raise UsageError(
                f"dsprebuild does not find the C module of Triton {self.version}.",
                fix="Use Triton 2.1 or newer, or upgrade dsprebuild.",
            )
        return self._layout

    def require_support(self) -> None:
        assert self.layout

    def available_ops(self, accelerator: str) -> list[str]:
        return [HELPER] if accelerator == "cuda" and self._layout else []

    def default_ops(self, accelerator: str) -> list[str]:
        return self.available_ops(accelerator)

    def helper_source(self) -> str:
        return (self.root / self.layout.helper).read_text()

    def launcher_op(self, source: str) -> str:
        return LAUNCHER_PREFIX + fingerprint([source, self._shared_digests], 32)

    @cached_property
    def _shared_digests(self) -> list[str]:
        return [hashlib.sha256((self.root / file).read_bytes()).hexdigest() for file in self._shared_files]

    @property
    def _shared_files(self) -> tuple[str, ...]:
        header = (f"{self.layout.headers}/cuda.h",) if self._has_own_header else ()
        return *header, self.layout.builder

    def reports_misses_of(self, op: str) -> bool:
        """A job has a launcher for each of its kernels, and those would crowd out all other misses."""
        return op == HELPER

    def record(self, call: Document, folder: Path) -> tuple[Provider, Recorded]:
        from ...model.recipe import Recorded

        for file in ("__init__.py", self.layout.helper, *self._shared_files):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes((self.root / file).read_bytes())
        (folder / _LAUNCHER_FILE).write_text(call["source"], "utf-8")
        copy = Triton(self.environment._replace(roots={self.kind.name: folder}))
        copy.recorded_op = copy.launcher_op(call["source"])
        return copy, Recorded(copy.recorded_op)

    def capture(self, request: BuildRequest, cuda: Version) -> Capture:
        from ...model.recipe import Capture, Recipe
        from ..sources import python_headers, scan

        def recipe(op: str) -> Recipe:
            source = scan(self.root, self.layout.helper if op == HELPER else _LAUNCHER_FILE, [self.layout.headers])
            headers = f"{self.kind.name}/{self.layout.headers}" if self._has_own_header else "cuda/include"
            flags = (*_FLAGS, f"-I{headers}", "-Ipython")
            module = HELPER_MODULE if op == HELPER else LAUNCHER_MODULE
            return Recipe(
                op, module, (self.layout.builder,), sources=(source,), cxx_flags=flags, link_flags=_LINK_FLAGS
            )

        recipes = {op: dict.fromkeys(request.targets, recipe(op)) for op in request.ops.names}
        return Capture(recipes, python_headers(self.environment))  # type: ignore[arg-type]

    def reference_check(self, identity: Identity) -> ReferenceCheck:
        return ReferenceCheck(None, {"run": False, "module": identity.builder, "is_lazy": True})


PROVIDER = Triton
