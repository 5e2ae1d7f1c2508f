"""Cuts a stream of any size and encoding into overlapping windows of UTF-8."""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO

from ...errors import UsageError
from .window import MARGIN, Window

BLOCK = 256 * 1024

# Neighbours disown one margin each, and both search the third: no message falls between them.
_OVERLAP = 3 * MARGIN

_COMPRESSED = {
    b"\x1f\x8b": "zcat",
    b"\xfd7zXZ": "xzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"PK\3\4": "unzip -p",
}

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def windows(stream: BinaryIO) -> Iterator[Window]:
    blocks = _utf8_blocks(stream)
    text = next(blocks, b"")
    # Progress bars redraw with CR, which `grep -n` doesn't count. It ends lines only where nothing else does.
    newline = b"\n" if b"\n" in text else b"\r"
    line, first = 1, True
    for block in blocks:
        yield Window(text, line, newline, first=first, last=False)
        line += text.count(newline, 0, -_OVERLAP)
        first = first and len(text) <= _OVERLAP
        text = text[-_OVERLAP:] + block
    yield Window(text, line, newline, first=first, last=True)


def _utf8_blocks(stream: BinaryIO) -> Iterator[bytes]:
    block = _read_block(stream)
    _refuse_compressed(block)
    encoding = _wide_encoding(block)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
    while block:
        # Rules are ASCII, so UTF-8, Latin-1, GBK and their like need no decoding.
        yield decoder.decode(block).encode() if decoder else block
        block = _read_block(stream)


def _read_block(stream: BinaryIO) -> bytes:
    """A pipe may give less than it was asked for."""
    block = bytearray()
    while len(block) < BLOCK and (more := stream.read(BLOCK - len(block))):
        block += more
    return bytes(block)


def _refuse_compressed(head: bytes) -> None:
    for magic, program in _COMPRESSED.items():
        if head.startswith(magic):
            raise UsageError(f"The log is compressed. Use `{program} FILE | dsprebuild doctor --log -`.")


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as ASCII with a NUL in every second byte; a crash leaves NULs in runs.
    run = re.search(rb"\0(?:[ -~]\0){8}", head)
    # PowerShell's `>>` adds UTF-16 to a UTF-8 file. Such a mix reads best as it is: squeezing drops the NULs.
    if not run or re.search(rb"[A-Za-z]{4} [A-Za-z ]{8}", head):
        return None
    return "utf-16-le" if run.start() % 2 else "utf-16-be"
