"""Check a cache: manifests, signatures, wheels, metadata files, indexes and pages."""

from __future__ import annotations

import os
import shlex
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from ...backports import removesuffix
from ...errors import (
    CorruptError,
    DsprebuildError,
    ForbiddenError,
    NewerFormatError,
    UnreachableError,
    UntrustedError,
    UsageError,
)
from ...formats import stack_in_key
from ...model import document, trust
from ...model.document import RUN_VERIFY
from ...model.revocation import is_revoked
from ...model.wheel import Record, Wheel
from .. import layout
from ..contents import wheel_metadata
from ..indexer import derive_stacks, read_record
from ..marks import Adding, read_marks
from ..reader import Cache
from ..storage.base import CHUNK_BYTES
from ..storage.directory import MISSES
from ..vouching import check_stored, downloaded, is_vouched_hook
from .derived import Pages, Stale, compare_stack, compare_top
from .inventory import Inventory, chosen_ops, require_cache, stacks_in, take_hooks, take_inventory
from .repair import repair_stack, repair_top, restore_marker

_RUN_REPAIR = "`dsprebuild verify --repair` rebuilds it."
_RESTORE_MANIFEST = (
    "`dsprebuild verify --repair` restores it if another file repeats it; if not, restore it from a copy. "
    "Deleting a manifest drops its artifact, and deleting a revocation can bring one back."
)


class Report(NamedTuple):
    artifacts: int
    problems: list[str]
    notes: list[str]  # no failure
    repaired: list[str]


def require_trust(record: Record, trusted_keys: Collection[bytes]) -> None:
    if reason := trust.distrust(record.artifact, trusted_keys):
        raise UntrustedError(
            f"{record.artifact} is refused: {reason}.",
            fix="Add its signer's key to DSPREBUILD_TRUSTED_KEYS, or revoke it.",
        )


def vouched_for(records: Iterable[Record], trusted_keys: Collection[bytes]) -> set[bytes]:
    """Return the manifests that a trusted key has signed. Their unsigned twins are then not reported as untrusted."""
    return {
        each.artifact.message for each in records if trusted_keys and not trust.distrust(each.artifact, trusted_keys)
    }


def why_cut_short(cache: Cache, wheel: Wheel) -> str:
    """Compare a wheel's size with its record's, where the storage tells it without a download."""
    path = layout.wheel(wheel)
    try:
        size = cache.size_of(wheel)
    except UnreachableError as error:
        return error.cause
    if size is None or size == wheel.content.size:
        return ""
    problem = f"truncated: it has {size:,} of {wheel.content.size:,} bytes" if size else "missing or empty"
    return f"{cache.storage.describe(path)} is {problem}. {RUN_VERIFY}"


