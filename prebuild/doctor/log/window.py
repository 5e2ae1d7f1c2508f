"""Cuts a log of any size into windows, each with the squeezed form of it in which rules are matched.

Pasting changes white space, quotes and decoration, and little else. Squeezing drops all of those, so a
message reads the same whether its line was wrapped mid-word, joined to the next, or boxed by `rich`.
Rules are ASCII and pass over NULs, so no log needs decoding.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import BinaryIO, NamedTuple

from ...errors import UsageError
from .quote import excerpt

# This many bytes at each end of a window only give context, because a message there may be cut short.
MARGIN = 8 * 1024

_KEPT = frozenset(range(ord("!"), ord("~") + 1)) - set(b"'\"`\\")
_DROPPED = bytes(set(range(256)) - _KEPT)

# Launchers put these labels before every line, and so into the middle of a wrapped message.
_LABEL = (
    rb"\[(?:rank|default)\d+\]:"  # torch
    rb"|\[\d+,\d+\]<std(?:out|err)>:"  # mpirun
    rb"|\(\w+ pid=\d+[^)\n]{0,40}\)"  # Ray
    rb"|\d{4}-\d\d-\d\dT[\d:.]+Z"  # kubectl, CI services
    rb"|(?:\d{1,5}|\d+(?:\.\d+){3}|(?:node|worker|host|gpu)[\w-]{0,30}\d): "  # srun, pdsh
)
_LABELS = re.compile(rb"\n *(?:(?:%b) *)+" % _LABEL)

# Colour codes also arrive with their escape character spelled out, or without it.
_SPELLED_ESCAPES = [f"{escape}[".encode() for escape in ("^[", "\u241b", "\ufffd", r"\x1b", r"\033", r"\u001b", "#033")]
_ESCAPES = re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[@-~]|\][^\a\x1b\r\n]{0,999}(?:\a|\x1b\\)|\(B)")
_BARE_COLOURS = re.compile(rb"\[(?:\d\d?(?:;\d{1,3}){0,9}m(?!s\]|in\])(?:\[K)?|m\[K)")

_NEXT_RECORD = re.compile(rb"\s*(?:$|Traceback|\[?[EWI]?\d{4}|\S+Error\b|srun:)")
_MAX_MESSAGE_LINES = 12

BLOCK = 256 * 1024

# Windows overlap, so a message that is cut off at the end of one is whole in the next.
_OVERLAP = 3 * MARGIN

_COMPRESSED = {
    b"\x1f\x8b": "zcat",
    b"\xfd7zXZ": "xzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"PK\3\4": "unzip -p",
}


class Quote(NamedTuple):
    line: int
    text: str  # It is safe to print.
    rest: tuple[str, ...]  # These are the later lines of a message that has several.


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


def squeeze(text: bytes) -> bytes:
    """Keep printable ASCII, less white space, quotes, backslashes and the labels of ranks."""
    return _LABELS.sub(b"", b"\n" + text.replace(b"\r", b"\n")).translate(None, _DROPPED)


def _without_colours(text: bytes) -> bytes:
    for spelling in _SPELLED_ESCAPES:
        if spelling[0] in text:  # Looking for one byte is far quicker than searching for the spelling.
            text = text.replace(spelling, b"\x1b[")
    return _BARE_COLOURS.sub(b"", _ESCAPES.sub(b"", text))


def _split_label(line: bytes) -> tuple[bytes, bytes]:
    found = _LABELS.match(b"\n" + line)
    end = found.end() - 1 if found else 0
    return line[:end].strip(), line[end:]


class Window:
    def __init__(self, raw: bytes, line: int, newline: bytes, *, first: bool, last: bool) -> None:
        self._text = _without_colours(raw)
        self._line = line
        self._newline = newline
        self.squeezed = squeeze(self._text)
        self.alphabet = frozenset(byte for byte in _KEPT if byte in self.squeezed)
        before = 0 if first else len(squeeze(_without_colours(raw[:MARGIN])))
        after = 0 if last else len(squeeze(_without_colours(raw[-MARGIN:])))
        # A match may start only in this part of `squeezed`.
        self.body = range(before, len(self.squeezed) - after)

    def quote(self, start: int, end: int, *, whole_message: bool = False) -> Quote:
        """Return the text that `squeezed[start:end]` came from, with the rest of its line."""
        first, last = bisect_right(self._ends, start), bisect_right(self._ends, end - 1)
        line = self._lines[first].rstrip()
        column = _column_from_end(line, self._ends[first] - start)
        wrapped = [_split_label(later)[1].strip() for later in self._lines[first + 1 : last + 1]]
        return Quote(
            line=self._line + b"".join(self._lines[:first]).count(self._newline),
            text=excerpt(line[:column], b" ".join([line[column:], *wrapped])),
            rest=self._rest_of_message(last) if whole_message else (),
        )

    @cached_property
    def _lines(self) -> list[bytes]:
        return self._text.splitlines(keepends=True)

    @cached_property
    def _ends(self) -> list[int]:
        """Return where each line ends in `squeezed`. Only a window with a match needs this."""
        return list(accumulate(len(squeeze(line)) for line in self._lines))

    def _rest_of_message(self, index: int) -> tuple[str, ...]:
        """Return the same rank's next lines, up to the start of another message."""
        rank = _split_label(self._lines[index])[0]
        rest: list[str] = []
        for label, line in map(_split_label, self._lines[index + 1 : index + 200]):
            if label != rank:
                continue
            if _NEXT_RECORD.match(line) or len(rest) == _MAX_MESSAGE_LINES:
                break
            rest.append(excerpt(b"", line))
        return tuple(dict.fromkeys(rest))


def _column_from_end(line: bytes, kept: int) -> int:
    """Return where the line's last `kept` squeezed bytes begin. It counts from the end to avoid the rank's label."""
    low, high = 0, len(line)
    while low < high:
        middle = (low + high) // 2
        if len(line[middle:].translate(None, _DROPPED)) >= kept:
            low = middle + 1
        else:
            high = middle
    return low - 1
