"""Both prologs use this module to fill a store ahead of a job, and to remember that it was done."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ..errors import DiskError, UnreachableError
from ..load.store import Store
from ..lookups import Lookup, fetch_ops
from ..model.document import fingerprint
from ..node.facts import Node
from ..resolver.resolver import Resolver
from ..resolver.stores import WritableStore
from ..settings import Settings

_REQUEST_SECONDS = 2
_PAUSE_SECONDS = 60


def with_short_timeout(settings: Settings) -> Settings:
    """Shorten the timeout, because a job is waiting and its ranks can still ask the cache for themselves."""
    return settings._replace(timeout=min(settings.timeout, _REQUEST_SECONDS))


def stage(resolver: Resolver, store: WritableStore, accelerator: str, ops: Sequence[str]) -> list[Lookup]:
    """Fetch all that was built for the environment, and note that in the store."""
    lookups = fetch_ops(resolver, accelerator, ops)
    node = resolver.node
    store.keep_note(_topic(node, accelerator), [lookup.op for lookup in lookups], node.environment.key)
    return lookups


def last_staged(node: Node, stores: Sequence[Store], accelerator: str) -> list[str]:
    """Return the ops that `stage` went through, whether they fitted or not."""
    notes = [store.note(_topic(node, accelerator), node.environment.key) or () for store in stores]
    return sorted({op for note in notes for op in note})


def _topic(node: Node, accelerator: str) -> str:
    versions = [node.environment.version_of(provider.name) for provider in node.environment.providers]
    return f"staged-{accelerator}-{fingerprint(versions, 8)}"


@contextmanager
def asking_cache(resolver: Resolver, store: WritableStore, *, insist: bool = False) -> Iterator[None]:
    """When the cache does not answer, this node stops asking for 60 seconds, so later jobs start without waiting.

    `insist` asks all the same, for a job that would otherwise fail.
    """
    topic = f"unreachable-{fingerprint(str(resolver.cache), 8)}"
    note = [] if insist else store.note(topic) or []
    if len(note) == 2 and note[0].isdecimal() and 0 <= time.time() - int(note[0]) < _PAUSE_SECONDS:
        raise UnreachableError(f"Not asking again within {_PAUSE_SECONDS} s. {note[1]}")

    def pause_for(error: UnreachableError) -> None:
        with suppress(DiskError):
            store.keep_note(topic, [str(int(time.time())), str(error)])

    try:
        resolver.cache.exists()
        yield
    except UnreachableError as error:
        pause_for(error)
        raise
    if faults := resolver.cache.faults:  # A chain goes on without a member, but has waited for it just as long.
        pause_for(faults[0])
