"""This time limit holds even when the work is stuck in the kernel, as it is on a dead NFS mount."""

from __future__ import annotations

import os
import select
import signal
import time
from contextlib import suppress
from typing import Callable, NoReturn

from ..errors import DsprebuildError
from ..messages import say, send_to

Tell = Callable[[str], None]

_TIDYING_SECONDS = 1


def run_limited(work: Callable[[], bool], seconds: float, tell: Tell) -> bool | None:
    """Run `work` in a child, and pass each line that it says to `tell`, its exception included.

    Returns what `work` returned, False if it raised, and None if the time ran out.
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
