"""The rest of dsprebuild asks these questions about the package that ops come from. `providers/` answers them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

if TYPE_CHECKING:
    from ..model.manifest import Identity
    from ..model.recipe import Capture
    from ..model.request import BuildRequest
    from ..model.words import Version
    from .installation import Installation


class ReferenceCheck(NamedTuple):
    """This says how to run an op against a reference, after it has loaded."""

    script: Path  # Its function `run(op, subject)` yields the name of each check that passes.
    options: dict[str, object]  # These are added to `subject`.
    known_defects: Sequence[str] = ()  # An op that has any is labelled with them, and not run.


class Provider(Protocol):
    """A provider stands for one installed package. Only `capture` imports it; the other methods read its files."""

    package: ClassVar[str]  # the name that Python imports, which is also its root's name in recipes
    title: ClassVar[str]  # its name in messages
    root: Path  # the folder that the paths of an op's inputs start from

    def __init__(self, root: Path) -> None: ...

    @property
    def version(self) -> str: ...

    @property
    def chosen_accelerator(self) -> str | None:
        """Return the accelerator that the user has told the package to use."""

    def require_support(self) -> None:
        """Raise a UsageError if this release can't be served."""

    def available_ops(self, accelerator: str) -> list[str]: ...

    def default_ops(self, accelerator: str) -> list[str]:
        """Return the ops that are built when none is named."""

    def unasked_ops(self, accelerator: str) -> list[str]:
        """Return the ops that every job loads, whatever its configuration says."""

    def ops_in_config(self, source: str) -> set[str]:
        """Return the ops that a job with this configuration file loads."""

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Yield the cause and the fix of whatever would make jobs pass over our ops."""

    def capture(self, installation: Installation, request: BuildRequest, cuda: Version) -> Capture:
        """Return the recipes of the requested ops and their prerequisites, for a toolkit of version `cuda`."""

    def reference_check(self, identity: Identity) -> ReferenceCheck: ...

    def load_as_job(
        self, installation: Installation, accelerator: str, ops: Sequence[str], variables: Mapping[str, str]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Load ops in a new process with these variables. Return each loaded op's file, and each other's error."""
