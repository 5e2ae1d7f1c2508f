"""The ids and binaries that a node knows to be revoked. They only ever grow, whichever cache it asks.

Each is an empty file in `.revoked/`, so no second writer or power cut can lose one. Release 0.1.0 knows only the
note `.revoked.json`, so that is read and kept up to date too.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from ..errors import CorruptError
from ..load.store import Store
from ..messages import say
from ..model.revocation import NAME_PATTERN, ids_among, is_revoked

_TOPIC = "revoked"


def revoked_ids(store: Store, stack: str, op: str) -> set[str]:
    """Raise a CorruptError if the ids can't be read, since going on could load a revoked op."""
    note, folder = store.note_file(_TOPIC, stack, op), store.folder(stack, op, f".{_TOPIC}")
    noted = store.note(_TOPIC, stack, op)
    if noted is None and os.path.lexists(note):
        raise _unreadable(note)
    try:
        return {*(noted or ()), *os.listdir(folder)}
    except (FileNotFoundError, NotADirectoryError):
        return set(noted or ())
    except OSError:
        raise _unreadable(folder) from None


def remember_revoked(store: Store, stack: str, op: str, ids: Iterable[str]) -> None:
    """Add what a cache has revoked, and remove those artifacts. This also replaces a damaged note."""
    note, noted = store.note_file(_TOPIC, stack, op), store.note(_TOPIC, stack, op)
    if noted is None and os.path.lexists(note):
        say(f"Warning: replacing the damaged {note}. If other caches have revoked builds of {op}, fetch from them too.")
    # They become file names, so nothing else is taken.
    ids = {name for name in (*ids, *(noted or ())) if re.fullmatch(NAME_PATTERN, name)}
    for local in store.artifacts(stack, op):  # This comes first, since it works on a full disk.
        if is_revoked(local.artifact, ids):
            store.remove(local)
    if ids or os.path.lexists(note):
        folder = store.make_folder(stack, op, f".{_TOPIC}")
        with store.explaining():
            for name in ids.difference(os.listdir(folder)):
                with suppress(FileExistsError):
                    (folder / name).touch(0o644, exist_ok=False)
            store.keep_note(_TOPIC, sorted(ids_among(os.listdir(folder))), stack, op)


def _unreadable(path: object) -> CorruptError:
    return CorruptError(
        f"{path} cannot be read, so this node does not know which builds are revoked.",
        fix="Have the store's owner run `dsprebuild fetch`, which restores it from the cache.",
    )
