"""What every kind of build works with: the tools, a build folder, the cache and the keys."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..cache.publisher import Publisher, describe_wheel
from ..cache.reader import Cache
from ..errors import BuildError, UsageError
from ..messages import say
from ..model import trust
from ..model.manifest import Artifact, Manifest
from ..model.request import BuildRequest
from ..model.wheel import Record
from ..node.environment import Environment, environment_of
from ..node.facts import Node
from ..resolver.resolver import Resolver
from ..settings import Settings
from ..settings.keys import read_signing_key
from .build_folder import BuildFolder
from .capacity import BYTES_PER_COMPILE, default_jobs
from .dependencies import DependencyFinder
from .toolchain import Toolchain, ToolchainChooser
from .toolchain.conda import Conda


class Workshop:
    def __init__(
        self,
        environment: Environment,
        request: BuildRequest,
        settings: Settings,
        provider: str,
        name: str = "",
        jobs: int | None = None,
    ) -> None:
        """Workshops with different names use different build folders."""
        self.environment, self.request, self.settings = environment, request, settings
        self._jobs = jobs
        self.signing_key, self.trusted_keys = keys_of_builder(settings)
        self.host = Node(environment, self.trusted_keys)
        self.cache = Cache.open(settings)
        self.resolver = Resolver(settings, self.host)  # It also asks the upstream caches, and this node's stores.
        self.folder = BuildFolder(settings.build_dir, environment.stack(provider), name)
        self.chooser = ToolchainChooser(environment, request, conda := Conda(settings))
        self.conda = None if request.toolchain == "system" else conda  # None if nothing may be downloaded

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Work in the build folder. Its objects go if torch changes meanwhile, since they may be for either."""
        with self.folder.occupied():
            self._require_same_torch()
            try:
                yield
            finally:
                if not self._has_same_torch():
                    for file in self.folder.objects.iterdir():
                        file.unlink(missing_ok=True)
                self._require_same_torch()

    def jobs(self, bytes_per_job: int = BYTES_PER_COMPILE) -> int:
        """Return how many compilers to run at once."""
        return self._jobs or default_jobs(bytes_per_job=bytes_per_job)

    def finder(self, toolchain: Toolchain, python_headers: Path) -> DependencyFinder:
        return DependencyFinder(self.environment, toolchain, python_headers, self.conda)

    def signed(self, manifest: Manifest) -> Artifact:
        artifact = Artifact.of(manifest)
        return trust.sign(artifact, self.signing_key) if self.signing_key else artifact

    def publish(self, artifact: Artifact, wheel: Path) -> Record:
        self._require_same_torch()
        Publisher(self.cache).publish(record := Record(artifact, describe_wheel(wheel)), wheel)
        return record

    def _require_same_torch(self) -> None:
        """A build may take hours. After an upgrade, it would be for one torch and bear the name of the other."""
        if not self._has_same_torch():
            cause = f"The torch in {self.environment.torch} has changed since the build was planned."
            raise BuildError(cause, fix="Run the command again.")

    def _has_same_torch(self) -> bool:
        planned, packages = self.environment, {"torch": self.environment.torch}
        suffix = f".cpython-{planned.abi[len('cp') :]}-{planned.machine}-linux-gnu.so"
        with suppress(UsageError):
            now = environment_of(planned.python, planned.prefix, planned.base_prefix, (), suffix, packages, ())
            return now.stack("") == planned.stack("")
        return False


def keys_of_builder(settings: Settings) -> tuple[bytes | None, list[bytes]]:
    """Return the signing key, and the keys that the builder trusts. What none of them signed is built again."""
    signing_key = read_signing_key(settings.signing_key) if settings.signing_key else None
    trusted = settings.read_keys()
    if not signing_key:
        if trusted:
            raise BuildError(
                f"{settings.origins['trusted_keys']} sets trusted_keys and signing_key is not set, so nodes would "
                "refuse what this build makes.",
                fix="Set DSPREBUILD_SIGNING_KEY to a trusted key, or ask its holder to run this command.",
            )
        return None, []
    own = trust.public_key_of(signing_key)
    if trusted and own not in trusted:
        say(
            f"Warning: the signing key {trust.key_id(own)} is not among trusted_keys, so nodes with these "
            "settings will refuse what it signs. Add its .pub file there."
        )
    return signing_key, [*trusted, own]
