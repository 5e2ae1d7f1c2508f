"""Letting a crowd share one slow read, with nobody getting a stale answer."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Batched(Generic[T]):
    """Runs `read(key)` in a thread, one call at a time for each key.

    Those who ask while a call runs share the next one. So every answer was read after it was asked for, and
    a thousand nodes cost the storage a handful of reads.
    """

    def __init__(self, read: Callable[[str], T]) -> None:
        self._read = read
        self._waiting: dict[str, list[asyncio.Future[T]]] = {}
        self._workers: dict[str, asyncio.Task[None]] = {}

    async def __call__(self, key: str = "") -> T:
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key, []).append(answer)
        if key not in self._workers:
            self._workers[key] = asyncio.create_task(self._work(key))
        return await answer

    async def _work(self, key: str) -> None:
        while batch := self._waiting.pop(key, None):
            call = asyncio.get_running_loop().run_in_executor(None, self._read, key)
            await asyncio.wait([call])
            error = call.exception()
            for answer in batch:
                if answer.cancelled():
                    continue
                if error:
                    answer.set_exception(error)
                else:
                    answer.set_result(call.result())
        del self._workers[key]
