"""One row of the tables in docs/reference/performance.md."""

from typing import NamedTuple


class Row(NamedTuple):
    """A measure of ours. Work that has no peer leaves the peer's columns empty."""

    work: str
    peer: str
    ours: str
    theirs: str = ""
    result: str = ""
