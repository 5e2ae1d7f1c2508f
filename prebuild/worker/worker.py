"""Taking tasks from the queue, building them, and writing down how each ended."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from ..builder.plan import Failure, Outcome, Refusal
from ..builder.workshop import keys_of_builder
from ..cache.publisher import Publisher
from ..cache.reader import Cache
from ..errors import DsprebuildError, only_our_errors
from ..fleet.matrix import Job
from ..fleet.run import run_jobs
from ..messages import say
from ..misses.claims import (
    ABANDONED,
    DONE,
    FAILED,
    TIMEOUTS_OF_SILENCE,
    Claimant,
    Claims,
    Judge,
    repeating,
)
from ..misses.progress import attempts_at
from ..model.ops import OpChoice
from ..model.request import BuildRequest
from ..settings.values import node_name
from .environments import Environments
from .queue import Queue, Task

_ARRAY_TASKS = 16  # in one job on the cluster
_CLOCK_SKEW_SECONDS = 600


class BuildOptions(NamedTuple):
    """This says how to compile, as `build`'s flags do."""

    toolchain: str = "auto"
    compilers: int | None = None
    sbatch: Mapping[str, str] | None = None  # None to compile here


class Result(NamedTuple):
    task: Task
    error: str = ""
    log: str = ""


class Worker:
    """Workers agree through claims in the cache: one on an op in an environment, and one on each miss of it.

    Two misses of one op may need the same binary, so only the holder of the op's claim builds any of them.
    """

    def __init__(self, environments: Environments, options: BuildOptions, *, only_missed: bool = False) -> None:
        settings = environments.settings
        self.cache = Cache.open(settings)
        _, trusted_keys = keys_of_builder(settings)
        self.queue = Queue(self.cache, environments, trusted_keys, only_missed=only_missed)
        self._unlisted = environments.unlisted
        self._options = options
        self._claimant = Claimant(f"the worker {os.getpid()} on {node_name()}", "", time.time())
        self._patience, self._pause = TIMEOUTS_OF_SILENCE * settings.timeout, settings.timeout / 2
        self._judge = Judge(_CLOCK_SKEW_SECONDS)
        Publisher(self.cache).prepare()

    def drain(self) -> Iterator[Result]:
        """Build until nothing is due. What another worker holds is waited for, since that one may be dead.

        An environment is made only when nothing else can be built, so that installs never hold up the listed ones.
        """
        while self.queue.tasks() or self.queue.unmade:
            # The environments are read once more, so that no build is made in one that has just been upgraded.
            if results := self._work_on(self.queue.tasks(is_stale=True)):
                yield from results
            elif self._unlisted and (unmade := self.queue.unmade):
                with repeating(self._keep_announcing, self._pause), only_our_errors("Check the build folder."):
                    self._unlisted.make(unmade[0])
            else:
                time.sleep(self._pause)
        self._judge = Judge(_CLOCK_SKEW_SECONDS)  # It forgets the claims that it has watched.

    def serve(self) -> Iterator[Result]:
        """Go on for ever. A cache that fails is asked again, and each outage is told once."""
        told = ""
        while True:
            try:
                yield from self.drain()
                told = ""
            except DsprebuildError as error:
                if str(error) != told:
                    say(f"Warning: {error} The worker keeps trying.")
                told = str(error)
            time.sleep(self._pause)

    def _work_on(self, tasks: Sequence[Task]) -> list[Result]:
        ended: dict[str, Result] = {}
        with ExitStack() as claims:
            batch: list[Task] = []
            for task in tasks:
                if self._may_join(batch, task) and claims.enter_context(self._holding(task, ended)):
                    say(f"Building {task}.")
                    batch.append(task)
            if batch:
                with repeating(self._keep_announcing, self._pause):
                    ended.update((result.task.report.key, result) for result in self._build(batch))
        return list(ended.values())

    def _may_join(self, batch: Sequence[Task], task: Task) -> bool:
        """On this machine a missed op is built alone, so that its jobs get it soonest. An array takes many ops."""
        if any((each.report.release, each.report.op) == (task.report.release, task.report.op) for each in batch):
            return False
        if self._options.sbatch is not None:
            return len(batch) < _ARRAY_TASKS
        return not batch or (not batch[0].is_missed and _group_of(batch[0]) == _group_of(task))

    @contextmanager
    def _holding(self, task: Task, ended: Mapping[str, Result]) -> Iterator[bool]:
        """Yield whether the task is ours. At the end its claim says what `ended` does, or that it was abandoned."""
        storage, report = self.cache.storage, task.report
        turns, attempts = Claims(storage, f"{report.op}-{report.release}"), attempts_at(storage, report)
        with ExitStack() as held:
            earlier = turns.history()
            is_taken = bool([claim for claim in earlier if self._judge.is_held(claim)])
            is_ours = (
                not is_taken
                and self._take(held, turns, len(earlier), lambda: None)
                and self.queue.is_due(report)  # Another worker may have finished it just now.
                and self._take(held, attempts, len(attempts.history()), lambda: ended.get(report.key))
            )
            if not is_ours:
                held.close()
            yield is_ours

    def _take(self, held: ExitStack, claims: Claims, earlier: int, result_of: Callable[[], Result | None]) -> bool:
        """Try to take the next claim. It is renewed until `held` closes, and then records the result."""
        if not (claim := claims.take(earlier + 1, self._claimant, self._patience)):
            return False

        def end() -> None:
            result = result_of()
            state = ABANDONED if not result else FAILED if result.error else DONE
            error, log = (result.error, result.log) if result else ("", "")
            claims.write(earlier + 1, claim._replace(state=state, error=error, log=log))

        held.callback(end)
        held.enter_context(claims.beating(earlier + 1, claim))
        return True

    def _keep_announcing(self) -> None:
        with suppress(DsprebuildError):
            self.queue.tasks()

    def _build(self, batch: Sequence[Task]) -> Iterator[Result]:
        groups: dict[tuple[str, BuildRequest], list[Task]] = {}
        for task in batch:
            groups.setdefault(_group_of(task), []).append(task)
        try:
            with only_our_errors("Run the build by hand to see more."):
                outcomes = run_jobs(list(map(self._job, groups.values())), self._options.sbatch, dry_run=False)
        except DsprebuildError as error:
            outcomes = [Outcome(error=error)] * len(groups)
        for tasks, outcome in zip(groups.values(), outcomes):
            yield from (_result_of(task, outcome) for task in tasks)

    def _job(self, tasks: Sequence[Task]) -> Job:
        (_, served, request), options = tasks[0], self._options
        toolchain = request.toolchain if options.toolchain == "auto" else options.toolchain
        request = request._replace(ops=OpChoice.of(*(task.report.op for task in tasks)), toolchain=toolchain)
        return Job("worker", served.provider.environment, request, served.settings, options.compilers)


def _group_of(task: Task) -> tuple[str, BuildRequest]:
    return task.report.release, task.request._replace(ops=OpChoice())


def _result_of(task: Task, outcome: Outcome) -> Result:
    if outcome.error:
        return Result(task, str(outcome.error))
    report, log = task.report, str(outcome.log or "")
    if report.fitting(record.artifact for record in outcome.records):
        return Result(task, "", log)
    problems: list[Failure | Refusal] = [*outcome.failures, *outcome.plan.refusals]
    own = [each for each in problems if each.op == report.op] or problems
    unfit = f"The cache has what this worker builds, and {report.host} did not take it: {report.reason}."
    return Result(task, "\n".join(map(str, own)) or unfit, log)
