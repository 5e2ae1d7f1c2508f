"""This module installs conda-forge packages into folders of our own, once and without root."""

from __future__ import annotations

import asyncio
import fcntl
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from ...machines import HOST, MACHINES
from ...settings import Settings
from ...settings.values import shown_channel
from ..tool_folders import INSTALL_SECONDS, ToolFolders, Unavailable

_SOLVE_SECONDS = 300


class Conda:
    def __init__(self, settings: Settings, machine: str = HOST) -> None:
        """The packages are those that run on `machine`."""
        self.settings = settings
        self._folders = ToolFolders(settings)
        self._channel = settings.conda_channel
        self._machine = machine

    def for_machine(self, machine: str) -> Conda:
        return Conda(self.settings, machine)

    def has(self, name: str) -> bool:
        return self._folders.has(self._folder_name(name))

    def _folder_name(self, name: str) -> str:
        """Hosts of both types may share a build folder. Build folders hold x86-64's tools under the plain name."""
        return name if self._machine == "x86_64" else f"{name}-on-{self._machine}"

    def install(
        self,
        name: str,
        *choices: Sequence[str],
        alone: bool = False,
        finish: Callable[[Path], None] = lambda prefix: None,
    ) -> Path:
        """Return the folder `name`, which holds the first choice of packages that the channel has.

        `alone` installs a choice's first package without its dependencies. `finish` runs on a draft of the folder.
        """
        name = self._folder_name(name)

        def fill(draft: Path) -> None:
            with TemporaryDirectory(dir=_if_it_takes_locks(self._folders.drafts), prefix="dsprebuild-") as downloads:
                self._install(name, draft, Path(downloads), choices, alone)
            finish(draft)

        return self._folders.once(name, f"{name} from {shown_channel(self._channel)}", fill)

    def _install(self, name: str, draft: Path, downloads: Path, choices: Sequence[Sequence[str]], alone: bool) -> None:
        import rattler
        from rattler.exceptions import SolverError

        async def install(specs: Sequence[str]) -> None:
            # A compiler needs no driver, so an old one on this host must not rule out a newer CUDA.
            host = [each for each in rattler.VirtualPackage.detect() if each.into_generic().name.normalized != "__cuda"]
            if self._machine != HOST:
                host = [each for each in host if each.into_generic().name.normalized != "__archspec"]
            platforms: list[Any] = [MACHINES[self._machine].conda_platform, "noarch"]
            gateway = rattler.Gateway(cache_dir=downloads / "repodata")
            solving = rattler.solve([self._channel], specs, gateway=gateway, platforms=platforms, virtual_packages=host)
            records = await asyncio.wait_for(solving, _SOLVE_SECONDS)
            wanted = [record for record in records if not alone or record.name.normalized == specs[0].split()[0]]
            # The py-rattler for older Pythons lacks this option. The tools that builds use work without it.
            final: dict[str, Any] = {"alternative_target_prefix": self._folders.root / name}
            options = final if sys.version_info >= (3, 10) else {}
            installing = rattler.install(wanted, draft, downloads / "packages", show_progress=False, **options)
            await asyncio.wait_for(installing, INSTALL_SECONDS)
            # A package's licences are not installed with it, and the downloads are about to be removed.
            for licences in downloads.glob("packages/*/info/licenses") if alone else ():
                shutil.copytree(licences, draft / "share/licenses" / wanted[0].name.normalized, dirs_exist_ok=True)

        for specs in choices:
            try:
                return asyncio.run(install(specs))
            except SolverError:
                problem = f"it has no {' with '.join(choices[0])}"
            except Exception as error:  # rattler's errors share no base class.
                problem = re.sub(r"\S+://\S+", "the channel", str(error).partition("\n")[0]) or "it took too long"
                break
        raise Unavailable(
            f"Cannot install {name} from {shown_channel(self._channel)}: {problem}.",
            fix="Set DSPREBUILD_CONDA_CHANNEL to a mirror of conda-forge, or use --toolchain system.",
        )


def _if_it_takes_locks(folder: Path) -> Path | None:
    """Return `folder` if files in it can be locked, as rattler's downloads must. None means the system's folder."""
    with suppress(OSError), TemporaryFile(dir=folder) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return folder
    return None
