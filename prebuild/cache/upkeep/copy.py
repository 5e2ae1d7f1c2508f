"""Copying between any two homes. What the destination has is skipped, so a copy can be repeated."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from ...errors import CorruptError, UntrustedError
from ...model.wheel import Record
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
    for wheel in sorted(set(inventory.hooks).difference(destination.hook_wheels())):
        with _noting(outcome), downloaded(source, wheel) as file:
            publisher.publish_hook(file)
    listed = [each for place in inventory.indexes() for each in index_at(*place).records]
    damaged = _damaged(destination.storage, listed)
    present = {each.artifact.id for each in listed} - damaged
    # What an op loads first goes first, so that a node never finds one without the other.
    for record in sorted(inventory.records, key=lambda record: len(record.artifact.manifest.loads_first)):
        if record.artifact.id in index_at(*place_of(record)).revoked:
            outcome.withheld.append(record)
        elif record.artifact.id in present:
            outcome.present.append(record)
        else:
            with _noting(outcome):
                _copy(source, destination, record, trusted_keys, replace=record.artifact.id in damaged)
                outcome.copied.append(record)
                say(f"Copied {record.artifact}")
    return outcome


def _damaged(storage: Storage, listed: list[Record]) -> set[str]:
    """The ids whose wheel is missing or cut short, as on a disk that was pulled too early."""
    if storage.is_managed or not listed:
        return set()
    sizes = {entry.path: entry.size for entry in storage.files(layout.WHEELS)}
    return {artifact.id for artifact, wheel in listed if sizes.get(layout.wheel(wheel)) != wheel.content.size}


def _copy(source: Cache, destination: Cache, record: Record, keys: Collection[bytes], *, replace: bool) -> None:
    require_trust(record, keys)
    with downloaded(source, record.wheel) as file:
        check_wheel(file, record.artifact)
        if replace:
            destination.storage.delete(layout.wheel(record.wheel))
        Publisher(destination).publish(record, file)


@contextmanager
def _noting(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (CorruptError, UntrustedError) as error:
        outcome.problems.append(str(error))
