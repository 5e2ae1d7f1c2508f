"""Whether a cache has the ops for an environment. A bundle asks that when it is made, and again when it installs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..errors import MissError
from ..misses.advice import Miss
from ..resolver.lookups import records_for, records_for_any_hardware
from ..resolver.resolver import Resolver


def misses_in_cache(
    resolvers: Sequence[Resolver], accelerator: str, ops: Iterable[str], *, any_hardware: bool = False
) -> list[Miss]:
    """What the environment or this node has already does not count, since only the cache travels."""
    misses = []
    for op in ops:
        for resolver in resolvers:
            try:
                if any_hardware:
                    records_for_any_hardware(resolver, accelerator, [op], must_exist=True)
                else:
                    records_for(resolver, accelerator, [op])
            except MissError as error:
                if not error.miss or not error.miss.is_curable:
                    raise
                misses.append(error.miss)
    return misses


def reasons(misses: Iterable[Miss]) -> str:
    """Return a line for each op and reason."""
    return "".join(dict.fromkeys(f"\n  {miss.op}: {miss.reason}" for miss in misses)) + "\n"
