"""Copying between any two homes. What the destination has is skipped, so a copy can be repeated."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from ...errors import CorruptError, UntrustedError
from ...model.wheel import Record, Wheel
from .. import layout
from ..contents import check_wheel
from ..publisher import Publisher
from ..reader import Cache
from ..storage.base import Storage
from .inventory import Inventory, place_of
from .verify import downloaded, require_trust


class Outcome(NamedTuple):
    copied: list[Record]
    present: list[Record]  # the destination had them
    withheld: list[Record]  # the destination has revoked them
    revoked: list[Record]  # revocations that were carried over
    problems: list[str]


def copy_cache(
    source: Cache,
    destination: Cache,
    inventory: Inventory,
    trusted_keys: Collection[bytes] = (),
    say: Callable[[str], None] = lambda message: None,
) -> Outcome:
    """Copy what `inventory` names. An artifact that fails a check is reported, and the others still go."""
    publisher, index_at = Publisher(destination), cache(destination.index)
    publisher.prepare()
    outcome = Outcome([], [], [], [], list(inventory.unreadable))
    for record in inventory.revoked:
        if record.artifact.id not in index_at(*place_of(record)).revoked:
            with _noting(outcome):
                publisher.revoke(record)
                outcome.revoked.append(record)
    listed = {each.artifact.id: each.wheel for place in inventory.indexes() for each in index_at(*place).records}
    listed |= {wheel.version: wheel for wheel in destination.hook_wheels()}
    damaged = _damaged(destination.storage, listed)
    for wheel in sorted(inventory.hooks):
        if wheel.version not in listed or wheel.version in damaged:
            with _noting(outcome), downloaded(source, wheel) as file:
                _make_way(destination, listed.get(wheel.version), wheel)
                publisher.publish_hook(file)
    # What an op loads first goes first, so that a node never finds one without the other.
    for record in sorted(inventory.records, key=lambda record: len(record.artifact.manifest.loads_first)):
        artifact = record.artifact
        if artifact.id in index_at(*place_of(record)).revoked:
            outcome.withheld.append(record)
        elif artifact.id in listed and artifact.id not in damaged:
            outcome.present.append(record)
        else:
            with _noting(outcome):
                require_trust(record, trusted_keys)
                with downloaded(source, record.wheel) as file:
                    check_wheel(file, artifact)
                    _make_way(destination, listed.get(artifact.id), record.wheel)
                    publisher.publish(record, file)
                outcome.copied.append(record)
                say(f"Copied {artifact}")
    return outcome


def _damaged(storage: Storage, listed: Mapping[str, Wheel]) -> set[str]:
    """Those whose wheel is missing or cut short, as on a disk that was pulled too early."""
    if storage.is_managed or not listed:
        return set()
    sizes = {entry.path: entry.size for entry in storage.files(layout.WHEELS)}
    return {name for name, wheel in listed.items() if sizes.get(layout.wheel(wheel)) != wheel.content.size}


def _make_way(destination: Cache, damaged: Wheel | None, good: Wheel) -> None:
    if damaged == good:
        destination.storage.delete(layout.wheel(good))
    elif damaged:
        path = destination.storage.describe(layout.wheel(damaged))
        raise CorruptError(f"{path} is damaged, and the source's was packed otherwise. Restore it from a backup.")


@contextmanager
def _noting(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (CorruptError, UntrustedError) as error:
        outcome.problems.append(str(error))
