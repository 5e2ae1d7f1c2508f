"""Installing conda-forge packages into folders of our own: once, and without root."""

import asyncio
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from ...cache.locks import best_effort_lock
from ...errors import BuildError
from ...settings import Settings
from ...settings.values import shown_channel

_COMPLETE = ".dsprebuild-complete"
_SOLVE_SECONDS = 300
_INSTALL_SECONDS = 3600


class Unavailable(BuildError):
    """The packages can't be had from the channel."""


class Conda:
    def __init__(self, settings: Settings, note: Callable[[str], None]) -> None:
        self._root = settings.build_dir / "toolchains"
        self._channel = settings.conda_channel
        self._note = note

    def install(
        self,
        name: str,
        *choices: Sequence[str],
        alone: bool = False,
        finish: Callable[[Path], None] = lambda prefix: None,
    ) -> Path:
        """The folder `name`, holding the first choice of packages that the channel has.

        `alone` installs a choice's first package without its dependencies. `finish` runs before the folder
        counts as complete.
        """
        prefix = self._root / name
        if (prefix / _COMPLETE).exists():
            return prefix
        self._root.mkdir(parents=True, exist_ok=True)
        waiting = f"Waiting for another build to install {name}."
        with best_effort_lock(self._root / f"{name}.lock", wait=_INSTALL_SECONDS, on_wait=lambda: self._note(waiting)):
            if not (prefix / _COMPLETE).exists():
                self._note(f"Installing {name} from {shown_channel(self._channel)} into {prefix}, once.")
                shutil.rmtree(prefix, ignore_errors=True)
                self._install(name, prefix, choices, alone)
                finish(prefix)
                (prefix / _COMPLETE).touch()
        return prefix

    def _install(self, name: str, prefix: Path, choices: Sequence[Sequence[str]], alone: bool) -> None:
        import rattler
        from rattler.exceptions import SolverError

        async def install(specs: Sequence[str]) -> None:
            gateway = rattler.Gateway(cache_dir=self._root / "repodata")
            solving = rattler.solve(
                [self._channel], specs, gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
            )
            records = await asyncio.wait_for(solving, _SOLVE_SECONDS)
            wanted = [record for record in records if not alone or record.name.normalized == specs[0].split()[0]]
            installing = rattler.install(wanted, prefix, cache_dir=self._root / "packages", show_progress=False)
            await asyncio.wait_for(installing, _INSTALL_SECONDS)

        for specs in choices:
            try:
                return asyncio.run(install(specs))
            except SolverError:
                problem = f"it has no {' with '.join(choices[0])}"
            except Exception as error:  # rattler's errors share no base class
                problem = re.sub(r"\S+://\S+", "the channel", str(error).partition("\n")[0]) or "it took too long"
                break
        raise Unavailable(
            f"Cannot install {name} from {shown_channel(self._channel)}: {problem}. Set "
            "DSPREBUILD_CONDA_CHANNEL to a mirror of conda-forge, or use --toolchain system."
        )
