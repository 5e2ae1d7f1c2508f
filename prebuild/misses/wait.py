"""`on_miss = wait`: a rank that has reported its miss waits for a worker to build the op."""

from __future__ import annotations

import random
import time
from contextlib import suppress

from ..errors import BuildError, DsprebuildError, UnreachableError
from ..lazy import cached_property
from ..load.store import LocalArtifact
from ..messages import say
from ..model.providers import kind_of
from ..resolver.resolver import Miss, Resolver
from .advice import Advice
from .claims import BUILDING, FAILED, TIMEOUTS_OF_SILENCE, Claim, Judge
from .job import advise_job
from .progress import attempts_at, last_queued, next_attempt, why_passed_over
from .report import MissReport
from .reporting import report_miss, report_of

_LONGEST_PAUSE_SECONDS = 5


def wait_for_worker(resolver: Resolver, miss: Miss, advice: Advice) -> LocalArtifact:
    """Return the op once it is built. If it will not be, raise the miss, with its fix and why the waiting ended."""
    return _Wait(resolver, miss, advice).run()


class _Wait:
    """One rank's wait. A worker counts as alive while it holds a claim or keeps announcing its queue."""

    def __init__(self, resolver: Resolver, miss: Miss, advice: Advice) -> None:
        self._resolver, self._request, self._miss, self._advice = resolver, miss.request, miss, advice
        self._settings, self._cache = resolver.settings, resolver.cache
        self._patience = TIMEOUTS_OF_SILENCE * self._settings.timeout
        self._started = self._heard = self._reported = time.monotonic()
        self._judge = Judge()
        self._signs: object = None
        self._holder = ""

    def run(self) -> LocalArtifact:
        op, limit = self._request.op, self._settings.build_wait
        if not self._settings.report_misses:
            raise self._ending("No worker can learn of this, since report_misses is off.")
        if not self._advice.is_curable or kind_of(op).is_recorded(op):
            raise self._ending("No worker can build this.")
        say(f"No prebuilt {op} fits this node: {self._advice.reason}. Waiting for a worker, for at most {limit:g} s.")
        while (waited := time.monotonic() - self._started) < limit:
            # Thousands of ranks may be asking, so a long build is asked about less often, and over no kept connection.
            time.sleep(random.uniform(0.5, 1) * min(0.2 + waited / 5, _LONGEST_PAUSE_SECONDS, self._patience / 4))
            try:
                if found := self._look():
                    return found
            except UnreachableError:  # A server may restart during a long build.
                if time.monotonic() - self._heard > self._patience:
                    raise
            finally:
                self._resolver.close()
        raise self._ending(f"No worker built it within {limit:g} s, which is DSPREBUILD_BUILD_WAIT.")

    @cached_property
    def _report(self) -> MissReport:
        return report_of(self._resolver, self._miss, self._advice)

    def _look(self) -> LocalArtifact | None:
        resolver, storages = self._resolver, [member.storage for member in self._cache.members]
        report = self._report
        histories, queued = [], []
        for storage in storages:
            with suppress(DsprebuildError):  # The index tells whether a cache answers.
                histories.append(attempts_at(storage, report).history())
                queued.append(last_queued(storage, report))
        # The attempts were read first, so whatever they say is finished is in the index by now.
        index = resolver.index(self._request.op)
        if index != self._miss.listed:
            answer = resolver.published(self._request, index)
            found = answer if isinstance(answer, Miss) else resolver.obtain(self._request)
            if not isinstance(found, Miss):
                return found
            self._miss, self._advice = found, advise_job(resolver, found)
            del self._report
        latest = [history[-1] for history in histories if history]
        is_building = any(claim.state == BUILDING for claim in latest)
        for history in histories:
            if history and history[-1].state == FAILED and not is_building:
                self._stop_for_failure(history)
        self._follow(latest, queued)
        if time.monotonic() - max(self._heard, self._reported) > self._patience / TIMEOUTS_OF_SILENCE:
            if not any(claim.state == FAILED for claim in latest):  # That reason has ended with its pause.
                self._stop_if_passed_over(report)
            self._reported = time.monotonic()
            report_miss(resolver, self._miss, self._advice, is_waiting=True)  # The report may have been lost.
        if (silence := time.monotonic() - self._heard) > self._patience:
            raise self._ending(
                f"No worker for this environment has answered for {silence:.0f} s. Is `dsprebuild worker` "
                "running, and may this user report to the cache?"
            )
        return None

    def _stop_if_passed_over(self, report: MissReport) -> None:
        """Raise with a worker's reason. It is asked after a silence, in which the others saw the report twice."""
        for member in self._cache.members:
            with suppress(UnreachableError):
                if reason := why_passed_over(member.storage, report):
                    raise self._ending(str(reason))

    def _stop_for_failure(self, history: list[Claim]) -> None:
        """Raise a failed build's error while its pause lasts. After that, the worker tries again."""
        claim, pause = history[-1], next_attempt(history) - time.time()
        if pause > 0:
            log = f"\nIts log is {claim.log}." if claim.log else ""
            raise BuildError(
                f"The build of {self._request.op} by {claim.holder} failed:\n{claim.error}{log}\n"
                f"It is tried again in {pause:.0f} s.",
                fix=f"`dsprebuild misses --cache {self._cache}` shows how that ends.",
            )

    def _follow(self, latest: list[Claim], queued: list[float | None]) -> None:
        building = [claim for claim in latest if self._judge.is_held(claim)]
        signs, earlier = (latest, queued), self._signs
        if building or earlier not in (None, signs):
            self._heard = time.monotonic()
        self._signs = signs
        if building and building[0].holder != self._holder:
            self._holder = building[0].holder
            say(f"Waiting for {self._holder} to build {self._request.op}.")

    def _ending(self, why: str) -> DsprebuildError:
        postscript = f"{self._advice.postscript}\non_miss = wait has stopped waiting. {why}"
        return self._advice._replace(postscript=postscript).error()
