"""What a job does about a miss, as the setting `on_miss` says: it fails, builds the op, or waits for a worker."""

from __future__ import annotations

from functools import partial

from ..load.store import LocalArtifact
from ..misses.advice import Miss
from ..misses.build import build_once
from ..misses.wait import wait_for_worker
from ..model.document import Document
from ..model.selection import OpRequest
from ..resolver.resolver import Resolver
from .cure import with_cure
from .recording import question_for


def answer_miss(
    resolver: Resolver, request: OpRequest, call: Document | None, miss: Miss, started: float
) -> LocalArtifact:
    """Return the op once it is built, or raise the miss. `started` is roughly when this process started."""
    on_miss = resolver.settings.on_miss
    if on_miss not in ("build", "wait") or miss.is_untrusted:
        raise with_cure(resolver, miss).error()
    if call:
        miss = miss._replace(request=miss.request._replace(record=question_for(resolver, request, call).command()))
    if on_miss == "wait":
        return wait_for_worker(resolver, request, miss, partial(with_cure, resolver))
    return build_once(resolver, request, miss, started)
