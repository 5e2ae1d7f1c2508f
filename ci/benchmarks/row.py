"""One row of the tables in docs/reference/performance.md."""

from typing import NamedTuple


class Row(NamedTuple):
    work: str
    peer: str
    target: str
    ours: str
    theirs: str
    result: str
    met: bool
