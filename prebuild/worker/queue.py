"""Deciding which of the reported misses to build, and in which order."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..builder.targets import check_request
from ..cache.reader import Cache
from ..errors import CorruptError, NewerFormatError, UsageError
from ..messages import say
from ..misses.claims import DONE
from ..misses.inbox import open_inbox
from ..misses.progress import Reason, announce_queue, announce_reasons, progress_of
from ..misses.report import MissReport
from ..model.request import BuildRequest
from ..settings.values import node_name
from .environments import Environments
from .unlisted import Served

# Reports can name thousands of valid mixes of GPUs, and each build of one would stay in the cache.
MAX_BUILDS_OF_AN_OP = 48
_SWEEP_SECONDS = 60
_NEVER = float("inf")


class Task(NamedTuple):
    report: MissReport
    served: Served
    request: BuildRequest

    @property
    def is_missed(self) -> bool:
        """Tell whether a node reported it. If none did, it is an op that a job would miss next."""
        return self.report.times > 0

    def __str__(self) -> str:
        return f"{self.report.op} ({self.report.hardware}) for {self.served.provider}"


class Queue:
    def __init__(
        self, cache: Cache, environments: Environments, trusted_keys: Collection[bytes], *, only_missed: bool
    ) -> None:
        self._cache = cache
        self._inbox = open_inbox(cache.storage)
        self._environments = environments
        self._trusted_keys = trusted_keys
        self._only_missed = only_missed
        self._swept = -_NEVER
        self._seen: set[MissReport] = set()
        self._skipped_until: dict[MissReport, float] = {}  # A renewed report is a new key here.
        self.passed_over: dict[str, tuple[MissReport, str]] = {}  # with the reasons, by the reports' keys
        self.unmade: list[MissReport] = []  # those that are due, and whose environment is yet to be made

    def tasks(self, *, is_stale: bool = False) -> list[Task]:
        """Return what is due, the most wanted first, and tell the jobs that wait what becomes of their misses."""
        if time.monotonic() - self._swept > _SWEEP_SECONDS:
            self._inbox.sweep()
            self._swept = time.monotonic()
        reports = self._inbox.reports()
        self._environments.refresh(is_stale=is_stale or not self._seen.issuperset(reports))
        self._seen, wanted = set(reports), {report.key: report for report in reports}
        for report in reports:
            if report.is_first and not self._only_missed:
                for each in _missed_next(report, self._environments):
                    wanted.setdefault(each.key, each)
        self._skipped_until = {
            report: self._skipped_until[report] for report in wanted.values() if report in self._skipped_until
        }
        self.passed_over = {key: each for key, each in self.passed_over.items() if key in wanted}
        due = [each for each in map(self._task, wanted.values()) if each]
        self._announce([each.report if isinstance(each, Task) else each for each in due], wanted)
        self.unmade = [each for each in due if not isinstance(each, Task)]
        return [each for each in due if isinstance(each, Task)]

    def is_due(self, report: MissReport) -> bool:
        """Tell whether to build it now.

        If it was built after its last report, and `gc` or `revoke` has removed that build, it needs a new report.
        """
        if time.time() < self._skipped_until.get(report, 0):
            return False
        progress = progress_of(self._cache, report, self._trusted_keys)
        latest = progress.latest
        if progress.artifacts or (latest and latest.state == DONE and latest.time > report.last):
            self._skipped_until[report] = _NEVER
            return False
        if latest and (pause := progress.next_attempt - time.time()) > 0:
            self._skipped_until[report] = progress.next_attempt
            self._pass_over(report, f"Its last build failed, and the next is due in {pause:.0f} s.")
            return False
        return True

    def _task(self, report: MissReport) -> Task | MissReport | None:
        """Return the report itself if it is due and has no environment yet."""
        if not self.is_due(report):
            return None
        try:
            task = _checked(report, self._environments)
            self._require_room(report)
        except (UsageError, CorruptError, NewerFormatError) as error:
            self._skipped_until[report] = time.time() + _SWEEP_SECONDS
            self._pass_over(report, error.cause)
            return None
        self.passed_over.pop(report.key, None)
        return task or report

    def _require_room(self, report: MissReport) -> None:
        builds = self._cache.index(report.stack.key, report.op).artifacts
        if sum(each.manifest.provenance.version == report.version for each in builds) >= MAX_BUILDS_OF_AN_OP:
            raise UsageError(f"The cache has {MAX_BUILDS_OF_AN_OP} builds of it, and workers add no more.")

    def _pass_over(self, report: MissReport, reason: str) -> None:
        if report.times:
            if report.key not in self.passed_over:
                say(f"Passing over {report.op} ({report.hardware}) for {report.software}. {reason}")
            self.passed_over[report.key] = report, reason

    def _announce(self, due: Sequence[MissReport], wanted: Collection[str]) -> None:
        storage, worker = self._cache.storage, f"the worker on {node_name()}"
        for release in {report.release for report in due}:
            announce_queue(storage, release, [report for report in due if report.release == release])
        reasons = {key: Reason(worker, reason) for key, (_, reason) in self.passed_over.items()}
        announce_reasons(storage, {**reasons, **dict.fromkeys(report.key for report in due)}, wanted)


def _checked(report: MissReport, environments: Environments) -> Task | None:
    """Return a report's task, or None if its environment is yet to be made.

    A report only chooses among the environments that the admin allows, their ops, and the hardware in our tables.
    """
    if report.is_extension:
        raise UsageError("It is an extension, which only `dsprebuild build --record` builds.")
    if not report.is_curable:
        raise UsageError("Its node says that no build would help.")
    request = report.build_request()
    if not (served := environments.serving(report)):
        return None
    check_request(served.provider.environment, request)
    if report.op not in served.provider.available_ops(request.accelerator):
        raise UsageError(f"That environment has no such op on the {request.accelerator} accelerator.")
    return Task(report, served, request)


def _missed_next(report: MissReport, environments: Environments) -> Iterator[MissReport]:
    """Yield the rest of the default set. Each further miss would cost the job another wait in the cluster's queue."""
    try:
        task = _checked(report, environments)
        ops = task.served.provider.default_ops(task.request.accelerator) if task else []
    except UsageError:
        return
    for op in ops if report.op in ops else ():
        yield report._replace(op=op, times=0, rejected=())
