"""Tell when an artifact was last downloaded. That is the only use that a cache sees, since a warm node asks nobody.

A directory has its files' access times. A server also leaves a note, which works for a bucket and on `noatime` too.
"""

from __future__ import annotations

import re
import time
from contextlib import suppress

from ...errors import DsprebuildError
from ...model import document
from .. import layout
from ..storage.base import Storage
from .inventory import wheel_files

NOTES = "used/"
NOTE_PATTERN = rf"{NOTES}[0-9a-f]{{20}}\.json"
_SECONDS_BETWEEN_NOTES = 24 * 3600


class DownloadNotes:
    """A server notes each wheel that it sends. Only a note's time counts, and it is renewed once a day."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._noted: dict[str, float] = {}

    def is_due(self, wheel_path: str) -> bool:
        return time.time() - self._noted.get(wheel_path, 0) >= _SECONDS_BETWEEN_NOTES

    def note(self, wheel_path: str) -> None:
        """Call it only for a wheel that exists. A cache that the server may not write stays without notes."""
        if self.is_due(wheel_path):
            self._noted[wheel_path] = time.time()
            if re.fullmatch(NOTE_PATTERN, path := f"{NOTES}{layout.owner_of(wheel_path)}.json"):
                with suppress(DsprebuildError):
                    self._storage.write(path, document.dump())


def used_since(storage: Storage, since: float) -> set[str]:
    """Return the ids of the artifacts that may have been downloaded since then. Either sign can lag by a day."""
    since -= _SECONDS_BETWEEN_NOTES
    wheels = wheel_files(storage)
    read = [each.path for each in wheels if each.accessed >= since and re.fullmatch(layout.WHEEL_PATTERN, each.path)]
    noted = [entry.path for entry in storage.files(NOTES) if entry.modified >= since]
    return {*map(layout.owner_of, read), *map(layout.id_of, noted)}
