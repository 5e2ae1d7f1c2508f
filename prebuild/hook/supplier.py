"""What a job does for an op that its node lacks: it fetches the op, and answers a miss as its settings say."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..backports import cache
from ..cache.chain import open_chain
from ..cache.locks import best_effort_lock
from ..errors import DsprebuildError, MissError, UntrustedError
from ..lazy import cached_property
from ..load.loader import Loader
from ..load.store import LocalArtifact
from ..messages import say
from ..model.document import Document
from ..model.selection import Obstacle, OpRequest
from ..providers.loading import RECORDER
from ..providers.recording import Question, ask
from ..resolver.listing import Listing
from ..resolver.resolver import FAULTS_OF_ONE_OP, Miss, Resolver

if TYPE_CHECKING:
    from ..misses.advice import Advice

_PROBE_SECONDS = 2
_TURN_SECONDS = 600


@cache
def _say_waiting() -> None:
    say(f"Waiting for what another process compiles, for at most {_TURN_SECONDS} s each time.")


class CacheSupplier:
    """The `Supplier` of a job. `started` is roughly when its process started."""

    def __init__(self, loader: Loader, started: float) -> None:
        self._settings = loader.settings
        self._resolver = Resolver(loader.settings, loader.node)
        self._provider = loader.provider
        self._listing = Listing(self._resolver)
        self._started = started
        self._is_patient = self._settings.on_miss != "jit" or not self._provider.kind.is_optional
        self._has_waited = False

    def is_listed(self, op: str) -> bool:
        return op in self._listed

    @cached_property
    def _listed(self) -> list[str]:
        with suppress(Exception), closing(open_chain(self._settings._replace(timeout=_PROBE_SECONDS))) as cache:
            return cache.ops(self._provider.stack.key)
        return []

    def obtain(self, request: OpRequest, call: Document | None) -> LocalArtifact:
        with closing(self._resolver):
            if RECORDER in os.environ:
                return self._obtain_recorded(request, call)
            # People edit extensions, and a job may have hundreds of launchers, so a miss that compiles is quick.
            if not self._is_patient and not self._listing.has(request.op) and (call or self._listing.is_silent):
                raise MissError("The cache has no build of it.")
            found = self._resolver.obtain(request)
            return self._answer(found, call) if isinstance(found, Miss) else found

    def obtain_all(
        self, start: OpRequest, since: float, tell: Callable[[OpRequest, DsprebuildError], None]
    ) -> list[str]:
        with closing(Resolver(self._settings, self._resolver.node)) as resolver:  # Any thread may come here.
            # A recording must hear of revocations, or it would leave their kernels out of what it publishes.
            obtain = resolver.fetch if RECORDER in os.environ else resolver.obtain
            ops = [op for op in Listing(resolver).shared(self._provider.stack.key, since) if op.startswith(start.op)]
            for request in (start._replace(op=op) for op in ops):
                try:
                    found = obtain(request)
                except FAULTS_OF_ONE_OP as error:
                    tell(request, error)
                    continue
                for each in found.rejections[:1] if isinstance(found, Miss) else ():
                    kind = UntrustedError if each.obstacle is Obstacle.TRUST else MissError
                    tell(request, kind(f"The cache has {each.artifact}, but {each.reason}."))
        return ops

    def writable_store(self) -> Path:
        return self._resolver.writable_store().root

    @contextmanager
    def turn(self, name: str) -> Iterator[Path]:
        with best_effort_lock(lock := self.writable_store() / name, wait=_TURN_SECONDS, on_wait=_say_waiting):
            yield lock

    def retry(self, load: Callable[[], bool]) -> bool:
        """A job that can't compile waits for a slow cache after all, until that has once been in vain."""
        if not self._listing.is_silent or self._has_waited:
            return False
        self._is_patient = self._has_waited = True
        self._is_patient = load()
        return self._is_patient

    def say_fix(self, request: OpRequest) -> None:
        if RECORDER in os.environ or self._listing.is_silent:
            return
        with suppress(Exception), closing(self._resolver):
            if isinstance(miss := self._resolver.obtain(request), Miss):
                say(str(self._reported(miss).error()))

    def _answer(self, miss: Miss, call: Document | None) -> LocalArtifact:
        """Return the op once it is built, or raise the miss."""
        from ..misses.build import build_once
        from ..misses.wait import wait_for_worker

        advice = self._reported(miss)
        # An unsigned build that only this node has, as after a private `fix`, says nothing about the site's cache.
        is_refused = advice.is_untrusted and any(each.artifact in miss.listed.artifacts for each in miss.rejections[:1])
        if self._settings.on_miss == "wait" and not is_refused:
            return wait_for_worker(self._resolver, miss, advice)
        if self._settings.on_miss != "build" or advice.is_untrusted:
            raise advice.error()
        record = self._question(miss.request, call).command() if call else ()
        return build_once(self._resolver, miss.request, advice, record, self._started)

    def _reported(self, miss: Miss) -> Advice:
        from ..misses.job import advise_job
        from ..misses.reporting import report_miss

        advice = advise_job(self._resolver, miss)
        report_miss(self._resolver, miss, advice)
        return advice

    def _obtain_recorded(self, request: OpRequest, call: Document | None) -> LocalArtifact:
        """Have the recorder build the op for its targets and, if none of them is this host, for this host too."""
        ask(question := self._question(request, call))
        found = self._resolver.obtain(request)
        if isinstance(found, Miss) and (advice := self._reported(found)).is_curable and not advice.is_untrusted:
            [here] = advice.request.targets
            archs = [str(arch) for arch in here.gpus] if self._resolver.node.gpus else []
            ask(question._replace(cpu_level=here.cpu_level, archs=archs))
            found = self._resolver.obtain(request)
        if isinstance(found, Miss):
            raise self._reported(found).error()
        return found

    def _question(self, request: OpRequest, call: Document | None) -> Question:
        return Question(sys.executable, request.op, request.accelerator, call)
