"""What a row of the rule table can say."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

# A rule may need one of these in place of another rule.
UNFINISHED_LOAD = "unfinished-load"  # The log shows that an op began to load, and not that it finished.
STALLED_LOAD = "stalled-load"  # The last JIT load began, and then neither it nor the job went on.

# Any one of these rules shows that a build failed.
FAILED_BUILD = ("build-failed", "extension-failed", "step-failed", "ninja-stopped")


class Role(Enum):
    OWN = auto()  # It is an error of dsprebuild's, whose message holds the next step.
    CAUSE = auto()
    SUSPECT = auto()  # It is the cause only when the log holds no better one.
    SYMPTOM = auto()  # It follows from a cause, and is reported in its place when the log lacks the cause.
    ECHO = auto()  # It follows from any failure at all, so it is reported only beside a cause.
    NOISE = auto()  # It looks like a failure and is none, which the report says.
    SIGN = auto()  # It is never reported, and gives context to other rules and to the command.


@dataclass(frozen=True)
class Rule:
    """One row of the table. It refers to other rules by name, or as `name:op` for a hit that names that op."""

    role: Role
    name: str
    messages: tuple[str, ...]  # Any one of them is a hit. `pattern.py` lists the fields that they may hold.
    summary: str = ""  # This and the fix may use a field that every message captures, such as `{header}`.
    fix: str = ""  # This is what cures the failure without dsprebuild.
    foreign_fix: str = ""  # This is the fix if the code that failed is not DeepSpeed's, where that differs.
    is_crash: bool = False  # Code that had loaded failed as it ran, and the message names no library.
    is_last_quoted: bool = False  # The report quotes the last match, and not the first.
    is_fix_for_linux: bool = False  # The fix names tools that Windows does not have.
    needs: tuple[str, ...] = ()  # The rule counts only if one of these rules has a hit.
    unless: tuple[str, ...] = ()  # The rule counts only if none of these rules has a hit.
    hides: tuple[str, ...] = ()  # These rules are not reported, because this one explains the failure better.
    op: str | None = None  # The message implies this op without naming it.
    prebuilding_helps: bool = True


cause = partial(Rule, Role.CAUSE)
suspect = partial(Rule, Role.SUSPECT)
symptom = partial(Rule, Role.SYMPTOM)
echo = partial(Rule, Role.ECHO)
sign = partial(Rule, Role.SIGN)
