"""What both prologs use to fill a store ahead of a job: within a time limit, and remembering that it was done."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Callable, NoReturn

from ..errors import DiskError, DsprebuildError, UnreachableError
from ..load.store import Store
from ..lookups import Lookup, fetch_ops
from ..messages import say, send_to
from ..model.document import fingerprint
from ..node.facts import Node
from ..resolver.resolver import Resolver
from ..resolver.stores import WritableStore
from ..settings import Settings

_REQUEST_SECONDS = 2
_PAUSE_SECONDS = 60
Tell = Callable[[str], None]

_TIDYING_SECONDS = 1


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


def run_limited(work: Callable[[], bool], seconds: float, tell: Tell) -> bool | None:
    """Run `work` in a child, and pass each line that it says to `tell`, its exception included.

    Return what `work` returned, False if it raised, and None if the time ran out. The limit holds even when the work
    is stuck in the kernel, as it is on a dead NFS mount.
    """
    reader, writer = os.pipe()
    if not (child := os.fork()):
        _be_child(work, writer)
    os.close(writer)
    try:
        if _relay(reader, seconds, tell):
            return os.waitpid(child, 0)[1] == 0
        # SIGTERM lets it remove a half-written download. It is never waited for: it may be beyond killing.
        os.kill(child, signal.SIGTERM)
        _relay(reader, _TIDYING_SECONDS, tell)
        os.kill(child, signal.SIGKILL)
        return None
    finally:
        os.close(reader)


def _be_child(work: Callable[[], bool], pipe: int) -> NoReturn:
    send_to(lambda message: os.write(pipe, f"{message}\n".encode(errors="replace")))
    succeeded = False
    try:
        # Slurm waits for whoever holds the script's output.
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        succeeded = work()
    except Exception as error:
        with suppress(OSError):
            say(str(error) if isinstance(error, DsprebuildError) else f"{type(error).__name__}: {error}")
    finally:
        os._exit(not succeeded)


def _relay(pipe: int, seconds: float, tell: Tell) -> bool:
    """Pass the pipe's lines to `tell`, and return whether the pipe was closed within `seconds`."""
    deadline, pending = time.monotonic() + seconds, b""
    while (left := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left)[0]:
        if not (data := os.read(pipe, 2**16)):
            return True
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            tell(line.decode(errors="replace"))
    return False
