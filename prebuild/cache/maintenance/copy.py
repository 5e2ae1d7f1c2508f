"""Copy between any two storages. What the destination has is skipped, so a copy can be repeated."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple
from urllib.parse import urlsplit

from ...backports import cache
from ...errors import CorruptError, NewerFormatError, UntrustedError
from ...lazy import cached_property
from ...messages import say
from ...model import trust
from ...model.revocation import is_revoked
from ...model.wheel import Record, Wheel
from ...settings import Settings
from .. import layout
from ..contents import check_wheel
from ..index import OpIndex
from ..publisher import Publisher
from ..reader import Cache
from ..site import revision_of
from ..vouching import downloaded, is_vouched_hook
from .inventory import Inventory, prerequisites_first, stacks_in, take_hooks, take_inventory, wheel_files, with_twins
from .skimming import Skimmed, offered_ids, skim_indexes
from .verify import require_trust, vouched_for


class Outcome(NamedTuple):
    copied: list[str]
    present: list[str]  # the destination had them
    withheld: list[str]  # the destination has revoked them
    revoked: list[str]  # revocations that were carried over
    problems: list[str]


def open_both(source: Settings, destination: Settings) -> tuple[Cache, Cache]:
    """A token that may publish to one server is never shown to another."""
    target = Cache.open(destination)
    origin = Cache.open(source)
    if source.token_home is not None:  # Such a token goes only to the cache that the files name.
        return origin, target
    if target.storage.is_managed and urlsplit(origin.storage.url)[:2] != urlsplit(target.storage.url)[:2]:
        origin = Cache.open(source._replace(token=None))
        if source.token and origin.storage.is_managed and "@" not in source.cache:
            say(f"The token goes only to {target}. If {origin} wants a password, put that into its URL.")
    return origin, target


def copy_cache(
    source: Cache, destination: Cache, trusted_keys: Collection[bytes] = (), parts: Iterable[Inventory] | None = None
) -> Outcome:
    """Copy dsprebuild's own wheels, and these parts or all. What fails a check is reported, and the rest goes."""
    hooks, stacks = take_hooks(source), stacks_in(source) if parts is None else []
    copier = _Copier(source, destination, trusted_keys)
    for inventory in chain([hooks], parts or ()):
        copier.copy(inventory)
    for stack in stacks:
        copier.copy_stack(stack)
    return copier.outcome


class _Copier:
    def __init__(self, source: Cache, destination: Cache, trusted_keys: Collection[bytes]) -> None:
        self._source, self._destination, self._trusted_keys = source, destination, trusted_keys
        self._publisher = Publisher(destination)
        self._publisher.prepare()
        self.outcome = Outcome([], [], [], [], [])

    def copy_stack(self, stack: str) -> None:
        """Copy all ops of a stack. The source's manifests are read only for ops of which something may be due."""
        offered, storage = offered_ids(self._source, stack), self._destination.storage
        # A wheel's size shows that its entry is intact. Over HTTP, that would cost a request for each.
        held = skim_indexes(storage, stack, offered, must_parse=storage.is_managed)
        present = storage.batched(stack, lambda: [op for op in offered if self._has(offered[op], held[op])])
        self.outcome.present.extend(name for op in present for name in offered[op])
        if not present or len(present) < len(offered):
            self.copy(take_inventory(self._source, stack, without=present))

    def _has(self, ids: set[str], held: dict[str, Skimmed]) -> bool:
        """Tell whether `copy` would find all these artifacts present."""
        if not ids or not ids <= held.keys():
            return False
        if self._trusted_keys and len({held[name].manifest for name in ids}) < len(ids):
            return False  # Only their signatures tell which of two twins counts.
        return all(self._is_whole(held[name].wheel) for name in ids)

    def copy(self, inventory: Inventory) -> None:
        # What cannot be read stays behind, and it may be a revocation, so the copy is not whole.
        self.outcome.problems.extend(map(str, inventory.unreadable))
        index_at = cache(self._destination.index)
        for record in inventory.revoked:
            with self._noting():
                if record.artifact.id not in index_at(record.artifact.stack.key, record.artifact.op).revoked:
                    for each in with_twins(self._destination, [record]):
                        if self._publisher.revoke(each):
                            self.outcome.revoked.append(each.artifact.id)
        index_at = cache(self._destination.index)  # The revocations have changed the indexes.
        for wheel in sorted(each for each in inventory.hooks if not revision_of(each.version)):  # not a site's
            with self._noting():
                self._copy_hook(wheel)
        vouched = vouched_for(inventory.records, self._trusted_keys)
        for record in prerequisites_first(inventory.records):
            if record.artifact.message in vouched and trust.distrust(record.artifact, self._trusted_keys):
                continue  # Its signed twin goes in its place.
            with self._noting():
                self._copy_artifact(record, index_at(record.artifact.stack.key, record.artifact.op))

    def _copy_hook(self, wheel: Wheel) -> None:
        listed = next((each for each in self._destination.hook_wheels() if each.version == wheel.version), None)
        if not is_vouched_hook(self._source, wheel, self._trusted_keys):
            say(f"Left out {wheel.filename}, since no trusted key has signed it.")
        elif self._is_due(listed, wheel):
            with downloaded(self._source, wheel) as file:
                self._publisher.add_hook(wheel, self._source.hook_record(wheel), file)

    def _copy_artifact(self, record: Record, index: OpIndex) -> None:
        artifact = record.artifact
        listed = next((each.wheel for each in index.records if each.artifact.id == artifact.id), None)
        if is_revoked(artifact, index.barred):
            self.outcome.withheld.append(artifact.id)
        elif not self._is_due(listed, record.wheel):
            self.outcome.present.append(artifact.id)
        else:
            require_trust(record, self._trusted_keys)
            with downloaded(self._source, record.wheel) as file:
                check_wheel(file, record)
                self._publisher.publish(record, file)
            self.outcome.copied.append(artifact.id)
            say(f"Copied {artifact}")

    def _is_due(self, listed: Wheel | None, ours: Wheel) -> bool:
        """Tell whether the destination lacks a wheel or has it cut short, as on a disk that was pulled too early."""
        storage = self._destination.storage
        if not listed:
            return True
        if self._is_whole(listed):
            return False
        if listed == ours:
            return True
        if storage.size(path := layout.wheel(listed)) == listed.content.size:
            return False  # It came after the sizes were taken.
        raise CorruptError(
            f"{storage.describe(path)} is damaged, and the source's was packed otherwise.",
            fix="Restore it from a backup.",
        )

    def _is_whole(self, wheel: Wheel) -> bool:
        storage, path = self._destination.storage, layout.wheel(wheel)
        if storage.is_managed:
            return True
        return wheel.content.size == (self._sizes.get(path) if storage.is_remote else storage.size(path))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """A bucket lists a thousand files in one request."""
        entries = wheel_files(self._destination.storage)
        return {entry.path: entry.size for entry in entries if not entry.path.endswith(layout.METADATA_SUFFIX)}

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except (CorruptError, NewerFormatError, UntrustedError) as error:
            self.outcome.problems.append(str(error))
