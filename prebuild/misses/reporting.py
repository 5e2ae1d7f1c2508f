"""Leaving a report of a miss in the caches. That never fails a job, and never holds it up for more than a second."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from functools import partial

from ..cache.index import OpIndex
from ..cache.locks import best_effort_lock
from ..cache.reader import Cache
from ..errors import DsprebuildError
from ..load.store import Store
from ..messages import say
from ..model.cpu import level_name
from ..node.facts import Node
from ..settings import Settings
from ..settings.values import node_name
from .advice import Miss
from .inbox import open_inbox
from .report import ID_LENGTH, MAX_REJECTED, MissReport

_LIMIT_SECONDS = 0.9
_QUIET_SECONDS = 10  # between two reports of one miss from one node


def report_of(miss: Miss, node: Node, index: OpIndex) -> MissReport:
    provider, accelerator = node.environment.provider, miss.request.accelerator
    releases = {each.manifest.provenance.version for each in index.artifacts}
    is_new_stack = not miss.request.ops.names or bool(releases and provider.version not in releases)
    report = MissReport(
        op=miss.op,
        accelerator=accelerator,
        stack=node.stack,
        version=provider.version,
        cpu=level_name(node.cpu_level),
        gpus=tuple(map(str, node.gpus)) if accelerator == "cuda" else (),
        needs_portable=miss.request.toolchain == "managed",
        is_curable=miss.is_curable,
        is_first=miss.op in provider.default_ops(accelerator)
        and (is_new_stack or miss.op in provider.unasked_ops(accelerator)),
        reason=miss.reason,
        host=node_name(),
        last=time.time(),
    )
    rejected = sorted(
        report.fitting(index.artifacts), key=lambda each: each.manifest.provenance.version != provider.version
    )
    return report._replace(rejected=tuple(each.id[:ID_LENGTH] for each in rejected[:MAX_REJECTED])).tidied()


def send_report(report: MissReport, cache: Cache, store: Store, settings: Settings, spent: float) -> None:
    """One of a node's ranks reports. The others wait for it, as a launcher kills all ranks once one has failed.

    The limit is for all of a process's reports together, and earlier ones have `spent` some of its seconds.
    """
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
        inbox = open_inbox(cache.storage)
        if is_own and "cache" in settings.origins:  # A cache that somebody has named has misses even while it is empty.
            cache.storage.require_made()
            inbox.prepare()
        inbox.add(report)
    except Exception as error:
        if settings.log == "info":
            say(f"The miss of {report.op} was not reported to {cache}. {error}")
