"""One result of the check-up."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from ...backports import removesuffix
from ...errors import DsprebuildError

RUN_FIX = "Run `dsprebuild fix`."


class Level(str, Enum):
    OK = "ok"
    WARNING = "warning"  # Jobs run, but may be slow or fail later.
    PROBLEM = "problem"  # Jobs will fail.


class Finding(NamedTuple):
    topic: str
    level: Level
    text: str
    fix: str = ""
    ops: tuple[str, ...] = ()  # those that `dsprebuild fix` has to be given


def problem(topic: str, error: DsprebuildError) -> Finding:
    return Finding(topic, Level.PROBLEM, removesuffix(error.cause, "."), error.fix)
