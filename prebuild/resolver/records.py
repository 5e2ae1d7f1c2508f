"""Choosing a cache's records for an installer: those of some ops, and of the ops that they load first."""

from __future__ import annotations

from collections.abc import Iterable

from ..model.manifest import Artifact
from ..model.ops import in_load_order
from ..model.providers import kind_of
from ..model.selection import OpRequest, fits_environment
from ..model.wheel import Record
from ..node.facts import Node
from .resolver import Miss, Resolver


def records_for(
    resolver: Resolver, accelerator: str, ops: Iterable[str], *, any_hardware: bool = False
) -> tuple[list[Record], list[Miss]]:
    """Return what the resolver's node would take, or every trusted build for its environment, and the misses.

    A pack of another arch's kernels is no miss, since no build could make it fit.
    """
    found: dict[str, list[Record]] = {}
    misses = []

    def prerequisites(op: str) -> list[str]:
        request, index = resolver.request_for(op, accelerator), resolver.index(op)
        listed = resolver.unrevoked(op, index) if any_hardware or kind_of(op).needs_exact_arch else []
        builds = [record for record in listed if _fits_some_hardware(request, resolver.node, record.artifact)]
        found[op] = builds if any_hardware else []
        if not found[op]:
            if not isinstance(answer := resolver.published(request, index), Miss):
                found[op] = [answer]
            elif not builds:
                misses.append(answer)
        return [first for record in found[op] for first in record.artifact.manifest.loads_first]

    return [record for op in in_load_order(ops, prerequisites) for record in found[op]], misses


def _fits_some_hardware(request: OpRequest, node: Node, artifact: Artifact) -> bool:
    is_understood = not artifact.manifest.requirements.unknown
    return is_understood and fits_environment(request, node, artifact.manifest) and not node.distrust(artifact)
