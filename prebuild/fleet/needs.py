"""Which of a cache's artifacts a fleet needs, so that `gc` keeps them."""

from __future__ import annotations

from pathlib import Path

from ..builder.targets import with_newer_gpus
from ..cache.reader import Cache
from ..errors import DsprebuildError
from .file import read_fleet
from .matrix import coverage_of, lay_out


def ids_needed(file: Path, cache: str) -> set[str]:
    """Return what each type of node would load from this cache, also for a job that gets only some of its GPUs."""
    cells, gaps = lay_out(read_fleet(file), cache, may_install=False)
    if gaps:
        gap = gaps[0]
        raise DsprebuildError(
            f"Nothing was removed, since it can't be told what {gap.environment} needs on {gap.node}. {gap.reason}",
            fix=f"Correct that, or take it out of {file}.",
        )
    ids = set()
    for cell in cells:
        for target in with_newer_gpus(cell.request.targets):
            for lookup in coverage_of(cell._replace(request=cell.request._replace(targets=(target,)))):
                if lookup.artifact:
                    ids.add(lookup.artifact.id)
                else:  # This host may just lack a library that the nodes have, so every build of the op stays.
                    key = cell.environment.key_of(lookup.op)
                    index = Cache.open(cell.settings).index(key, lookup.op)
                    ids.update(artifact.id for artifact in index.artifacts)
    return ids
