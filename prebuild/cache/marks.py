"""Those who add to an environment and those who remove from it take turns, by leaving marks in `pending/`.

Each side writes its mark and then looks for the other's, so at least one of two sees the other. Any number may add
at once, and any number may remove at once. One who adds waits, and one who removes gives way. A mark that is not
renewed holds nobody up for longer than `LEASE_SECONDS`, but it stays as the record of what was left unfinished.
"""

from __future__ import annotations

import os
import random
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ..backports import removeprefix, removesuffix
from ..errors import CorruptError, DiskError, NewerFormatError, UnreachableError
from ..messages import say
from ..model import document
from . import layout
from .storage.base import Entry, Storage

LEASE_SECONDS = 60
_WAIT_SECONDS = 600
_ATTEMPTS = 5
_REMOVER = "gc"
T = TypeVar("T")


class Mark(NamedTuple):
    entry: Entry
    updates: frozenset[str] = frozenset()  # derived files
    adds: str = ""
    removes: Mapping[str, str] = {}  # the manifest of each wheel that goes, or "" if it has none

    @property
    def name(self) -> str:
        return _name_of(self.entry)

    @property
    def is_removers(self) -> bool:
        return self.name == _REMOVER


class BusyError(Exception):
    """Somebody is adding where a remover wanted to work."""


def read_marks(storage: Storage) -> list[Mark]:
    return [mark for entry in storage.files(layout.PENDING) if (mark := _read(storage, entry))]


class Turn:
    """A turn is a mark of this process. `keep` must come before each step that counts on having the turn."""

    def __init__(self, storage: Storage, path: str, updates: Collection[str], **fields: object) -> None:
        self._storage = storage
        # Everybody updates the list of environments, but only with the name of their own.
        self._contested = set(updates) - set(layout.in_every_root(layout.STACKS_INDEX))
        self._data = document.dump(updates=list(updates), **fields)
        self._renewed = time.monotonic()
        self._path = path

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not error:  # An error leaves the mark in place, as a kill does.
            self.end()

    def end(self) -> None:
        self._storage.delete(self._path)

    def _renew(self) -> None:
        self._renewed = time.monotonic()
        self._storage.write(self._path, self._data)

    def _look(self) -> dict[Entry, float]:
        """Return the age of every other mark. Our own tells the storage's time, so clocks need not agree."""
        entries = {entry.path: entry for entry in self._storage.files(layout.PENDING)}
        now = entries.pop(self._path).modified if self._path in entries else time.time()
        return {entry: now - entry.modified for entry in entries.values()}

    def _live(self, ages: Mapping[Entry, float], *, removers: bool) -> Iterator[Mark]:
        for entry, age in ages.items():
            is_rival = age < LEASE_SECONDS and (_name_of(entry) == _REMOVER) == removers
            if is_rival and (mark := _read(self._storage, entry)):
                yield mark


class Adding(Turn):
    """While it lasts, nothing is removed from what it `updates`, and neither is the wheel of `name`."""

    def __init__(self, storage: Storage, name: str, updates: Collection[str], **fields: object) -> None:
        super().__init__(storage, layout.pending(name), updates, **fields)
        self._name = name
        # Over HTTP, `verify` can find only the plain name. A second publisher of one artifact needs a mark of its own.
        if not storage.create(self._path, self._data):
            self._path = _unique_path(name)
            self._renew()
        self._wait()

    def keep(self) -> None:
        if time.monotonic() - self._renewed > LEASE_SECONDS / 6:
            self._renew()
            self._wait()

    def _wait(self) -> None:
        started, is_announced = time.monotonic(), False
        while rival := next(filter(self._is_in_the_way, self._live(self._look(), removers=True)), None):
            waited, mark = time.monotonic() - started, self._storage.describe(rival.entry.path)
            if waited > _WAIT_SECONDS:
                raise UnreachableError(
                    f"`dsprebuild gc` has been at work for {_WAIT_SECONDS} s, by its mark {mark}.",
                    fix="Try again when it is done. If none is running, delete that file.",
                )
            if waited > 3 and not is_announced:
                is_announced = True
                say(f"Waiting for `dsprebuild gc` ({mark}). If it was killed, this takes up to {LEASE_SECONDS} s.")
            pause(min(0.02 + waited / 4, 2))
            self._renew()

    def _is_in_the_way(self, mark: Mark) -> bool:
        return bool(mark.updates & self._contested) or self._name in map(layout.owner_of, mark.removes)


class Removing(Turn):
    """While it lasts, nobody adds to what it `updates`, and nobody new publishes a wheel that it `removes`."""

    def __init__(self, storage: Storage, updates: Collection[str], removes: Mapping[str, str]) -> None:
        super().__init__(storage, _unique_path(_REMOVER), updates, removes=removes)
        for attempt in range(_ATTEMPTS):
            self._renew()
            self._ages = self._look()
            if not any(mark.updates & self._contested for mark in self._live(self._ages, removers=False)):
                return
            self.end()
            pause(random.uniform(0.02, 0.05) * 2**attempt)
        raise BusyError

    def in_flight(self, seconds: float) -> set[str]:
        """Return the ids and hook versions of unfinished publishers that began less than `seconds` before this turn."""
        return {_name_of(entry) for entry, age in self._ages.items() if age < seconds}

    def keep(self) -> None:
        if (elapsed := time.monotonic() - self._renewed) > LEASE_SECONDS / 2:
            raise BusyError  # Others may soon take this process for dead. Its mark tells the next one what is left.
        if elapsed > LEASE_SECONDS / 6:
            self._renew()

    def _renew(self) -> None:
        with suppress(DiskError):  # A disk with no room for a mark is what `gc` is there to cure.
            super()._renew()


def pause(seconds: float) -> None:
    time.sleep(seconds)


def _unique_path(name: str) -> str:
    return layout.pending(f"{name}-{os.urandom(8).hex()}")


def _name_of(entry: Entry) -> str:
    return removesuffix(removeprefix(entry.path, layout.PENDING), ".json").partition("-")[0]


def _read(storage: Storage, entry: Entry) -> Mark | None:
    """Return None if the mark has gone meanwhile. One that cannot be parsed still tells its name and its time."""
    with suppress(CorruptError, NewerFormatError):
        if (data := storage.read(entry.path)) is None:
            return None
        with document.reading(data, entry.path) as fields:
            # These paths are read and deleted, so they must be ours.
            manifest = rf"({layout.ROOT_PATTERN}manifests(/\w[\w.+-]*){{3}})?"
            removes = {
                document.matching(wheel, layout.WHEEL_PATTERN): document.matching(path, manifest)
                for wheel, path in fields.get("removes", {}).items()
            }
            adds = document.matching(fields.get("adds", ""), rf"{manifest}|hook/\w[\w.+-]*")
            return Mark(entry, frozenset(document.typed(path, str) for path in fields["updates"]), adds, removes)
    return Mark(entry)
