"""Sign what a cache holds, with no compile.

An id covers the signatures, and published files never change. So signing publishes a twin: a new artifact with the
same manifest and binaries, and one more signature. Nodes prefer the twin, and the older artifact stays valid.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ...errors import CorruptError, NewerFormatError, UntrustedError
from ...messages import say
from ...model import trust
from ...model.manifest import Artifact
from ...model.revocation import is_revoked
from ...model.wheel import Record
from ..contents import check_wheel
from ..publisher import Publisher, describe_wheel
from ..reader import Cache
from ..vouching import downloaded
from .inventory import Inventory, prerequisites_first


class Outcome(NamedTuple):
    signed: list[tuple[Artifact, Artifact]]  # each artifact with its new twin
    present: list[str]  # the key had signed them
    withheld: list[str]  # a twin of theirs is revoked
    problems: list[str]


class Signer:
    def __init__(
        self,
        cache: Cache,
        key: bytes,
        trusted_keys: Collection[bytes],
        pack: Callable[[Path, Artifact, Artifact, Path], Path],
        *,
        dry_run: bool = False,
    ) -> None:
        """With `trusted_keys`, only what one of them has signed is signed. `pack` is the builder's `pack_twin`."""
        self._cache, self._key, self._trusted_keys = cache, key, trusted_keys
        self._pack, self._dry_run = pack, dry_run
        self._public_key = trust.public_key_of(key)
        self._outcome = Outcome([], [], [], [])

    def run(self, inventories: Iterable[Inventory], ids: Collection[str] = ()) -> Outcome:
        """Sign what the inventories hold, or just these ids. One that fails a check does not stop the others."""
        if not self._dry_run:
            Publisher(self._cache).prepare()
        for inventory in inventories:
            if unread := inventory.unreadable:
                self._outcome.problems.extend(
                    f"{each} It may be a revocation, so its stack was left." for each in unread
                )
                continue
            twins = defaultdict(list)
            for record in prerequisites_first(inventory.records):
                twins[record.artifact.message].append(record)
            for records in twins.values():
                if not ids or any(record.artifact.id in ids for record in records):
                    try:
                        self._sign_one_of(records, inventory.barred)
                    except (CorruptError, NewerFormatError, UntrustedError) as error:
                        self._outcome.problems.append(str(error))
        return self._outcome

    def _sign_one_of(self, twins: list[Record], revoked: Collection[str]) -> None:
        """The twin with the most signatures is taken, so that no node that loads it has to do without the new one."""
        if done := [each for each in twins if not trust.distrust(each.artifact, [self._public_key])]:
            self._outcome.present.append(done[0].artifact.id)
            return
        source = max(twins, key=lambda each: (not self._doubt(each.artifact), len(each.artifact.signatures)))
        twin = trust.sign(source.artifact, self._key)
        if is_revoked(source.artifact, revoked):
            self._outcome.withheld.append(source.artifact.id)
            return
        if doubt := self._doubt(source.artifact):
            raise doubt
        with downloaded(self._cache, source.wheel) as file:
            check_wheel(file, source)
            if not self._dry_run and not self._publish(source, file, twin):
                self._outcome.withheld.append(source.artifact.id)
                return
        self._outcome.signed.append((source.artifact, twin))
        say(f"{'Would sign' if self._dry_run else 'Signed'} {source.artifact} as {twin.id}")

    def _doubt(self, artifact: Artifact) -> UntrustedError | None:
        for key in (self._public_key, *self._trusted_keys):
            if trust.key_id(key) in artifact.signatures and (reason := trust.distrust(artifact, [key])):
                return UntrustedError(
                    f"{artifact} was not signed, since {reason}.", fix="Revoke it, and build it again."
                )
        if reason := trust.distrust(artifact, self._trusted_keys):
            fix = "If you vouch for it all the same, add --untrusted."
            return UntrustedError(f"{artifact} was left, since trusted_keys is set and {reason}.", fix=fix)
        return None

    def _publish(self, source: Record, file: Path, twin: Artifact) -> bool:
        """Return False if the source was revoked meanwhile. Its twin is then revoked too."""
        with tempfile.TemporaryDirectory(prefix="dsprebuild-") as scratch:
            wheel = self._pack(file, source.artifact, twin, Path(scratch))
            Publisher(self._cache).publish(record := Record(twin, describe_wheel(wheel)), wheel)
        if is_withdrawn := source.artifact.id in self._cache.index(twin.stack.key, twin.op).revoked:
            Publisher(self._cache).revoke(record)
        return not is_withdrawn
