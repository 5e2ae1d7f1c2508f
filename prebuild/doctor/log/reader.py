"""Cuts a stream of any size into windows of bytes. Rules are ASCII and pass over NULs, so no log needs decoding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from ...errors import UsageError
from .window import MARGIN, Window

BLOCK = 256 * 1024

# Windows overlap, so a message that is cut off at the end of one is whole in the next.
_OVERLAP = 3 * MARGIN

_COMPRESSED = {
    b"\x1f\x8b": "zcat",
    b"\xfd7zXZ": "xzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"PK\3\4": "unzip -p",
}


def windows(stream: BinaryIO) -> Iterator[Window]:
    blocks = iter(lambda: _read_block(stream), b"")
    text = next(blocks, b"")
    _refuse_compressed(text)
    # Progress bars redraw with CR, which `grep -n` doesn't count. It ends lines only where nothing else does.
    newline = b"\n" if b"\n" in text else b"\r"
    line, first = 1, True
    for block in blocks:
        yield Window(text, line, newline, first=first, last=False)
        line += text.count(newline, 0, -_OVERLAP)
        first = first and len(text) <= _OVERLAP
        text = text[-_OVERLAP:] + block
    yield Window(text, line, newline, first=first, last=True)


def _read_block(stream: BinaryIO) -> bytes:
    """Read until the block is full, because a pipe may give less than it was asked for."""
    block = bytearray()
    while len(block) < BLOCK and (more := stream.read(BLOCK - len(block))):
        block += more
    return bytes(block)


def _refuse_compressed(head: bytes) -> None:
    for magic, program in _COMPRESSED.items():
        if head.startswith(magic):
            raise UsageError("The log is compressed.", fix=f"Use `{program} FILE | dsprebuild doctor --log -`.")
