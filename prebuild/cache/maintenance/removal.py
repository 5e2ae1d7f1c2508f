"""Remove from a cache while others may be at work: first the manifest, then page and index, and last the wheel.

Every function takes its turn first (see `marks.py`), and looks again at what was decided before it had it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from ...backports import removeprefix, removesuffix
from ...errors import DiskError
from .. import layout
from ..indexer import OpIndexer, unlist_stack
from ..marks import Mark, Removing, read_marks
from ..storage.base import Storage
from .inventory import records_named
from .retention import GRACE_SECONDS


def begun_removals(marks: Iterable[Mark]) -> dict[str, str]:
    """Return the manifest of each wheel that a `gc` set out to remove. The removal has begun if that is gone."""
    return {wheel: manifest for mark in marks for wheel, manifest in mark.removes.items() if manifest}


def remove_artifacts(storage: Storage, stack: str, removes: Mapping[str, str], chosen: Mapping[str, float]) -> set[str]:
    """Remove artifacts of one environment, and return the wheels that went. Raises `BusyError`.

    `removes` gives the manifest of each wheel. One that exists is deleted only if it is `chosen` and still has the
    time given there, since otherwise it was published again.
    """
    projects = defaultdict(set)
    for wheel, manifest in removes.items():
        projects[layout.place_of(manifest)[1]].add(layout.page_of(wheel))
    updates = [layout.ops_index(stack), layout.stacks_index(stack)]
    for op, names in sorted(projects.items()):
        updates += [layout.op_index(stack, op), *map(layout.page, sorted(names))]

    with Removing(storage, updates, removes) as turn:
        in_flight = turn.in_flight(GRACE_SECONDS)
        present = {entry.path: entry.modified for entry in storage.files(layout.manifests(stack))}
        for path in sorted(present.keys() & chosen.keys()):
            if present[path] == chosen[path] and layout.id_of(path) not in in_flight:
                turn.keep()
                storage.delete(path)
                del present[path]
        gone = {wheel: layout.id_of(manifest) for wheel, manifest in removes.items() if manifest not in present}
        wheels = {wheel for wheel, name in gone.items() if name not in in_flight}

        def unlist() -> None:
            for op, names in sorted(projects.items()):
                turn.keep()
                OpIndexer(storage, stack, op).unlist(set(gone.values()), sorted(names))
            turn.keep()
            unlist_stack(storage, stack)

        try:
            unlist()
        except DiskError:  # A full disk has no room for the new indexes until the wheels are gone.
            _delete_wheels(storage, wheels, turn)
            unlist()
        else:
            _delete_wheels(storage, wheels, turn)
    return wheels


def remove_orphans(storage: Storage, wheels: Collection[str]) -> set[str]:
    """Remove wheels that had no manifest, unless they have got one since. Return those that went."""
    with Removing(storage, [], dict.fromkeys(wheels, "")) as turn:
        names = set(map(layout.owner_of, wheels))
        found = records_named(storage, names.__contains__, turn.keep)
        kept = {layout.wheel(record.wheel) for record in found.records}
        kept |= begun_removals(read_marks(storage)).keys()  # An index may still list those.
        spared = turn.in_flight(GRACE_SECONDS) | (names if found.unreadable else set())
        spared |= {removesuffix(removeprefix(path, layout.HOOKS), ".json") for path in storage.paths(layout.HOOKS)}
        going = {wheel for wheel in wheels if wheel not in kept and layout.owner_of(wheel) not in spared}
        _delete_wheels(storage, going, turn)
    return going


def _delete_wheels(storage: Storage, wheels: Iterable[str], turn: Removing) -> None:
    for wheel in sorted(wheels):
        for path in (wheel, wheel + layout.METADATA_SUFFIX):
            turn.keep()
            storage.delete(path)
