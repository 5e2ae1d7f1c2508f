"""Copying between any two homes. What the destination lists is skipped, so a copy can be repeated."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

from ...errors import CorruptError, UntrustedError
from ...model.wheel import Record
from ..contents import check_wheel
from ..index import OpIndex
from ..publisher import Publisher
from ..reader import Cache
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
        index = index_at(*place_of(record))
        if record.artifact.id not in index.revoked:
            # A server may refuse to revoke what it never had, and then has nothing to withdraw.
            with _noting(outcome) if _lists(index, record) else suppress(CorruptError):
                publisher.revoke(record)
                outcome.revoked.append(record)
    for wheel in sorted(set(inventory.hooks).difference(destination.hook_wheels())):
        with _noting(outcome), downloaded(source, wheel) as file:
            publisher.publish_hook(file)
    # What an op loads first goes first, so that a node never finds one without the other.
    for record in sorted(inventory.records, key=lambda record: len(record.artifact.manifest.loads_first)):
        index = index_at(*place_of(record))
        if record.artifact.id in index.revoked:
            outcome.withheld.append(record)
        elif _lists(index, record):
            outcome.present.append(record)
        else:
            with _noting(outcome):
                _copy(source, publisher, record, trusted_keys)
                outcome.copied.append(record)
                say(f"Copied {record.artifact}")
    return outcome


def _lists(index: OpIndex, record: Record) -> bool:
    return any(artifact.id == record.artifact.id for artifact in index.artifacts)


def _copy(source: Cache, publisher: Publisher, record: Record, trusted_keys: Collection[bytes]) -> None:
    require_trust(record, trusted_keys)
    with downloaded(source, record.wheel) as file:
        check_wheel(file, record.artifact)
        publisher.publish(record, file)


@contextmanager
def _noting(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (CorruptError, UntrustedError) as error:
        outcome.problems.append(str(error))
