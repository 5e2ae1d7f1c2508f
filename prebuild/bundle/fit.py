"""Whether a cache has the ops for an environment. A bundle asks that when it is made, and again when it installs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..misses.advice import Advice
from ..misses.origin import advise
from ..resolver.records import records_for
from ..resolver.resolver import Resolver


def misses_in_cache(
    resolvers: Sequence[Resolver], accelerator: str, ops: Sequence[str], *, any_hardware: bool = False
) -> list[Advice]:
    """What the environment or this node has already does not count, since only the cache travels."""
    misses = [
        advise(resolver, miss)
        for resolver in resolvers
        for miss in records_for(resolver, accelerator, ops, any_hardware=any_hardware)[1]
    ]
    for miss in misses:
        if miss.is_untrusted or not miss.is_curable:
            raise miss.error()
    return misses


def reasons(misses: Iterable[Advice]) -> str:
    """Return a line for each op and reason."""
    return "".join(dict.fromkeys(f"\n  {miss.op}: {miss.reason}" for miss in misses)) + "\n"
