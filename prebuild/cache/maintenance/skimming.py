"""Tell which artifacts a cache has without parsing their manifests, which would take most of a repeated copy's time.

Wherever there is a revocation, or anything that a publisher would not have written, the answer is empty. The caller
then has to read those files in full.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...errors import CorruptError, ForbiddenError, NewerFormatError
from ...formats import id_of_canonical
from ...model.manifest import Content
from ...model.wheel import Wheel
from .. import layout
from ..index import OpIndex
from ..reader import Cache
from ..storage.base import Storage

_FAULTS = (CorruptError, ForbiddenError, NewerFormatError)
_OPENING, _, _CLOSING = OpIndex().dump().partition(b"[]")
_CONTENT = rb'"sha256":"([0-9a-f]{64})","size":([1-9][0-9]{0,9})'
_BEFORE_MANIFEST = re.compile(rb'\{(?:"format":[0-9],)?"manifest":')
_AFTER_MANIFEST = re.compile(
    rb',"signatures":(\{[^{}]*\}),"wheel":\{"filename":"([\w.+-]+)","metadata":\{%b\},%b\}\}(?:,(?=\{)|\Z)'
    % (_CONTENT, _CONTENT)
)


class Skimmed(NamedTuple):
    manifest: bytes
    wheel: Wheel


def skim(index: bytes) -> dict[str, Skimmed]:
    """Return the records of an op's index by their ids.

    An id is a digest of the manifest and its signatures, so these are intact if the wheel's name holds their digest.
    """
    if not (index.startswith(_OPENING + b"[") and index.endswith(b"]" + _CLOSING)):
        return {}
    found, position, end = {}, len(_OPENING) + 1, len(index) - len(_CLOSING) - 1
    while position < end:
        before = _BEFORE_MANIFEST.match(index, position)
        after = _AFTER_MANIFEST.match(index, index.find(b',"signatures":', position), end)
        if not (before and after):
            return {}
        manifest, filename = index[before.end() : after.start()], after[2].decode()
        name = id_of_canonical(manifest, after[1])
        if f"h{name}-" not in filename or name in found:
            return {}
        metadata, content = Content(after[3].decode(), int(after[4])), Content(after[5].decode(), int(after[6]))
        found[name], position = Skimmed(manifest, Wheel(filename, content, metadata)), after.end()
    return found


def skim_indexes(
    storage: Storage, stack: str, ops: Collection[str], *, must_parse: bool = False
) -> dict[str, dict[str, Skimmed]]:
    """Return the records of each of these ops. With `must_parse`, their wheels' names are checked too."""

    def skim_index(op: str) -> tuple[str, dict[str, Skimmed]]:
        with suppress(*_FAULTS):
            index = storage.read(path := layout.op_index(stack, op)) or b""
            if not (must_parse and OpIndex.load(index, path).damaged):
                return op, skim(index)
        return op, {}

    return dict(storage.batched(layout.ops_index(stack), partial(storage.for_each, skim_index, ops)))


def offered_ids(cache: Cache, stack: str) -> dict[str, set[str]]:
    """Return the ids of each op, from where `take_inventory` takes them. A revocation's name counts as one more id."""
    storage, folder = cache.storage, layout.manifests(stack)
    with suppress(*_FAULTS):
        if storage.is_managed:
            return {op: set(records) for op, records in skim_indexes(storage, stack, cache.ops(stack)).items()}
        paths, links = storage.batched(folder, partial(storage.paths_and_links, folder))
        if not links:
            ids = defaultdict(set)
            for path in filter(layout.is_document, paths):
                op, _, name = path[len(folder) : -len(".json")].partition("/")
                ids[op].add(name)
            return ids
    return {}
