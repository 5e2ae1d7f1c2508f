"""The environments that a worker makes for itself, for versions that nobody listed.

They are in the build folder, under `allowed/`. Each has a folder there, which also takes its objects and logs, and
beside it a note of how its install ended. The note outlives the folder, so no install is repeated to learn the same.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..builder.build_folder import bytes_in, is_building, is_out_of_room, last_used, remove_whole
from ..cache.locks import best_effort_lock
from ..errors import DiskError, DsprebuildError, UsageError, only_our_errors
from ..files import draft_beside, replacing
from ..fleet.described import install_described
from ..installer.programs import INSTALL_SECONDS
from ..machines import HOST
from ..messages import say
from ..misses.report import MissReport, release_of
from ..misses.reporting import sources_of
from ..model import document
from ..model.providers import PROVIDERS
from ..node.facts import Node
from ..node.finding import find_environment
from ..providers.base import Provider, provider_in
from ..settings import Settings
from ..text import size
from .allowed import Allowed, Candidate

_PAUSE_AFTER_FAILURE, _PAUSE_AFTER_DOWNLOAD = 600, 86400  # seconds before the same install is tried again
_MAX_NOTES = 1000
_NAME = "[0-9a-f]" * 20
_NOT_AS_RELEASED = "The worker's index has those versions, but {}. Only a build in the job's own environment can fit."


class Served(NamedTuple):
    """One provider in an environment that the worker builds for."""

    provider: Provider
    settings: Settings


class _Note(NamedTuple):
    """How an install ended: with an environment and its identity, or with a problem."""

    time: float = 0
    pause: float = 0
    problem: str = ""
    python: str = ""
    release: str = ""
    sources: str = ""

    def fits(self, report: MissReport) -> bool:
        return (self.release, self.sources) == (report.release, report.sources)

    def is_due(self, report: MissReport) -> bool:
        """Only a new miss has an install repeated, and one that did not help only after its pause."""
        return self.time + (0 if self.fits(report) else self.pause) <= min(report.last, time.time())


class Unlisted:
    def __init__(self, allowed: Allowed, settings: Settings) -> None:
        self._allowed, self._settings = allowed, settings
        self._root = settings.build_dir / "allowed"
        self._downloads = self._root / "downloads"  # uv's cache, from which environments share their files
        self._served: dict[str, Served] = {}
        try:
            for folder in (self._root, settings.build_dir / "toolchains"):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            fix = "Set DSPREBUILD_BUILD_DIR to a writable folder."
            raise DiskError(f"Cannot make {error.filename}: {error.strerror}.", fix=fix) from None

    def serving(self, report: MissReport) -> Served | None:
        """Return the environment with the report's identity, or None if `make` has to run first, or raise why not."""
        found = self._find(report)
        return found if isinstance(found, Served) else None

    def make(self, report: MissReport) -> None:
        """Try the report's next candidate, and note how that ends. Workers that share the folder take turns."""
        waiting = f"Waiting for another worker's install in {self._root}, for at most {INSTALL_SECONDS} s."
        lock = best_effort_lock(self._root / "lock", wait=INSTALL_SECONDS, on_wait=lambda: say(waiting))
        with lock, suppress(UsageError):
            if isinstance(candidate := self._find(report), Candidate):  # Another worker may have tried it meanwhile.
                folder = self._folder(candidate)
                remove_whole(folder)
                self._make_room()
                if (note := self._install(candidate, folder)).problem:
                    remove_whole(folder)
                with replacing(folder.with_suffix(".json"), draft_beside(folder), 0o644) as stream:
                    stream.write(document.dump(note=note._asdict()))
                self._make_room(spared=folder)
                self._served = {}

    def _find(self, report: MissReport) -> Served | Candidate:
        notes = {candidate: self._note(candidate) for candidate in self._allowed.candidates(report)}
        # Once one has given that torch and that release, no other can come nearer.
        notes = {candidate: note for candidate, note in notes.items() if note.release == report.release} or notes
        for candidate, note in notes.items():
            if note.fits(report) and (served := self._open(note.python, self._folder(candidate))):
                return served
            if note.is_due(report):
                return candidate
        nearest = max(notes.values(), key=lambda note: (note.release, note.pause))
        if nearest.fits(report):
            raise UsageError("This worker has removed that environment, and makes it again at the next miss.")
        if nearest.release == report.release:
            raise UsageError(_NOT_AS_RELEASED.format("the job's DeepSpeed has other sources, as an edited one has"))
        raise UsageError(nearest.problem or _NOT_AS_RELEASED.format("the job's torch is another build, as conda's is"))

    def _open(self, python: str, folder: Path) -> Served | None:
        """Return None for an environment that was removed or is broken."""
        if not os.path.exists(python):
            return None
        if python not in self._served:
            with suppress(UsageError):
                self._served[python] = Served(_provider(python), self._settings._replace(build_dir=folder))
        return self._served.get(python)

    def _install(self, candidate: Candidate, folder: Path) -> _Note:
        settings, limit = self._settings._replace(build_dir=folder), self._allowed.max_size
        try:
            with only_our_errors("Check the build folder."):
                folder.mkdir(parents=True)
                (folder / "toolchains").symlink_to("../../toolchains")
                prefix = install_described(
                    candidate.requirements, candidate.python, HOST, settings, downloads=self._downloads
                )
                provider = _provider(str(prefix))
        except DsprebuildError as error:
            say(f"Warning: could not install {candidate}. {error.cause}")
            if is_out_of_room(error):  # They would leave none for the note, or for any other build.
                remove_whole(self._downloads)
            # The installer's own words may show the index's address, and every reader of the cache gets the reason.
            problem = "This worker could not install those versions from its index, and its log says why."
            return _Note(time.time(), _PAUSE_AFTER_FAILURE, problem)
        if (needed := bytes_in(folder)) > limit:
            problem = f"That environment takes {size(needed)}, and this worker's max_size is {size(limit)}."
            return _Note(time.time(), _PAUSE_AFTER_DOWNLOAD, problem)
        identity = release_of(provider.stack, provider.version), sources_of(provider, Node(provider.environment))
        return _Note(time.time(), _PAUSE_AFTER_DOWNLOAD, "", provider.environment.python, *identity)

    def _make_room(self, spared: Path | None = None) -> None:
        """Remove the downloads, and then the environments that have gone longest without a build, until all fits."""
        for note in sorted(self._root.glob(f"{_NAME}.json"), key=os.path.getmtime)[:-_MAX_NOTES]:
            note.unlink()
        idle = [each for each in self._root.glob(_NAME) if each != spared and not is_building(each)]
        room = self._allowed.max_size - bytes_in(self._settings.build_dir / "toolchains")
        for folder in [self._downloads, *sorted(idle, key=last_used)]:
            if bytes_in(self._root) <= room:
                return
            remove_whole(folder)

    def _folder(self, candidate: Candidate) -> Path:
        return self._root / document.fingerprint([candidate, HOST], 20)

    def _note(self, candidate: Candidate) -> _Note:
        file = self._folder(candidate).with_suffix(".json")
        with suppress(OSError, DsprebuildError), document.reading(file.read_bytes(), file) as fields:
            return _Note(**fields["note"])
        return _Note()


def _provider(python: str) -> Provider:
    return provider_in(find_environment(python), PROVIDERS["deepspeed"])
