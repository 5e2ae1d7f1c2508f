"""Runs several users of a cache one storage call at a time, in an order that a seed decides, and kills some."""

import threading
from contextlib import suppress
from functools import wraps
from itertools import count

from dsprebuild.cache import layout, marks
from dsprebuild.cache.storage import base
from dsprebuild.cache.storage.directory import DirectoryStorage
from dsprebuild.cache.storage.http import HttpStorage
from dsprebuild.cache.storage.s3 import S3Storage
from dsprebuild.errors import DsprebuildError, UnreachableError
from dsprebuild.model.document import fingerprint

LEASE = 3600  # so long that no mark runs out by itself, however slow the machine is
_MOURNING = 40  # calls after a kill at which the victim's marks run out


class Killed(UnreachableError):
    """Every later call of the victim raises it too, so no handler can tidy up."""


class Actor:
    def __init__(self, name, work, starts_at, dies_after):
        self.name, self.work, self.starts_at, self.calls_left = name, work, starts_at, dies_after
        self.baton, self.is_done, self.died_at, self.error = threading.Semaphore(0), False, None, None


class Scheduler:
    """Only one actor runs at a time, so any thread that calls a storage does so for that one, even a server's."""

    def __init__(self, monkeypatch):
        self.current, self._baton, self._locks = None, threading.Semaphore(0), set()
        self._written, self._owners, numbers = [], {}, count()
        # Marks are read in the order of their names, so random ones would change what a seed does.
        monkeypatch.setattr(marks, "_unique_path", lambda name: layout.pending(f"{name}-{next(numbers):016x}"))
        monkeypatch.setattr(marks, "LEASE_SECONDS", LEASE)
        monkeypatch.setattr(marks, "_WAIT_SECONDS", LEASE)
        monkeypatch.setattr(marks, "pause", lambda seconds: self._step(is_pause=True))
        monkeypatch.setattr(base, "_REQUESTS_AT_ONCE", 1)
        for kind, wrap, names in [
            (DirectoryStorage, self._reading, ["download"]),
            (DirectoryStorage, self._writing, ["create", "write", "delete"]),
            (DirectoryStorage, self._listing, ["files", "paths", "folders"]),
            (DirectoryStorage, self._locking, ["update"]),
            (S3Storage, self._reading, ["_get", "_exists"]),
            (S3Storage, self._writing, ["_put", "delete"]),
            (S3Storage, self._listing, ["files", "folders"]),
            (HttpStorage, self._requesting, ["_with_retries"]),
        ]:
            for name in names:
                monkeypatch.setattr(kind, name, wrap(getattr(kind, name)))

    def run(self, actors, random, after_write):
        """`after_write(actor, path)` may read the storage, which is at rest meanwhile."""
        self.calls, self._written, self._owners, self._locks = 0, [], {}, set()
        threads = [threading.Thread(target=self._act, args=[actor], daemon=True) for actor in actors]
        for thread in threads:
            thread.start()
        try:
            while alive := [actor for actor in actors if not actor.is_done]:
                assert self.calls < 50_000, "they wait for each other"
                actor = random.choice([actor for actor in alive if actor.starts_at <= self.calls] or alive)
                # Long bursts leave the others stalled between two calls for as long as a whole command takes.
                self._has_paused = False
                for _ in range(random.choice([1, 1, 2, 3, 5, 10, 30, 200])):
                    if not (actor.is_done or self._has_paused):
                        self._resume(actor)
                    while self._written:
                        after_write(actor, self._written.pop(0))
        finally:
            for actor in actors:
                actor.calls_left = 0
                while not actor.is_done:
                    self._resume(actor)
            for thread in threads:
                thread.join()
            self.calls += _MOURNING

    def _resume(self, actor):
        self.current, self.calls = actor, self.calls + 1
        actor.baton.release()
        assert self._baton.acquire(timeout=600), f"{actor.name} hangs"
        self.current = None

    def _act(self, actor):
        actor.baton.acquire()
        try:
            actor.work()
        except Exception as error:
            if actor.died_at is None or not isinstance(error, DsprebuildError):
                actor.error = error
        actor.is_done = True
        self._baton.release()

    def _step(self, *, is_pause=False):
        if not (actor := self.current):
            return
        if actor.died_at is None:
            self._has_paused = is_pause
            self._baton.release()
            actor.baton.acquire()
            actor.calls_left -= 1
        if actor.calls_left < 0:
            actor.died_at = actor.died_at or self.calls
            raise Killed(f"{actor.name} was killed.")

    def _reading(self, call):
        def step(*arguments, **options):
            self._step()
            return call(*arguments, **options)

        return wraps(call)(step)

    def _writing(self, call):
        def step(storage, path, *arguments, **options):
            self._step()
            result = call(storage, path, *arguments, **options)
            if result is not False and getattr(result, "name", "STORED") == "STORED":
                self._owners[path] = self.current  # The test's own mark may take the name of a killed actor's.
                self._written += [path] if self.current else []
            return result

        return step

    def _listing(self, call):
        def step(storage, folder):
            self._step()
            actor, self.current = self.current, None  # A listing is one step, even where it calls itself.
            try:
                found = sorted(call(storage, folder))
            finally:
                self.current = actor
            return list(map(self._aged, found)) if folder == layout.PENDING else found

        return step

    def _aged(self, entry):
        with suppress(AttributeError, KeyError, TypeError):
            if self._owners[entry.path].died_at + _MOURNING <= self.calls:
                return entry._replace(modified=entry.modified - 2 * LEASE)
        return entry

    def _locking(self, update):
        """Whoever would block on a directory's lock lets the others run instead."""

        def step(storage, path, derive):
            while (lock := fingerprint(path, 2)) in self._locks:
                self._step(is_pause=True)
            self._locks.add(lock)
            try:
                return update(storage, path, derive)
            finally:
                self._locks.remove(lock)

        return step

    def _requesting(self, with_retries):
        """A client dies with its server, and so makes no second attempt."""

        def step(storage, action):
            return with_retries(storage, lambda: self._once(action))

        return step

    def _once(self, action):
        self._step()
        try:
            return action()
        finally:
            if self.current and self.current.died_at:
                self._step()