class Verifier:
    def __init__(self, cache: Cache, trusted_keys: Collection[bytes] = (), *, repair: bool = False) -> None:
        if repair and cache.storage.is_managed:
            raise UsageError(
                "A cache cannot be repaired over HTTP.", fix=f"Give --cache the folder or bucket behind {cache}."
            )
        self._cache = cache
        self._storage = cache.storage
        self._trusted_keys = trusted_keys
        self._repairs = repair
        self._problems: list[str] = []
        self._notes: list[str] = []
        self._repaired: set[str] = set()
        self._pages = Pages(cache.storage)
        self.part: set[str] | None = None  # the files that were checked, unless that was all

    def run(self, stack: str | None = None, names: str | None = None, strays: Sequence[str] = ()) -> Report:
        """Check the files of this stack and these ops, and those that all ops share. A repair mends every index."""
        if self._repairs:
            self._repaired |= restore_marker(self._cache)
        require_cache(self._cache)
        ops, checked = chosen_ops(self._cache, stacks_in(self._cache, stack), names), 0
        self.part = set() if (stack or ops) and not self._repairs else None
        indexed = [] if self._storage.is_managed else derive_stacks(self._storage, top=layout.INDEXES)
        for key in sorted({*stacks_in(self._cache), *indexed}):
            is_chosen = not stack or stack_in_key(key) == stack_in_key(stack)
            if is_chosen or self._repairs:
                inventory = self._check_stack(key, None if self._repairs else ops)
            if is_chosen:
                records = [each for each in inventory.records if ops is None or each.artifact.op in ops]
                self._check_artifacts(key, records)
                checked += len(records)
                self._note_revoked_twins(records, inventory.barred)
        self._check_top()
        self._note_strays(strays)
        return Report(checked, sorted(set(self._problems)), sorted(self._notes), sorted(self._repaired))

    def _note_revoked_twins(self, records: Iterable[Record], revoked: Collection[str]) -> None:
        self._notes += [
            f"{artifact} is never loaded, since its binary is revoked under another id. `dsprebuild revoke "
            f"{artifact.id}` removes it, and `dsprebuild build` replaces it."
            for artifact, _ in records
            if is_revoked(artifact, revoked)
        ]

    def _check_stack(self, key: str, ops: list[str] | None) -> Inventory:
        def look(inventory: Inventory | None = None) -> list[Stale]:
            inventory = inventory or take_inventory(self._cache, key, ops)
            return self._storage.batched(key, partial(compare_stack, self._storage, key, inventory, ops))

        inventory = take_inventory(self._cache, key, ops)
        if not self._storage.is_managed:
            stale = look(inventory)
            if self._repairs and (stale or inventory.unreadable) and not inventory.has_links:
                self._repaired |= repair_stack(self._cache, key)
                stale = look(inventory := take_inventory(self._cache, key))
            self._report(stale, look)
        self._take_in(inventory)
        return inventory

    def _check_top(self) -> None:
        def look() -> list[Stale]:
            leftovers = self._pages.leftovers() if self.part is None else []
            return compare_top(self._storage) + [Stale(path, b"", None) for path in leftovers]

        inventory = take_hooks(self._cache, with_all_links=True)
        self._storage.for_each(self._check_hook, inventory.hooks)
        self._take_in(inventory)
        if self._storage.is_managed:
            self._note_missing_list()
        elif not inventory.has_links:
            self._repaired |= repair_top(self._storage, self._pages) if self._repairs else set()
            self._report(look(), look)

    def _note_strays(self, strays: Sequence[str]) -> None:
        """What users have left among the reports is theirs, so it is named and never removed."""
        if strays:
            names = ", ".join(repr(self._storage.describe(path)) for path in strays[:5])
            self._problems.append(
                f"The folder for reports of misses holds other things, which may fill the cache's disk: {names}. "
                "Move or delete them."
            )

    def _note_missing_list(self) -> None:
        """Over HTTP, a cache that has lost its list of environments looks like a new one, so this is no problem."""
        with suppress(ForbiddenError):  # A bucket that may not be listed answers so for a missing file.
            if self._storage.read(layout.STACKS_INDEX) is not None:
                return
        if self._cache.stacks():  # All of its artifacts have a later format.
            return
        self._notes.append(
            f"{self._storage.describe(layout.STACKS_INDEX)} is missing, so no artifact was checked. If any "
            "was ever published, run `dsprebuild verify --repair` on the folder or bucket behind it."
        )

    def _check_artifacts(self, key: str, records: list[Record]) -> None:
        """A batch has a time limit, so it takes neither large wheels nor repairs, which may wait for their turn."""
        check = partial(self._check_artifact, vouched_for(records, self._trusted_keys))
        if self._repairs or any(record.wheel.content.size > CHUNK_BYTES for record in records):
            self._storage.for_each(check, records)
        else:
            self._storage.batched(key, partial(self._storage.for_each, check, records))

    def _check_artifact(self, vouched: Collection[bytes], record: Record) -> None:
        artifact = record.artifact
        rebuilding = f"run `dsprebuild revoke {artifact.id}`, then build it again"
        noting = partial(self._noting, f"Delete it and `dsprebuild copy` it from another cache; or {rebuilding}.")
        with noting():
            if self._trusted_keys and artifact.message not in vouched:
                require_trust(record, self._trusted_keys)
        with noting(partial(self._is_there, layout.manifest(artifact))):
            self._check_metadata_file(record.wheel, check_stored(self._cache, record), layout.manifest(artifact))
        if self._storage.is_managed:
            with self._noting(_RESTORE_MANIFEST):
                if read_record(self._storage, layout.manifest(artifact)) != record:
                    raise CorruptError(
                        f"The index lists {artifact}, but its manifest is missing or differs.", fix=RUN_VERIFY
                    )
                self._check_link(record.wheel, artifact.id)

    def _is_there(self, manifest: str) -> bool:
        """`gc` or `revoke` may remove an artifact while it is checked."""
        storage, revocation = self._storage, removesuffix(manifest, ".json") + layout.REVOKED_SUFFIX
        return storage.is_managed or (storage.read(manifest) is not None and storage.read(revocation) is None)

    def _check_hook(self, wheel: Wheel) -> None:
        fix = f"Delete it and {layout.hook(wheel)}, run `dsprebuild verify --repair`, then build anything."
        with self._noting(fix), downloaded(self._cache, wheel) as file:
            if not is_vouched_hook(self._cache, wheel, self._trusted_keys):
                self._notes.append(f"No trusted key has signed {wheel.filename}, so it is neither pinned nor copied.")
            self._check_metadata_file(wheel, wheel_metadata(file), layout.hook(wheel))
            if self._storage.is_managed:
                self._check_link(wheel, wheel.version)

    def _check_metadata_file(self, wheel: Wheel, expected: bytes, manifest: str) -> None:
        path = layout.wheel_metadata(wheel)
        if self._storage.read(path) == expected:
            return
        if not self._repairs:
            raise CorruptError(f"{self._storage.describe(path)} is missing or altered.", fix=_RUN_REPAIR)
        with Adding(self._storage, layout.owner_of(path), []):
            if self._is_there(manifest):
                self._storage.write(path, expected)
                self._repaired.add(path)

    def _check_link(self, wheel: Wheel, mark: str) -> None:
        """Over HTTP, ask as pip does. A server may word its pages as it likes."""
        path = removesuffix(layout.page(layout.page_of(wheel.filename)), "index.html")
        if f"#sha256={wheel.content.sha256}".encode() in (self._storage.read(path) or b""):
            return
        problem = f"{self._storage.describe(path)} does not link to {wheel.filename}"
        with suppress(ForbiddenError):
            if self._storage.read(layout.pending(mark)):
                self._note_unfinished(problem)
                return
        raise CorruptError(f"{problem}.", fix=_RUN_REPAIR)

    def _report(self, suspects: list[Stale], look_again: Callable[[], Iterable[Stale]]) -> None:
        if not suspects:
            return
        # A file that stays wrong in the same way, with no mark in between, is not another process at work.
        unfinished = {path for mark in read_marks(self._storage) for path in mark.updates}
        for stale in set(suspects).intersection(look_again()):
            problem = f"{self._storage.describe(stale.path)} {_fault_of(stale)}"
            if len(stale.expected or b"") > document.MAX_BYTES:
                fix = "Make room with `dsprebuild gc` or `dsprebuild revoke`."
                self._problems.append(f"{problem}, which are too large for one index. {fix}")
                continue
            self._repaired.discard(stale.path)
            if stale.path in unfinished:
                self._note_unfinished(problem)
            else:
                self._problems.append(f"{problem}. {_RUN_REPAIR}")

    def _take_in(self, inventory: Inventory) -> None:
        """Report what could not be read, and note what the checks of pages and of rights need to know."""
        self._problems += [_with_fix(error, _RESTORE_MANIFEST) for error in inventory.unreadable]
        self._pages.see(inventory)
        if self.part is not None:
            records = inventory.records + inventory.revoked
            self.part.update(inventory.paths, *map(layout.indexes_of, records))
            self.part.update(map(layout.hook, inventory.hooks), layout.HOOK_INDEXES)
            for path in map(layout.wheel, [*inventory.hooks, *(record.wheel for record in records)]):
                self.part.update([path, path + layout.METADATA_SUFFIX])

    def _note_unfinished(self, problem: str) -> None:
        self._notes.append(f"{problem}, because a publisher has not finished. If it was killed, {_RUN_REPAIR}")

    @contextmanager
    def _noting(self, fix: str, still_matters: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Record one file's fault as a problem. A cache that stops answering ends the check."""
        try:
            yield
        except (CorruptError, ForbiddenError, NewerFormatError, UntrustedError) as error:
            if still_matters():
                self._problems.append(_with_fix(error, fix))


def _with_fix(error: DsprebuildError, fix: str) -> str:
    """An error whose only fix is to run `verify` gets the fix that `verify` knows."""
    return f"{error.cause} {fix}" if error.fix == RUN_VERIFY else str(error)


def _fault_of(stale: Stale) -> str:
    if stale.found is None:
        return "is missing"
    return "is left over" if stale.expected is None else "does not match the manifests"


def why_open(root: Path, part: Collection[str] | None = None) -> str:
    """Say what every user can write in a directory cache, or on the way to `part` of its files.

    An owner may open the folder of reports on purpose.
    """
    tops = [each.name for each in root.glob("*") if each != root / MISSES]
    paths = _below(root, tops) if part is None else {*tops, *(step for path in part for step in _way_to(path))}
    found = {root / path.partition("/")[0] for path in paths if _is_open(f"{root}/{path}")}
    if _is_open(str(root.resolve())):
        found = {root}
    if not found:
        return ""
    command = shlex.join(["chmod", "-R", "o-w", *map(str, sorted(found))])
    return f"Every user can change files of the cache at {root}. Have their owners run `{command}`."


def _below(root: Path, tops: Iterable[str]) -> Iterator[str]:
    for top in tops:
        yield top
        for parent, folders, files in os.walk(root / top):
            folder = os.path.relpath(parent, root)
            yield from (f"{folder}/{name}" for name in (*folders, *files))


def _way_to(path: str) -> Iterator[str]:
    return accumulate(path.split("/"), "{}/{}".format)


def _is_open(path: str) -> bool:
    try:
        mode = os.lstat(path).st_mode
    except OSError:  # It was removed meanwhile, or the checks of its content report it.
        return False
    return bool(mode & stat.S_IWOTH) and not stat.S_ISLNK(mode)
