"""Finds the ops that a job needs from its configuration: DeepSpeed's own, a trainer's, or a launch script.

A file that is not understood is refused, because "needs no op" would let the job fail later.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ....errors import UsageError
from . import trainers
from .ops import AUTO, OFFLOADS, OWN_KEYS, SWITCHES, is_known_optimizer, ops_of, value_at
from .reading import Document, parse_document, read_document, read_source
from .scripts import MAX_CHARACTERS, Script, is_script
from .trainers import Table

_MAX_FILES = 4  # This many files may lead one to the next.
_TRAINER_DEPTH = 2  # A trainer's keys may be this many tables deep, as in Lightning's `fit.trainer.strategy`.

_SECTIONS = {"optimizer", "fp16", "bf16", *(path.partition(".")[0] for path in SWITCHES)}
_NAME_THE_OPS = "leave out --from-config and name the ops: --ops cpu_adam with offload, else --ops fused_adam."


class _NotDeepSpeed(UsageError):
    """The file does not turn DeepSpeed on."""


def ops_in_config(source: str, release: str) -> set[str]:
    """Return the ops that a job loads under this release of DeepSpeed. `source` is a file, or its text in base64."""
    text = read_source(source)
    if not is_script(source, text):
        return _ops_in(parse_document(source, text), release, files=1)
    if len(text) > MAX_CHARACTERS:
        raise _unclear_script(source, f"has over {MAX_CHARACTERS:,} characters")
    if found := list(_ops_of_launches(source, Script(source, text), release)):
        return set().union(*found)
    raise _unclear_script(source, "names no DeepSpeed configuration that is here")


def _ops_of_launches(source: str, script: Script, release: str) -> Iterator[set[str]]:
    """Yield the ops of each configuration that a script may start its job with."""
    folders = script.folders()
    # Beside --deepspeed_config, --deepspeed is only a switch.
    for name in script.values_of("(?:deepspeed|ds)[_-]config(?:[_-]file)?") or script.values_of("deepspeed"):
        for document in _named_by_script(name, source, script, folders):
            yield _ops_in(document, release, files=1)
    for name in script.yaml_files():
        if file := _find(name, source, folders):
            with suppress(_NotDeepSpeed):
                yield _ops_in(read_document(file), release, files=2)
    options = {flag: values for flag in trainers.ACCELERATE_KEYS if (values := script.values_of(flag))}
    if script.has_flag("use_deepspeed") and options:
        table = {flag: values[0] if len(values) == 1 else AUTO for flag, values in options.items()}
        yield _ops_in(Document(source, {"deepspeed_config": table}), release, files=1)


def _named_by_script(name: str, source: str, script: Script, folders: Sequence[str]) -> list[Document]:
    if texts := script.written_to(name):
        try:
            return [parse_document(source, text) for text in texts]
        except UsageError:
            raise _unclear_script(source, "fills in its DeepSpeed configuration as it runs") from None
    if file := _find(name, source, folders):
        return [read_document(file)]
    if trainers.SWIFT_PRESET.fullmatch(name):
        return [Document(source, {"deepspeed": name})]
    whence = "which only running it can tell" if "$" in name else "which is not a file here"
    raise _unclear_script(source, f"takes its DeepSpeed configuration from {name[:200]!r}, {whence}")


def _unclear_script(source: str, problem: str) -> UsageError:
    return UsageError(
        f"{source[:200]} is a launch script, and {problem}.",
        fix=f"Give the file that it passes to --deepspeed or to its trainer, or {_NAME_THE_OPS}",
    )


def _ops_in(document: Document, release: str, files: int) -> set[str]:
    if trainers.is_arctic(document.table):
        return _arctic_ops(document, release)
    tables = list(_tables(document.table, _TRAINER_DEPTH))
    found = [each for table in tables for read in trainers.READERS if (each := read(table))]
    is_own = bool(document.table.keys() & OWN_KEYS)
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
    if file := _find(name, document.source):
        return file
    raise UsageError(
        f"{document} names the DeepSpeed configuration {name[:200]!r}, which is not a file here.",
        fix=f"Run this in the folder where the job starts, or give that file itself, or {_NAME_THE_OPS}",
    )


def _find(name: str, source: str, folders: Sequence[str] = ()) -> str | None:
    """Return the file that `source` means by `name`, or None.

    A job opens it where it starts, which is likely to be this folder or one above `source`, or in one of the
    `folders` that it then changes to.
    """
    for folder in (*folders, ""):
        path = os.path.join(*(os.path.expanduser(part.replace("\0", "")) for part in (folder, name)))
        for start in (Path(), *Path(os.path.abspath(source)).parents):
            if os.path.isfile(start / path):
                return str(start / path)
    return None


def _arctic_ops(document: Document, release: str) -> set[str]:
    if not (op := trainers.op_of_arctic_optimizer(document.table)):
        raise UsageError(
            f"{document} is a job of ArcticTraining with an optimizer of its own.", fix=f"Instead, {_NAME_THE_OPS}"
        )
    given = document.table.get("deepspeed")
    config = {"zero_optimization": {}, **(given if isinstance(given, dict) else {})}
    return {op, *_deepspeed_ops(document._replace(table=config), release)}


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
    if not (config.keys() & OWN_KEYS or (all(hints) if document.is_yaml else any(hints))):
        raise _NotDeepSpeed(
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
