"""Leaving a report of a miss in the caches. That never fails a job, and never holds it up for more than a second."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from functools import partial

from ..accelerators import has_gpus
from ..cache.locks import best_effort_lock
from ..cache.reader import Cache
from ..cache.storage.directory import make_misses_folder
from ..errors import DsprebuildError
from ..messages import say
from ..model.cpu import level_name
from ..model.document import fingerprint
from ..model.selection import Obstacle
from ..node.facts import Node
from ..providers.base import Provider
from ..providers.catalog import provider_of
from ..resolver.resolver import Miss, Resolver
from ..settings import Settings
from ..settings.values import node_name
from .advice import Advice
from .inbox import open_inbox
from .report import ID_LENGTH, MAX_REJECTED, MissReport

_LIMIT_SECONDS = 0.9
_QUIET_SECONDS = 10  # between two reports of one miss from one node


def report_miss(resolver: Resolver, miss: Miss, advice: Advice, *, is_waiting: bool = False) -> None:
    """Report the miss if the settings and its provider want that. No fault in doing so reaches the job."""
    started, spent = time.monotonic(), 0 if is_waiting else resolver.reporting_seconds
    with suppress(Exception):
        provider = provider_of(resolver.environment, advice.op)
        if resolver.settings.report_misses and provider.reports_misses_of(advice.op):
            _send_report(report_of(resolver, miss, advice), resolver, spent)
    if not is_waiting:  # A rank that waits for a worker loses no time by reporting.
        resolver.reporting_seconds += time.monotonic() - started


def report_of(resolver: Resolver, miss: Miss, advice: Advice) -> MissReport:
    op, accelerator, index, node = advice.op, miss.request.accelerator, miss.listed, resolver.node
    provider = provider_of(resolver.environment, op)
    releases = {each.manifest.provenance.version for each in index.artifacts}
    is_new_stack = advice.is_first or bool(releases and provider.version not in releases)
    nearest = miss.rejections[0].obstacle if miss.rejections else None
    names_own_files = provider.kind.is_recorded(op) and nearest is Obstacle.INPUTS  # Every reader sees the report.
    report = MissReport(
        op=op,
        accelerator=accelerator,
        stack=provider.stack,
        version=provider.version,
        cpu=level_name(node.cpu_level),
        gpus=tuple(map(str, node.gpus)) if has_gpus(accelerator) else (),
        needs_portable=advice.request.toolchain == "managed",
        is_curable=advice.is_curable,
        is_first=op in provider.default_ops(accelerator) and (is_new_stack or op in provider.unasked_ops(accelerator)),
        reason="the nearest build is of other files than the job has" if names_own_files else advice.reason,
        host=node_name(),
        last=time.time(),
        sources=sources_of(provider, node),
    )
    rejected = sorted(
        report.fitting(index.artifacts), key=lambda each: each.manifest.provenance.version != provider.version
    )
    return report._replace(rejected=tuple(each.id[:ID_LENGTH] for each in rejected[:MAX_REJECTED])).tidied()


def sources_of(provider: Provider, node: Node) -> str:
    """Return one digest of all the files that a provider's ops may be built from, or nothing if it lists none."""
    digests = {path: node.digest(provider.kind.name, path) for path in provider.source_files()}
    return fingerprint(digests) if digests else ""


def _send_report(report: MissReport, resolver: Resolver, spent: float) -> None:
    """Have one of a node's ranks report. The others wait for it, as a launcher kills all once one has failed.

    The limit is for all of a process's reports together, and earlier ones have `spent` some of its seconds.
    """
    cache, store, settings = resolver.cache, resolver.writable_store(), resolver.settings
    limit, place = max(_LIMIT_SECONDS - spent, 0), (report.stack.key, report.op)
    deadline = time.monotonic() + limit
    with best_effort_lock(store.folder(*place, ".reporting.lock"), wait=limit) as is_our_turn:
        now, topic = int(time.time()), [report.key, str(cache)]
        *noted, when = store.note("reported", *place) or [""]
        if not is_our_turn or (noted == topic and when.isdecimal() and 0 <= now - int(when) < _QUIET_SECONDS):
            return

        def note() -> None:  # The store's disk may be as slow as a cache, or full.
            with suppress(DsprebuildError):
                store.keep_note("reported", [*topic, str(now)], *place)

        sends = [partial(_send, report, member, member is cache.members[0], settings) for member in cache.members]
        writers = [threading.Thread(target=send, daemon=True) for send in sends]
        writers.append(threading.Thread(target=note, daemon=True))
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join(max(deadline - time.monotonic(), 0))


def _send(report: MissReport, cache: Cache, is_own: bool, settings: Settings) -> None:
    try:
        if is_own and "cache" in settings.origins:  # A cache that somebody has named has misses even while it is empty.
            cache.storage.require_made()
            make_misses_folder(cache.storage)
        open_inbox(cache.storage).add(report)
    except Exception as error:
        if settings.log == "info":
            say(f"The miss of {report.op} was not reported to {cache}. {error}")
