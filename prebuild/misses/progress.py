"""Tell how far the workers have got with a miss. They say so under `builds/`, which only publishers can write."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..cache import layout
from ..cache.reader import Cache
from ..cache.storage.base import Storage
from ..errors import CorruptError, ForbiddenError, NewerFormatError, UsageError
from ..model import document
from ..model.manifest import Artifact
from ..model.ops import OpChoice
from ..model.request import PLACEHOLDER
from ..model.revocation import is_revoked
from ..model.trust import distrust
from .claims import BUILDING, DONE, FAILED, Claim, Claims, Judge
from .report import MissReport

MISSING, BUILT = "missing", "built"  # A miss may also be BUILDING or FAILED.
_FIRST_PAUSE_SECONDS = 60
_MOST_DOUBLINGS = 10
_CLOCK_SKEW_SECONDS = 60
_QUEUE_BYTES = 16_000  # A server takes little more.
_QUEUE_LENGTH = 500
_REASON_LENGTH = 400


class Reason(NamedTuple):
    """Why a worker has passed over a miss."""

    worker: str
    reason: str

    def __str__(self) -> str:
        return f"It was passed over by {self.worker}: {self.reason}"


class Progress(NamedTuple):
    report: MissReport
    artifacts: list[Artifact]  # the builds that the node would take by now
    attempts: list[Claim]  # the workers', the oldest first
    passed_over: Reason | None = None

    @property
    def latest(self) -> Claim | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def state(self) -> str:
        if self.artifacts:
            return BUILT
        if not (latest := self.latest):
            return MISSING
        if Judge(_CLOCK_SKEW_SECONDS).is_held(latest):
            return BUILDING
        return FAILED if latest.state == FAILED else MISSING

    @property
    def failure(self) -> Claim | None:
        return self.latest if self.state == FAILED else None

    @property
    def advice(self) -> str:
        """Return the words that are shown before the command."""
        if self.report.is_extension:
            return "To build it, run this in that environment, with the command that loads the extension"
        return "To build it, run this in that environment"

    @property
    def next_attempt(self) -> float:
        return next_attempt(self.attempts)

    def command(self, cache: str) -> str:
        """Return the command that builds it, for the environment that missed it, or nothing if no build helps."""
        report = self.report
        with suppress(UsageError):
            request = report.build_request()
            if report.is_extension or report.is_first:  # With no op named, `build` takes the whole training set.
                request = request._replace(ops=OpChoice(), record=(PLACEHOLDER,) if report.is_extension else ())
            return request.command(cache) if report.is_curable else ""
        return ""


def next_attempt(attempts: Sequence[Claim]) -> float:
    """Return the time from which a worker may try again. The pause doubles with each failure.

    A killed worker's build starts again at once, and counts as a failure only from the third in a row.
    """
    failures = deaths = 0
    for claim in attempts:
        if claim.state == DONE:
            failures = deaths = 0
        else:
            failures, deaths = failures + (claim.state == FAILED), deaths + (claim.state != FAILED)
    if not attempts or (attempts[-1].state != FAILED and deaths < 3):
        return 0
    doublings = min(failures + max(deaths - 2, 0) - 1, _MOST_DOUBLINGS)
    return attempts[-1].time + _FIRST_PAUSE_SECONDS * (1 << doublings)


def attempts_at(storage: Storage, report: MissReport) -> Claims:
    return Claims(storage, f"{report.op}-{report.key}")


def progress_of(cache: Cache, report: MissReport, trusted_keys: Collection[bytes] = ()) -> Progress:
    """Return a miss's state. A build for another release counts only once a worker has found that it fits."""
    attempts, artifacts = attempts_at(cache.storage, report).history(), []
    is_confirmed = bool(attempts) and attempts[-1].state == DONE
    with suppress(CorruptError, NewerFormatError):
        index = cache.index(report.stack.key, report.op)
        artifacts = [
            each
            for each in report.fitting(index.artifacts)
            if not is_revoked(each, index.barred)
            and (is_confirmed or each.manifest.provenance.version == report.version)
            and not distrust(each, trusted_keys)
        ]
    return Progress(report, artifacts, attempts)


def progress_of_all(
    cache: Cache, reports: Iterable[MissReport], trusted_keys: Collection[bytes] = ()
) -> list[Progress]:
    """Return the state of each miss, with those that are still open first."""

    def look(report: MissReport) -> Progress:
        progress = progress_of(cache, report, trusted_keys)
        reason = why_passed_over(cache.storage, report) if progress.state == MISSING else None
        return progress._replace(passed_over=reason)

    found = cache.storage.for_each(look, reports)
    return sorted(found, key=lambda each: each.state == BUILT)


def announce_queue(storage: Storage, release: str, reports: Sequence[MissReport]) -> None:
    """Tell waiting jobs that a worker lives, and which misses it will get to."""
    storage.write(
        _queue_path(release), document.dump(keys=[each.key for each in reports[:_QUEUE_LENGTH]], time=time.time())
    )


def last_queued(storage: Storage, report: MissReport) -> float | None:
    """Return when a worker last said that it will get to this miss, by that worker's clock."""
    path = _queue_path(report.release)
    with suppress(CorruptError, NewerFormatError, ForbiddenError):
        data = storage.read(path, _QUEUE_BYTES) or b""
        with document.reading(data, path) as fields:
            return float(fields["time"]) if report.key in fields["keys"] else None
    return None


def announce_reasons(storage: Storage, ours: Mapping[str, Reason | None], reported: Collection[str]) -> None:
    """Tell why misses are passed over, by their keys. None stands for one that this worker will build.

    Other workers' reasons stay while their misses are `reported`. The first of those count most if a file is full.
    """
    for path in set(map(_reasons_path, ours)):
        stored = _reasons_in(storage, path)
        latest = {key: ours.get(key, stored.get(key)) for key in reported if _reasons_path(key) == path}
        kept = {key: each._replace(reason=each.reason[:_REASON_LENGTH]) for key, each in latest.items() if each}
        while len(data := document.dump(reasons=kept)) > _QUEUE_BYTES:
            kept.popitem()
        if kept != stored:
            storage.write(path, data)


def why_passed_over(storage: Storage, report: MissReport) -> Reason | None:
    return _reasons_in(storage, _reasons_path(report.key)).get(report.key)


def _reasons_in(storage: Storage, path: str) -> dict[str, Reason]:
    with suppress(CorruptError, NewerFormatError, ForbiddenError):
        data = storage.read(path, _QUEUE_BYTES) or b""
        with document.reading(data, path) as fields:
            return {key: Reason(*map(document.printable, each)) for key, each in fields["reasons"].items()}
    return {}


def _reasons_path(key: str) -> str:
    """Return the file for a miss's reason. There are 16, so that no flood of reports makes the cache grow."""
    return f"{layout.BUILDS}reasons-{key[0]:0>20}/0.json"


def _queue_path(release: str) -> str:
    """Return the file of a release's queue. It is named like a claim, so that servers and `gc` treat it as one."""
    return f"{layout.BUILDS}queue-{release}/0.json"
