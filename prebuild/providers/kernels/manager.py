"""The cache manager that Triton gets for one key."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ...errors import DsprebuildError
from .entries import GROUP, Entry, Label, read_entry, write_entry
from .packs import Packs

_NODE_CACHE = "triton"  # in a store; it takes what Triton's own folder can't
_TURNS = "triton-turns"  # in a store; each file is a kernel's lock, and then names the cache that has the kernel


class Address(NamedTuple):
    """Where one entry belongs."""

    name: str  # in a pack
    key: str  # in a cache of Triton's
    cache: Path | None  # the one that Triton would use, unless that has just failed
    recording: Path | None  # the folder from which `build --record` publishes it
    spare_key: str = ""  # for a cache in which `key` is taken, as by the same kernel with other constants


class Manager:
    """Finds an entry on this node or in a pack, and keeps it where Triton and Inductor look for it.

    A recording takes nothing from Triton's cache, since nobody knows how its entries were made.
    """

    def __init__(self, address: Address, packs: Packs, held: ExitStack) -> None:
        """`held` is closed when Triton's call ends, whether it succeeds or not."""
        self._address, self._packs, self._held = address, packs, held
        self._main = ""  # the file that the group is named after
        self._new: dict[str, bytes] = {}
        self._paths: dict[str, str] = {}
        self._turn: Path | None = None

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Return a kernel's files. Without them Triton compiles it, and the node's other ranks wait for that."""
        self._main = filename
        return self._find() or self._find_in_turn()

    def get_file(self, filename: str) -> str | None:
        """Return an autotune result. No rank waits for another's benchmark, whose kernel may need all ranks to run."""
        name, key, cache, recording, _ = self._address
        if cache and not recording and os.path.exists(tritons_own := cache / key / filename):
            return str(tritons_own)
        self._main, self._address = filename, self._address._replace(key=name)  # GPU models may share a cache.
        return (self._find() or {}).get(filename)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        """Hold a file back until its entry is whole. Triton puts the main file last."""
        self._new[filename] = data if isinstance(data, bytes) else str(data).encode()
        if filename == self._main:
            self._paths = self._keep(self._new, Label(self._address.name))
        return self._paths.get(filename, filename)

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        """Triton goes on to read the files of `group`, so that gets the paths which they have now."""
        group.clear()
        group.update(self._paths)
        if self._turn:
            with suppress(OSError):
                self._turn.write_bytes(bytes(Path(group[filename]).parents[1]))

    def _find(self) -> dict[str, str] | None:
        cache, recording = self._address.cache, self._address.recording
        if recording:
            return self._copy_from(recording) or self._unpack()
        if cache and (entry := self._read(cache)):
            return entry.paths
        return self._copy_from(*(store / _NODE_CACHE for store in self._packs.holdings.stores())) or self._unpack()

    def _find_in_turn(self) -> dict[str, str] | None:
        """Wait for a rank that compiles this kernel. Its cache may be another: Inductor has one for each GPU."""
        with suppress(DsprebuildError, OSError):
            self._turn = self._held.enter_context(self._packs.holdings.turn(f"{_TURNS}/{self._address.name}"))
            if not self._address.recording and (cache := self._turn.read_bytes()):
                return self._find() or self._copy_from(Path(os.fsdecode(cache)))
        return self._find()

    def _copy_from(self, *caches: Path) -> dict[str, str] | None:
        """Take only what we wrote for this user. The job has not chosen these folders, and others may reuse them."""
        for entry in filter(None, map(self._read, caches)):
            with suppress(OSError):
                if entry.label.name and os.stat(entry.paths[self._main]).st_uid == os.geteuid():
                    return self._keep(entry.contents(), entry.label)
        return None

    def _unpack(self) -> dict[str, str] | None:
        found = self._packs.find(self._address.name)
        return self._keep(*found) if found and self._main in found[0] else None

    def _keep(self, contents: dict[str, bytes], label: Label) -> dict[str, str]:
        """Write an entry, and return the paths that Triton is to read."""
        if self._address.recording:
            self._write(self._address.recording, contents, label)
        if self._address.cache:
            with suppress(OSError):  # A home may be read-only or full.
                return self._write(self._address.cache, contents, label)
        return self._write(self._packs.holdings.writable_store() / _NODE_CACHE, contents, label)

    def _write(self, cache: Path, contents: dict[str, bytes], label: Label) -> dict[str, str]:
        """An entry of another name is never replaced, since its job may be about to read it."""
        groups = self._groups_in(cache)
        for group in groups:
            there = read_entry(group)
            is_ours = there.label.name == self._address.name if there else not group.parent.exists()
            if (is_ours or group == groups[-1]) and not (there and self._counts(there)):
                write_entry(group, contents, label, replace=there is not None)
            if entry := self._read(cache):
                return entry.paths
        raise OSError(f"{groups[-1]} was written, but cannot be read")

    def _read(self, cache: Path) -> Entry | None:
        entry = read_entry(self._groups_in(cache)[0])
        return entry if entry and self._counts(entry) else None

    def _counts(self, entry: Entry) -> bool:
        """What came from a pack counts only while this job may load that pack, so a revocation reaches it."""
        return entry.label.name in ("", self._address.name) and self._packs.vouch_for(entry.label)

    def _groups_in(self, cache: Path) -> list[Path]:
        """Return the places for the entry's group file. Once the spare folder exists, it is the only one."""
        name, key, _, recording, spare = self._address
        keys = [name] if cache == recording else list(filter(None, [key, spare]))
        if len(keys) > 1 and os.path.isdir(cache / spare):
            keys = [spare]
        return [cache / each / f"{GROUP}{self._main}" for each in keys]
