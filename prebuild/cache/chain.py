"""Read several caches as one: the `cache` setting, and then each of `upstream`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import TypeVar

from ..errors import CorruptError, DsprebuildError, UnreachableError
from ..messages import say
from ..model import document
from ..model.wheel import Wheel
from ..settings import Settings
from .index import OpIndex
from .reader import Cache
from .storage import open_storage

T = TypeVar("T")


def open_chain(settings: Settings) -> Cache:
    """Open all the caches that a node reads. Without trusted keys, it runs whatever their writers put there."""
    first = Cache(open_storage(settings), must_be_closed=not settings.trusted_keys)
    upstream = [open_upstream(settings, each) for each in dict.fromkeys(settings.upstream) if each != settings.cache]
    return Chain([first, *upstream]) if upstream else first


def open_upstream(settings: Settings, location: str) -> Cache:
    """`token` belongs to the first cache alone, and may be one that publishes."""
    storage = open_storage(settings._replace(cache=location, upstream=(location,), token=None))
    return Cache(storage, must_be_closed=not settings.trusted_keys)


class Chain(Cache):
    """A chain has the name and the storage of its first member, which is where builds are published.

    Every member is asked, since any of them may have revoked what another lists. One that does not answer is passed
    over until the chain is closed.
    """

    def __init__(self, members: Sequence[Cache]) -> None:
        super().__init__(members[0].storage)
        self._members = list(members)
        self._faults: dict[Cache, UnreachableError] = {}
        self._holders: dict[Wheel, list[Cache]] = {}

    @property
    def members(self) -> list[Cache]:
        return self._members

    @property
    def faults(self) -> list[UnreachableError]:
        return list(self._faults.values())

    def close(self) -> None:
        self._faults.clear()
        for member in self._members:
            member.close()

    def exists(self) -> bool:
        return bool(self._gather(lambda member: [member] if member.exists() else []))

    def stacks(self) -> list[str]:
        return sorted(set(self._gather(lambda member: member.stacks())))

    def ops(self, stack: str) -> list[str]:
        return sorted(set(self._gather(lambda member: member.ops(stack))))

    def hook_wheels(self) -> list[Wheel]:
        return list(dict.fromkeys(self._gather(lambda member: member.hook_wheels())))

    def hook_record(self, wheel: Wheel) -> document.Document:
        """Two members may have packed one version differently, and a signature is on just one of those wheels."""
        records = [record for _, record in self._answers(lambda member: member.hook_record(wheel))]
        return max(records, key=lambda each: (each.get("wheel") == wheel.to_json(), bool(each.get("signatures"))))

    def index(self, stack: str, op: str) -> OpIndex:
        """The first member's records stay even if another has revoked them, so that a miss can say what to do."""
        indexes = dict(self._answers(lambda member: member.index(stack, op)))
        for member, index in indexes.items():
            for record in index.records:
                self._holders[record.wheel] = list(dict.fromkeys([*self._holders.get(record.wheel, ()), member]))
        merged = OpIndex.merge(indexes.values(), (fault.cause for fault in self.faults))
        own = indexes.get(self._members[0], OpIndex()).records
        return merged._replace(records=tuple({each.artifact.id: each for each in (*own, *merged.records)}.values()))

    def size_of(self, wheel: Wheel) -> int | None:
        """A whole copy in any member will do."""
        sizes = [member.size_of(wheel) for member in self._holders.get(wheel, self._members)]
        return next((size for size in sizes if size in (None, wheel.content.size)), sizes[0])

    def download(self, wheel: Wheel, destination: Path | BytesIO) -> None:
        errors: list[DsprebuildError] = []
        for member in self._holders.get(wheel, self._members):
            try:
                return member.download(wheel, destination)
            except (CorruptError, UnreachableError) as error:
                errors.append(error)
        raise next((error for error in errors if isinstance(error, UnreachableError)), errors[0])

    def _gather(self, question: Callable[[Cache], list[T]]) -> list[T]:
        """Finding nothing is an answer only if every member gave it."""
        found = [each for _, answer in self._answers(question) for each in answer]
        if self._faults and not found:
            raise next(iter(self._faults.values()))
        return found

    def _answers(self, question: Callable[[Cache], T]) -> Iterator[tuple[Cache, T]]:
        for member in self._members:
            if member not in self._faults:
                try:
                    yield member, question(self._present(member))
                except UnreachableError as error:
                    self._faults[member] = error
                    if len(self._faults) < len(self._members):
                        say(f"Warning: going on without one cache, and without its revocations. {error.cause}")
        if len(self._faults) == len(self._members):
            raise self._faults[self._members[0]]

    def _present(self, member: Cache) -> Cache:
        """The first cache is made by the first build. An upstream folder with no cache may be a bare mount point."""
        if member is self._members[0] or member.storage.is_remote or member.exists():
            return member
        raise UnreachableError(
            f"The upstream cache {member} is empty or does not exist.",
            fix="Check its path, and that its disk is mounted.",
        )
