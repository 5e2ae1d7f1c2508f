"""Let one of many processes, on any nodes, do a build while the others wait.

Each attempt is a numbered claim, `builds/KEY/NUMBER.json`, and whoever creates the file holds it. The holder
keeps rewriting it, and at last writes how it ended. A waiter that sees no change for a while, by its own
clock, goes on to the next number. At worst two processes build, which publishing is safe against.
"""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import ContextManager, NamedTuple

from ..cache import layout
from ..cache.storage.base import Storage
from ..errors import BuildError, CorruptError, DsprebuildError, ForbiddenError, UnreachableError
from ..formats import fields_of
from ..messages import say
from ..model import document

BUILDING, DONE, FAILED, ABANDONED = "building", "done", "failed", "abandoned"
# A builder counts as dead once it has been silent for as long as a request, with its retries, may take.
TIMEOUTS_OF_SILENCE = 3

_TEXT_FIELDS = ("state", "holder", "token", "job")
_MAX_BYTES = 16_000
_MAX_ERROR_CHARACTERS = 1200  # JSON spells a character with up to 12 bytes
_BEATS_PER_PATIENCE = 10
_MAX_DEATHS = 3
_SUSPICIOUSLY_MANY = 20  # claims
_LATE_SECONDS = 600  # how long a failure holds for processes that were running when it happened
_SAME_JOB_SECONDS = 60  # and for those of its job that had not even started


class Died(Exception):
    """The work was killed from outside, so another attempt may well succeed."""


class Claimant(NamedTuple):
    name: str  # for people: the node and the process
    job: str  # the same for all ranks of one launch; empty if unknown
    started: float


class Claim(NamedTuple):
    state: str
    holder: str = ""
    token: str = ""
    job: str = ""
    patience: float = 0  # seconds of silence after which the holder counts as dead
    time: float = 0  # of the last heartbeat, or of the end
    error: str = ""
    log: str = ""  # the compilers' output, on the holder's machine

    def concerns(self, claimant: Claimant, now: float) -> bool:
        """Tell whether a failure is also that of a process that arrives after it. A later job tries again."""
        age = abs(now - self.time)
        is_same_job = bool(self.job) and self.job == claimant.job
        return (claimant.started < self.time and age < _LATE_SECONDS) or (is_same_job and age < _SAME_JOB_SECONDS)


class Judge:
    """Tells whether a claim's holder lives. It is dead once the claim has not changed for its patience.

    That is measured by our own clock, from our first look. Whoever can't wait that long names a `clock_skew`, which
    is how far the hosts' clocks may differ, and then the claim's own time counts too.
    """

    def __init__(self, clock_skew: float = float("inf")) -> None:
        self._clock_skew = clock_skew
        self._seen: dict[str, tuple[Claim, float]] = {}  # by token, with when each last changed

    def is_held(self, claim: Claim) -> bool:
        if claim.state != BUILDING or time.time() - claim.time > claim.patience + self._clock_skew:
            return False
        if self._seen.get(claim.token, (None,))[0] != claim:
            self._seen[claim.token] = claim, time.monotonic()
        return time.monotonic() - self._seen[claim.token][1] <= claim.patience


