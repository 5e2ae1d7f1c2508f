"""Progress and warnings, for people. Any code may say one, and an entry point may choose where they go."""

from __future__ import annotations

import logging
from collections.abc import Callable

# It stands outside logging's tree, so that a training script's own logging settings can't silence it.
_log = logging.Logger("dsprebuild")


def say(message: str) -> None:
    _log.handle(logging.makeLogRecord({"msg": message, "levelno": logging.WARNING}))


def send_to(write: Callable[[str], object] | None) -> None:
    """Hand every later message to `write`. With None they go to standard error, as they do at first."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            assert write
            write(record.getMessage())

    _log.handlers = [Handler()] if write else []
