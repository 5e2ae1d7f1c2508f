"""What a row of the rule table can say."""

from dataclasses import dataclass
from enum import Enum, auto

# For `needs`: the log shows an op that began to load, and not that it ended.
UNFINISHED_LOAD = "unfinished-load"


class Role(Enum):
    OWN = auto()  # an error of dsprebuild's, whose message holds the next step
    CAUSE = auto()
    SUSPECT = auto()  # the cause only when no better one is in the log
    SYMPTOM = auto()  # follows from a cause; stands in for it when the log lacks that part
    ECHO = auto()  # follows from any failure at all, so it is nothing by itself
    SIGN = auto()  # never reported: context for other rules and for the command


@dataclass(frozen=True)
class Rule:
    name: str
    role: Role
    # Any one of these messages is a hit. `pattern.py` has the fields.
    messages: tuple[str, ...]
    # Both sentences may name what a field of every message captured, as in `{header}`.
    summary: str = ""
    fix: str = ""  # without dsprebuild
    # Rules by name, or `name:op` for a hit that names that op.
    needs: tuple[str, ...] = ()  # counts only if one of these has a hit
    unless: tuple[str, ...] = ()  # counts only if none of these has
    hides: tuple[str, ...] = ()  # says better what these say
    op: str | None = None  # for a message that implies the op without naming it
    prebuilding_helps: bool = True