class Claims:
    """Read and write the claims on one piece of work."""

    def __init__(self, storage: Storage, key: str) -> None:
        self._storage = storage
        self._key = key

    def history(self) -> list[Claim]:
        """Return the attempts by their time, since `gc` frees the lowest numbers for later ones."""
        claims: list[Claim] = []
        with suppress(ForbiddenError):  # A bucket that may not be listed answers 403 for the first free number.
            while claim := self.read(len(claims) + 1):
                claims.append(claim)
                if len(claims) == _SUSPICIOUSLY_MANY and self.read(0):  # Its server answers for any file.
                    return []
        return sorted(claims, key=lambda claim: claim.time)

    def take(self, number: int, claimant: Claimant, patience: float) -> Claim | None:
        """Return the new claim, or None if that number is another's."""
        if self.read(number):
            return None
        claim = Claim(BUILDING, claimant.name, os.urandom(8).hex(), claimant.job, patience)
        is_new = self._storage.create(self._path(number), _stamped(claim))
        # A repeated request loses against its own first try, and some stores let every racer win.
        stored = self.read(number)
        return claim if (stored.token == claim.token if stored else is_new) else None

    def beating(self, number: int, claim: Claim) -> ContextManager[None]:
        return repeating(lambda: self.write(number, claim), claim.patience / _BEATS_PER_PATIENCE)

    def read(self, number: int) -> Claim | None:
        """Return a claim, or None if its number is free. A damaged one counts as abandoned."""
        path = self._path(number)
        with suppress(CorruptError):
            if (data := self._storage.read(path, _MAX_BYTES)) is None:
                return None
            with document.reading(data, self._storage.describe(path)) as fields:
                state, holder, token, job = (document.printable(fields[name]) for name in _TEXT_FIELDS)
                lines = document.typed(fields["error"], str).splitlines()
                error = "\n".join("".join(filter(str.isprintable, line)) for line in lines)
                patience, log = abs(float(fields["patience"])), document.printable(fields.get("log", ""))
                return Claim(state, holder, token, job, patience, float(fields["time"]), error, log)
        return Claim(ABANDONED)

    def write(self, number: int, claim: Claim) -> None:
        """Rewrite a claim. If that fails the claim goes silent, and another process takes over."""
        with suppress(DsprebuildError):
            self._storage.write(self._path(number), _stamped(claim))

    def _path(self, number: int) -> str:
        return f"{layout.BUILDS}{self._key}/{number}.json"


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` in a thread, after each pause of that length, for as long as the block runs."""

    def repeat() -> None:
        while not stop.wait(seconds):
            action()

    stop, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class Lease:
    def __init__(self, storage: Storage, key: str, claimant: Claimant, *, patience: float) -> None:
        self._storage = storage
        self._claims = Claims(storage, key)
        self._claimant = claimant
        self._patience = patience
        self._has_waited = False

    def once(self, what: str, work: Callable[[], None], is_done: Callable[[], bool], limit: float) -> None:
        """Return when `what` is built, by `work` here or elsewhere. If that fails, all raise its error."""
        with closing(self._storage):
            self._take_turns(what, work, is_done, limit)

    def _take_turns(self, what: str, work: Callable[[], None], is_done: Callable[[], bool], limit: float) -> None:
        deadline = time.monotonic() + limit
        number, deaths = self._latest(deadline), 0
        while not is_done():
            if deaths == _MAX_DEATHS:
                raise BuildError(
                    f"The build of {what} was killed {deaths} times, perhaps for lack of memory.",
                    fix="Run `dsprebuild build` outside the job.",
                )
            mine = self._claims.take(number, self._claimant, self._patience)
            claim = self._hold(number, mine, work) if mine else self._outcome(number, what, deadline)
            if not claim or (claim.state == DONE and time.monotonic() > deadline and not is_done()):
                raise BuildError(
                    f"Waited {limit:g} s for another process to build {what}.",
                    fix="Raise DSPREBUILD_BUILD_WAIT, or run `dsprebuild build` before the job.",
                )
            is_ours = bool(mine) or self._has_waited or claim.concerns(self._claimant, time.time())
            if claim.state == FAILED and is_ours and not is_done():
                raise BuildError(f"The build of {what} by {claim.holder} failed:\n{claim.error}")
            deaths += claim.state == ABANDONED
            number += 1

    def _latest(self, deadline: float) -> int:
        if self._claims.read(1) and self._claims.read(0):  # Nobody ever makes a claim 0.
            raise UnreachableError(
                f"The cache at {self._storage.location} answers for files that it does not have, so ranks cannot "
                "agree on who builds.",
                fix="Have its server answer 404 for a missing file, or run `dsprebuild build` before the job.",
            )
        number = 1
        while self._claims.read(number + 1) and time.monotonic() < deadline:
            number += 1
        return number

    def _hold(self, number: int, claim: Claim, work: Callable[[], None]) -> Claim:
        ended = claim._replace(state=ABANDONED)
        try:
            with suppress(Died), self._claims.beating(number, claim):
                work()
                ended = claim._replace(state=DONE)
        except DsprebuildError as error:
            ended = claim._replace(state=FAILED, error=str(error))
        finally:
            self._claims.write(number, ended)
        return ended

    def _outcome(self, number: int, what: str, deadline: float) -> Claim | None:
        """Return another process's claim once it has ended, or None at the deadline."""
        judge, holder, arrived = Judge(), "", time.monotonic()
        while (now := time.monotonic()) < deadline:
            # A network filesystem may hide a new file for a while.
            claim = self._claims.read(number) or Claim(BUILDING, "another process", patience=self._patience)
            if claim.state != BUILDING:
                return claim
            if claim.holder != holder:
                say(f"Waiting for {claim.holder} to build {what}, for at most {deadline - now:.0f} s.")
                holder, self._has_waited = claim.holder, True
            if not judge.is_held(claim):
                say(f"{claim.holder} has been silent for {claim.patience:g} s, so another takes over.")
                return claim._replace(state=ABANDONED)
            # Thousands of ranks may be asking, so a long build is asked about less often, and none of them holds
            # a connection meanwhile that the builder may need.
            self._storage.close()
            time.sleep(random.uniform(0.5, 1) * min(0.05 + (now - arrived) / 5, 5, claim.patience / 4))
        return None


def _stamped(claim: Claim) -> bytes:
    texts = {"error": claim.error[:_MAX_ERROR_CHARACTERS], **({"log": claim.log} if claim.log else {})}
    return document.dump(**fields_of(claim, (*_TEXT_FIELDS, "patience")), **texts, time=time.time())
