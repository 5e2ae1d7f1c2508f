"""The rest of dsprebuild asks these questions about the package that ops come from. `providers/` answers them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ..errors import UsageError

if TYPE_CHECKING:
    from ..model.document import Document
    from ..model.job import Job
    from ..model.manifest import Identity
    from ..model.recipe import Capture, Recorded
    from ..model.request import BuildRequest
    from ..node.environment import Environment
    from ..versions import Version


class ReferenceCheck(NamedTuple):
    """This says how to load an op and how to run it against a reference."""

    script: Path | None  # Its function `run(op, subject)` yields the name of each check that passes.
    options: dict[str, object]  # These are added to `subject`.


@dataclass(unsafe_hash=True)
class Provider:
    """A provider stands for one installed package. Only `capture` imports it; the other methods read its files.

    The methods here give the answers of a provider that has nothing to say.
    """

    package: ClassVar[str]  # its name in stored keys, which is also its folder's here and its root's in recipes
    imported_as: ClassVar[str]  # the package that an environment must have
    title: ClassVar[str]  # its name in messages
    # Environments are set up for the primary provider. Its ops differ by accelerator, and a job that misses one
    # follows `on_miss`. The other providers' ops come on top, and follow `on_extension_miss`.
    is_primary: ClassVar[bool] = False
    op_prefix: ClassVar[str] = ""  # Its ops' names start so. The primary provider has all the other names.
    has_gpu_code: ClassVar[bool] = False  # Some op that it lists needs archs to be built.
    root: Path  # the folder that the paths of an op's inputs start from
    machine: str = "x86_64"  # that of its environment

    @property
    def version(self) -> str:
        return ""

    @property
    def chosen_accelerator(self) -> str | None:
        """Return the accelerator that the user has told the package to use."""
        return None

    @property
    def job(self) -> Job | None:
        """The recorded call whose code is to be compiled as its job would. Code that we know has none."""
        return None

    def require_support(self) -> None:
        """Raise a UsageError if this release can't be served."""

    def available_ops(self, accelerator: str) -> list[str]:
        """Return the ops that can be built by their names alone."""
        return []

    def default_ops(self, accelerator: str) -> list[str]:
        """Return the ops that are built when none is named."""
        return []

    def unasked_ops(self, accelerator: str) -> list[str]:
        """Return the ops that every job loads, whatever its configuration says."""
        return []

    def ops_in_config(self, source: str) -> set[str]:
        """Return the ops that a job with this configuration file loads."""
        raise UsageError(
            "A configuration names DeepSpeed's ops, and this environment has no deepspeed.",
            fix="Install deepspeed there, or name your training environment with --python.",
        )

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Yield the cause and the fix of whatever would make jobs pass over our ops."""
        yield from ()

    def why_passed_over(self, *, has_gpu_code: bool) -> str | None:
        """Return why a job with this process's variables would not take a build that fits."""
        return None

    def is_recorded(self, op: str) -> bool:
        """Tell whether only a job's call shows the op's sources. Its name is then a digest of them."""
        return False

    def reports_misses_of(self, op: str) -> bool:
        """Tell whether a node that misses this op leaves a report in the cache."""
        return True

    def record(self, call: Document, folder: Path) -> tuple[Provider, Recorded]:
        """Return a provider that can build the op of a job's call, and that op. It may use the empty `folder`."""
        raise NotImplementedError

    def files_to_compile(self, inputs: Sequence[str]) -> Sequence[str]:
        """Return the files below `root` that compilers get to see, given those that the recipes name."""
        return inputs

    def capture(self, environment: Environment, request: BuildRequest, cuda: Version) -> Capture:
        """Return the recipes of the requested ops and their prerequisites, for a toolkit of version `cuda`."""
        raise NotImplementedError

    def reference_check(self, identity: Identity) -> ReferenceCheck:
        raise NotImplementedError

    def load_as_job(
        self, environment: Environment, accelerator: str, ops: Sequence[str], variables: Mapping[str, str]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Load ops in a new process with these variables. Return each loaded op's file, and each other's error."""
        return {}, {}
