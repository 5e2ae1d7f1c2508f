"""Put a time limit on calls that have none of their own, as on a hung mount or to a server that trickles headers.

Such a call can't be interrupted, so a helper thread makes it, and the caller waits for as long as it shows progress.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from ...messages import say

_IDLE_SECONDS = 1  # after which a helper ends by itself
_MAX_STUCK = 256  # helpers, so that a server over a hung mount does not gather threads without end
_QUIET_SECONDS = 5  # before a caller says what it waits for

T = TypeVar("T")


class Silence(Exception):
    """A call showed no progress for too long, and was given up."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer within {seconds:g} s")


class _Abandoned(BaseException):
    """This ends a call that nobody waits for any more. No library takes it for an error to try again after."""


class Watch:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._idle: dict[int, list[_Helper]] = defaultdict(list)  # by process, since a fork copies no thread
        self._stuck: list[_Helper] = []

    def run(self, action: Callable[[], T], what: str, timeouts: float = 1) -> T:
        """Run `action`, and raise Silence if it goes `timeouts` times the timeout without calling `progress`."""
        if _this_thread.call:
            progress(timeouts)
            return action()
        idle, call = self._idle[os.getpid()], _Call(action, timeouts)
        try:
            helper = idle.pop()
        except IndexError:
            self._stuck = [helper for helper in self._stuck if helper.is_alive()]
            if len(self._stuck) >= _MAX_STUCK:
                raise Silence(self._timeout) from None
            try:
                (helper := _Helper(idle)).start()
            except RuntimeError:  # The process is exiting, or may have no more threads.
                return action()
        try:
            helper.calls.put(call)
            self._wait_for(call, what)
        except BaseException:
            self._stuck.append(helper)
            call.abandon()
            helper.calls.put(None)
            helper.join(0.2)
            raise
        idle.append(helper)
        return call.outcome()

    def close(self) -> None:
        with suppress(IndexError):
            while helper := self._idle[os.getpid()].pop():
                helper.calls.put(None)
                helper.join()

    def _wait_for(self, call: _Call[T], what: str) -> None:
        # Silence is added up look by look, not read off the clock, so a suspended job does not wake up to an error.
        look, has_spoken = min(self._timeout / 10, 1), False
        while not call.finished.acquire(timeout=look):
            call.silent_seconds += look
            if call.silent_seconds > (limit := call.timeouts * self._timeout):
                raise Silence(limit)
            if call.silent_seconds > min(self._timeout / 2, _QUIET_SECONDS) and not has_spoken:
                say(f"Waiting for {what}, for at most {limit:g} s.")
                has_spoken = True


def progress(timeouts: float | None = None) -> None:
    """Tell the waiting caller that its call goes on, and how many timeouts the next steps may take, if that changes.

    If the caller has given up, this ends the call. So it comes before each step that must not happen late.
    """
    if call := _this_thread.call:
        if call.is_abandoned:
            raise _Abandoned
        call.silent_seconds = 0
        call.timeouts = timeouts or call.timeouts


def on_abandon(wake: Callable[[], None]) -> None:
    """Give the caller a way to end the step that comes next, if that may go on for ever with no `progress`."""
    if call := _this_thread.call:
        call.wake = wake
        if call.is_abandoned:
            raise _Abandoned


class _Thread(threading.local):
    call: _Call[Any] | None = None  # the one that it is making, if it is a helper


_this_thread = _Thread()


class _Call(Generic[T]):
    def __init__(self, action: Callable[[], T], timeouts: float) -> None:
        self._action = action
        self._errors: list[BaseException] = []
        self.timeouts = timeouts
        self.silent_seconds = 0.0
        self.is_abandoned = False
        self.wake: Callable[[], None] = lambda: None
        self.finished = threading.Lock()
        self.finished.acquire()

    def make(self) -> None:
        try:
            self._result = self._action()
        except BaseException as error:
            self._errors.append(error)
        self.finished.release()

    def abandon(self) -> None:
        self.is_abandoned = True
        self.wake()

    def outcome(self) -> T:
        if self._errors:
            raise self._errors.pop()
        return self._result


class _Helper(threading.Thread):
    """It is a daemon, so that the process can exit while this thread is stuck in the kernel."""

    def __init__(self, idle: list[_Helper]) -> None:
        super().__init__(name="dsprebuild-storage", daemon=True)
        self._idle = idle
        self.calls: SimpleQueue[_Call[Any] | None] = SimpleQueue()

    def run(self) -> None:
        while True:
            try:
                _this_thread.call = self.calls.get(timeout=_IDLE_SECONDS)
            except Empty:
                with suppress(ValueError):  # A caller has just taken this helper.
                    self._idle.remove(self)
                    return
                continue
            if not _this_thread.call:
                return
            _this_thread.call.make()
            _this_thread.call = None
