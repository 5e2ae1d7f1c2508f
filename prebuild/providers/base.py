"""What the rest of dsprebuild asks about a package that ops come from. Each provider's folder has the answers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ..lazy import NamedTuple, cached_property
from ..model.providers import ProviderKind
from ..node.environment import Environment, lacking

if TYPE_CHECKING:
    from ..accelerators.arch import Arch
    from ..model.document import Document
    from ..model.manifest import Identity, Stack
    from ..model.recipe import Capture, JobCall, Recorded
    from ..model.request import BuildRequest
    from ..versions import Version


class ReferenceCheck(NamedTuple):
    """This says how to load an op and how to run it against a reference."""

    script: Path | None  # Its function `run(op, subject)` yields the name of each check that passes.
    options: dict[str, object]  # These are added to `subject`.


class Collected(NamedTuple):
    """An op that a recorded job has made for itself. One without a file is in the cache, and has served the job."""

    op: str
    file: Path | None = None
    archs: tuple[Arch, ...] = ()
    inputs: tuple[str, ...] = ()  # the files of the provider's package that must be the same on a node


class Provider:
    """One installed package. Only `capture` imports it; the other methods read its files.

    The methods here give the answers of a provider that has nothing to say.
    """

    kind: ClassVar[ProviderKind]
    has_gpu_code: ClassVar[bool] = False  # Some op that it lists needs archs to be built.
    has_binaries: ClassVar[bool] = True  # Its ops are shared libraries, which a check can load.
    recorded_op = ""  # the recorded op that it can build
    job: JobCall | None = None  # the call whose code is to be compiled as its job would; code that we know has none

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.root = environment.roots[self.kind.name]  # the folder that the paths of an op's inputs start from

    @cached_property
    def version(self) -> str:
        return self.environment.version_of(self.kind.name)

    @property
    def stack(self) -> Stack:
        return self.environment.stack(self.kind.name)

    def __str__(self) -> str:
        return f"{self.kind.describe(self.version)}, {self.stack}"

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

    def likely_ops(self, accelerator: str) -> list[str]:
        """Return the ops that most jobs go on to load."""
        return []

    def ops_in_config(self, source: str) -> set[str]:
        """Return the ops that a job with this configuration file loads."""
        return set()

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Yield the cause and the fix of whatever would make jobs pass over our ops."""
        yield from ()

    def why_passed_over(self, *, has_gpu_code: bool) -> str | None:
        """Return why a job with this process's variables would not take a build that fits."""
        return None

    def reports_misses_of(self, op: str) -> bool:
        """Tell whether a node that misses this op leaves a report in the cache."""
        return True

    def record(self, call: Document, folder: Path) -> tuple[Provider, Recorded]:
        """Return a provider that can build the op of a job's call, and that op. It may use the empty `folder`."""
        raise NotImplementedError

    def source_files(self) -> list[str]:
        """Return the files below `root` that any of its ops may have as inputs. Only a recipe tells which one has."""
        return []

    def collect(self, folder: Path) -> Iterator[Collected]:
        """Yield the ops in a recorded job's `collecting_folder`. A file lasts until the next is asked for."""
        raise NotImplementedError

    def files_to_compile(self, inputs: Sequence[str]) -> Sequence[str]:
        """Return the files below `root` that compilers get to see, given those that the recipes name."""
        return inputs

    def capture(self, request: BuildRequest, cuda: Version) -> Capture:
        """Return the recipes of the requested ops and their prerequisites, for a toolkit of version `cuda`."""
        raise NotImplementedError

    def reference_check(self, identity: Identity) -> ReferenceCheck:
        raise NotImplementedError

    def load_as_job(
        self, accelerator: str, ops: Sequence[str], variables: Mapping[str, str]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Load ops in a new process with these variables. Return each loaded op's file, and each other's error."""
        return {}, {}


def provider_in(environment: Environment, kind: ProviderKind) -> Provider:
    if kind.name not in environment.roots:
        raise lacking(environment.python, kind.imported_as)
    provider: Provider = import_module(f".{kind.name}.provider", __package__).PROVIDER(environment)
    return provider
