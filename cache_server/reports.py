"""Take the nodes' reports of misses, and list them. Whoever may read the cache may report."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from prometheus_client import Counter
from starlette.exceptions import HTTPException
from starlette.requests import Request

from dsprebuild.cache.reader import Cache
from dsprebuild.cache.storage.directory import make_misses_folder
from dsprebuild.errors import CorruptError, DsprebuildError, ForbiddenError, NewerFormatError
from dsprebuild.misses.inbox import MOST_SERVED, open_inbox
from dsprebuild.misses.progress import Progress, progress_of_all
from dsprebuild.misses.report import MAX_BYTES, MissReport

from .batching import Batched

log = logging.getLogger(__package__)

SHOWN = 100  # misses, on the home page and in the metrics
MISSES_OF_A_CLIENT, MISSES_OF_ALL = 60, 300  # different ones, in a minute
_MOST_TIMES = 1000  # that one report may count for, as a mirror's does
_MOST_HOPS = 4  # Mirrors that name each other would pass a report on for ever.
_WRITE_PAUSE_SECONDS = 0.2
_BODY_SECONDS = 10
_SWEEP_SECONDS = 3600


class Reports:
    """Reports that arrive together are added up, and one thread writes them, so a flood holds up no download."""

    def __init__(
        self, cache: Cache, served: Cache, upstream: Sequence[Cache], trusted_keys: Collection[bytes], counter: Counter
    ) -> None:
        """The reports are kept in `cache`. `served` is what nodes see, which on a mirror is more."""
        self._storage = cache.storage
        self._inbox = open_inbox(cache.storage)
        self._served = served
        self._counter = counter
        self._has_complained = False
        self._trusted_keys = trusted_keys
        self._forwarders = [_Forwarder(each) for each in upstream]
        self._pending: dict[str, MissReport] = {}
        self._minute, self._admitted = 0, defaultdict[str, set[str]](set)
        self._written = self._swept = -float("inf")
        self._write = Batched(self._write_pending)
        self._list: Batched[None, list[MissReport]] = Batched(self._most_wanted)
        self._survey = Batched(self._read_progress)

    async def take(self, request: Request) -> None:
        report = await _report_in(request)
        report = report._replace(times=min(report.times, _MOST_TIMES), last=time.time())
        self._admit(request.client.host if request.client else "", report)
        self._pending[report.key] = report.plus(self._pending.pop(report.key, None))
        self._counter.inc(report.times)
        try:
            await self._write(None)
        except ForbiddenError as error:  # Some sites mean their server's storage to be read-only.
            if not self._has_complained:
                log.warning("Reports of misses are not kept. %s", error)
            self._has_complained = True
            raise HTTPException(403, "This server may not write to its storage, so it keeps no reports.") from None

    async def all(self) -> list[MissReport]:
        return await self._list(None)

    async def progress(self) -> list[Progress]:
        """Return the most wanted."""
        return await self._survey(None)

    def _admit(self, client: str, report: MissReport) -> None:
        if (minute := int(time.monotonic() / 60)) != self._minute:
            self._minute = minute
            self._admitted.clear()
        own, everyones = self._admitted[client], self._admitted["all"]
        for keys, limit in ((own, MISSES_OF_A_CLIENT), (everyones, MISSES_OF_ALL)):
            if report.key not in keys and len(keys) >= limit:
                raise HTTPException(429, "Too many different misses in one minute.", {"Retry-After": "60"})
        if report.key not in everyones:
            log.info("%s missed %s (%s) for %s: %s", client, report.op, report.hardware, report.software, report.reason)
        own.add(report.key)
        everyones.add(report.key)

    def _write_pending(self, _: None) -> None:
        time.sleep(max(self._written + _WRITE_PAUSE_SECONDS - time.monotonic(), 0))
        self._written = time.monotonic()
        reports = [report for key in list(self._pending) if (report := self._pending.pop(key, None))]
        for forwarder in self._forwarders:
            forwarder.pass_on(reports)
        make_misses_folder(self._storage)
        for report in reports:
            self._inbox.add(report)
        if self._written - self._swept > _SWEEP_SECONDS:
            self._swept = self._written
            self._inbox.sweep()

    def _most_wanted(self, _: None) -> list[MissReport]:
        """Clients take only so many. Those that a worker can build come first."""
        return sorted(self._inbox.reports(), key=lambda report: report.is_extension)[:MOST_SERVED]

    def _read_progress(self, _: None) -> list[Progress]:
        return progress_of_all(self._served, self._inbox.reports()[:SHOWN], self._trusted_keys)


class _Forwarder:
    """A mirror passes reports on, since the workers are usually upstream. Nobody waits for that."""

    def __init__(self, upstream: Cache) -> None:
        self._storage = upstream.storage
        self._inbox = open_inbox(upstream.storage)
        self._thread = ThreadPoolExecutor(1)
        self._pending: dict[str, MissReport] = {}

    def pass_on(self, reports: Sequence[MissReport]) -> None:
        for report in reports:
            if report.hops < _MOST_HOPS and len(self._pending) < MISSES_OF_ALL:
                earlier = self._pending.pop(report.key, None)
                self._pending[report.key] = report.plus(earlier)._replace(hops=report.hops + 1)
                if not earlier:
                    self._thread.submit(self._send, report.key)

    def _send(self, key: str) -> None:
        with suppress(DsprebuildError, KeyError):
            self._inbox.add(self._pending.pop(key))


async def _report_in(request: Request) -> MissReport:
    async def read() -> bytes:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_BYTES:
                raise HTTPException(413, f"A report has at most {MAX_BYTES:,} bytes.")
        return body

    # Another site's page can't make a browser send this type.
    if request.headers.get("Content-Type", "").partition(";")[0] != "application/json":
        raise HTTPException(415, "Send the report as application/json.")
    try:
        return MissReport.load(await asyncio.wait_for(read(), _BODY_SECONDS), "The report")
    except asyncio.TimeoutError:
        raise HTTPException(408, f"The report did not arrive within {_BODY_SECONDS} s.") from None
    except (CorruptError, NewerFormatError) as error:
        raise HTTPException(422, error.cause) from None
