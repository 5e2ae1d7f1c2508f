"""This module installs conda-forge packages into folders of our own, once and without root."""

from __future__ import annotations

import asyncio
import fcntl
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from ...cache.locks import best_effort_lock
from ...errors import BuildError
from ...messages import say
from ...settings import Settings
from ...settings.values import shown_channel
from ..build_folder import mark_used, remove_older

COMPLETE = ".dsprebuild-complete"
_SOLVE_SECONDS = 300
_INSTALL_SECONDS = 3600
_DRAFT_SECONDS = 86400  # An older draft was left by a run that was killed.


class Unavailable(BuildError):
    """The packages can't be had from the channel."""


class Conda:
    def __init__(self, settings: Settings) -> None:
        self._root = settings.build_dir / "toolchains"
        self._drafts = self._root / ".drafts"
        self._channel = settings.conda_channel

    def has(self, name: str) -> bool:
        return (self._root / name / COMPLETE).exists()

    def install(
        self,
        name: str,
        *choices: Sequence[str],
        alone: bool = False,
        finish: Callable[[Path], None] = lambda prefix: None,
    ) -> Path:
        """Return the folder `name`, which holds the first choice of packages that the channel has.

        `alone` installs a choice's first package without its dependencies. `finish` runs on a draft of the
        folder, which then appears by rename. So installs that the lock does not keep apart both succeed.
        """
        prefix = self._root / name
        if self.has(name):
            mark_used(prefix)
            return prefix
        self._drafts.mkdir(parents=True, exist_ok=True)
        waiting = f"Waiting for another build to install {name}, for at most {_INSTALL_SECONDS // 60} minutes."
        with best_effort_lock(self._root / f"{name}.lock", wait=_INSTALL_SECONDS, on_wait=lambda: say(waiting)):
            if not self.has(name):
                say(f"Installing {name} from {shown_channel(self._channel)} into {prefix}, once.")
                remove_older(self._drafts, _DRAFT_SECONDS)
                with TemporaryDirectory(dir=self._drafts) as scratch, TemporaryDirectory(
                    dir=_if_it_takes_locks(self._drafts), prefix="dsprebuild-"
                ) as downloads:
                    with suppress(FileNotFoundError):  # 0.1.0 installs in place, and may have been killed.
                        if prefix.exists() and not self.has(name):
                            prefix.rename(Path(scratch, "unfinished"))
                    draft = Path(scratch, "draft")
                    self._install(name, draft, Path(downloads), choices, alone)
                    finish(draft)
                    _put_in_place(draft, prefix)
        return prefix

    def _install(self, name: str, draft: Path, downloads: Path, choices: Sequence[Sequence[str]], alone: bool) -> None:
        import rattler
        from rattler.exceptions import SolverError

        async def install(specs: Sequence[str]) -> None:
            # A compiler needs no driver, so an old one on this host must not rule out a newer CUDA.
            host = [each for each in rattler.VirtualPackage.detect() if each.into_generic().name.normalized != "__cuda"]
            gateway = rattler.Gateway(cache_dir=downloads / "repodata")
            solving = rattler.solve([self._channel], specs, gateway=gateway, virtual_packages=host)
            records = await asyncio.wait_for(solving, _SOLVE_SECONDS)
            wanted = [record for record in records if not alone or record.name.normalized == specs[0].split()[0]]
            installing = rattler.install(
                wanted, draft, downloads / "packages", show_progress=False, alternative_target_prefix=self._root / name
            )
            await asyncio.wait_for(installing, _INSTALL_SECONDS)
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


def _put_in_place(draft: Path, prefix: Path) -> None:
    (draft / COMPLETE).touch()
    try:
        draft.rename(prefix)
    except OSError:
        if not (prefix / COMPLETE).exists():  # Otherwise another run came first, with the same packages.
            raise


def _if_it_takes_locks(folder: Path) -> Path | None:
    """Return `folder` if files in it can be locked, as rattler's downloads must. None means the system's folder."""
    with suppress(OSError), TemporaryFile(dir=folder) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return folder
    return None
