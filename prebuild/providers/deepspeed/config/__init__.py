"""Finds the ops that a job needs from its configuration: DeepSpeed's own, or a trainer's that leads to one.

A file that is not understood is refused, because "needs no op" would let the job fail later.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ....errors import UsageError
from . import trainers
from .ops import OFFLOADS, SWITCHES, is_known_optimizer, ops_of, value_at
from .reading import Document, read_document
from .trainers import Table

_MAX_FILES = 4  # This many files may lead one to the next.
_TRAINER_DEPTH = 2  # A trainer's keys may be this many tables deep, as in Lightning's `fit.trainer.strategy`.

# Other programs have keys such as `optimizer` and `bf16` too, so only these prove that a file is DeepSpeed's.
_OWN_KEYS = {"zero_optimization", "train_micro_batch_size_per_gpu"}
_SECTIONS = {"optimizer", "fp16", "bf16", *(path.partition(".")[0] for path in SWITCHES)}
_NAME_THE_OPS = "leave out --from-config and name the ops: --ops cpu_adam with offload, else --ops fused_adam."


def ops_in_config(source: str, release: str) -> set[str]:
    """Return the ops that a job loads under this release of DeepSpeed. `source` is a file, or its text in base64."""
    return _ops_in(read_document(source), release, files=1)


def _ops_in(document: Document, release: str, files: int) -> set[str]:
    tables = list(_tables(document.table, _TRAINER_DEPTH))
    found = [each for table in tables for read in trainers.READERS if (each := read(table))]
    is_own = bool(document.table.keys() & _OWN_KEYS)
    # DeepSpeed passes over keys that it does not know, so in its own JSON a trainer's key means nothing.
    if not found or (is_own and not document.is_yaml):
        return _deepspeed_ops(document, release)
    ops = _deepspeed_ops(document, release) if is_own else set()
    ops.update(op for table in tables for op in trainers.ops_of_optimizer_class(table))
    for config in found:
        if isinstance(config, dict):
            ops |= _deepspeed_ops(document._replace(table=config), release)
        elif files < _MAX_FILES:
            ops |= _ops_in(read_document(_named_file(config, document)), release, files + 1)
        else:
            raise UsageError(
                f"{document} is in a chain of over {_MAX_FILES} files that each name the next.",
                fix="Give the DeepSpeed configuration itself.",
            )
    return ops


def _tables(table: Table, depth: int) -> Iterator[Table]:
    yield table
    for value in table.values() if depth else ():
        if isinstance(value, dict):
            yield from _tables(value, depth - 1)


def _named_file(name: str, document: Document) -> str:
    """A trainer opens the name where the job starts, which is likely to be this folder or one above the file."""
    for folder in (Path(), *Path(os.path.abspath(document.source)).parents):
        if os.path.isfile(file := folder / os.path.expanduser(name.replace("\0", ""))):
            return str(file)
    raise UsageError(
        f"{document} names the DeepSpeed configuration {name[:200]!r}, which is not a file here.",
        fix=f"Run this in the folder where the job starts, or give that file itself, or {_NAME_THE_OPS}",
    )


def _deepspeed_ops(document: Document, release: str) -> set[str]:
    neox = trainers.in_neox_spelling(document.table)
    config = neox or document.table
    _require_deepspeed(document._replace(table=config))
    made_by_neox = trainers.ops_of_neox_optimizer(neox) if neox else None
    name = value_at(config, "optimizer.type")
    if made_by_neox is None and name is not None and not is_known_optimizer(str(name)):
        raise UsageError(
            f"{document}: DeepSpeed has no optimizer {str(name)[:64]!r}. "
            "It rejects that name unless the script brings its own.",
            fix="Write Adam, AdamW, Lamb, Lion, Adagrad or a name in torch.optim, such as SGD. "
            f"If the script brings its own, {_NAME_THE_OPS}",
        )
    return ops_of(config, release) | (made_by_neox or set())


def _require_deepspeed(document: Document) -> None:
    config = document.table
    hints = ("train_batch_size" in config, any(isinstance(config.get(key), dict) for key in _SECTIONS))
    if not (config.keys() & _OWN_KEYS or (all(hints) if document.is_yaml else any(hints))):
        raise UsageError(
            f"{document} is not a DeepSpeed configuration, which must hold an object with a key such as "
            "zero_optimization, nor a trainer's file that turns DeepSpeed on.",
            fix=f"Give the file that the job passes to --deepspeed or to accelerate, or {_NAME_THE_OPS}",
        )
    for path in ("optimizer", "zero_optimization", *OFFLOADS):
        if (value := value_at(config, path)) and not isinstance(value, (dict, bool)):
            raise UsageError(
                f"{document}: DeepSpeed needs an object as {path}, and this is {str(value)[:64]!r}.",
                fix=f"Correct it or, if the file is YAML, end its name in .yaml. Or {_NAME_THE_OPS}",
            )
