"""This module finds the headers of an extension with no compiler, and describes them without their paths.

Every branch of an `#if` is followed, so it may find too many. If it finds too few, the build fails: compilers see
only a copy of what was found. So a binary never depends on a header of the extension that its name does not cover.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..loading import Unservable
from .flags import FORCED_HEADER, SEARCH_ORDER

_HEADER = rb'("[^"\n]+"|<[^>\n]+>)'
_INCLUDE = re.compile(
    rb"(?:#[ \t]*(?:include|import|embed)|__has_include)(_next)?[ \t(]*(?:" + _HEADER + rb"|(?<=[ \t(])(\w))"
)
# A macro may also hold a header's name with no quotes, for another macro to turn into a string.
_HEADER_OR_BARE = rb"(?:" + _HEADER + rb"|([\w./+-]+\.[a-z]\w*))"
_MACRO_FOR_HEADER = re.compile(rb"#[ \t]*define[ \t]+\w+[ \t]+" + _HEADER_OR_BARE)


class Unit(NamedTuple):
    """A unit is one source file with the headers that it includes."""

    files: dict[str, bytes]  # by absolute path, the source first
    shape: list[tuple[str, list[int]]]  # each file's SHA-256, and the number of the file that each include leads to
    outside_headers: set[str]  # those of torch, CUDA or the system
    folders: set[str]  # those that the includes pass through on their way up


def read_unit(source: str, places: Sequence[Sequence[str]], flags: Sequence[str], texts: Mapping[str, bytes]) -> Unit:
    """`places` holds each option that names a folder or a header. `texts` holds the files that are not on disk."""
    searched = [(kind, path) for kind in SEARCH_ORDER for option, path in places if option == kind]
    unit = Unit({}, [], set(), set())
    numbers: dict[str, int] = {}
    computing: dict[str, list[int]] = {}  # The files that include a macro, such as `#include KERNEL_HEADER`.

    def add(path: str) -> int:
        if path not in numbers:
            numbers[path] = len(numbers)
            unit.files[path] = texts[path] if path in texts else _read(path)
        return numbers[path]

    def follow(header: bytes, includer: str, *, takes_all: bool = False) -> list[int]:
        name, is_quoted = os.fsdecode(header[1:-1]), header.startswith(b'"')
        folders = [os.path.dirname(includer)] * is_quoted
        folders += [path for option, path in searched if is_quoted or option != "-iquote"]
        folders = ["/"] if os.path.isabs(name) else folders
        found = [folder for folder in folders if os.path.isfile(os.path.join(folder, name))]
        if not found:
            unit.outside_headers.add(name)
        return [add(_path_of(folder, name, unit.folders)) for folder in (found if takes_all else found[:1])] or [-1]

    def read_new_files() -> None:
        while len(unit.shape) < len(unit.files):
            for path, data in list(unit.files.items())[len(unit.shape) :]:
                leads: list[int] = []
                for is_next, header, _ in _INCLUDE.findall(data):
                    if header:
                        leads += follow(header, path, takes_all=bool(is_next))
                    else:
                        computing[path] = leads
                unit.shape.append((hashlib.sha256(data).hexdigest(), leads))

    add(source)
    forced = [add(path) for option, path in places if option == FORCED_HEADER]
    read_new_files()
    unit.shape[0][1].extend(forced)
    known = 0
    while computing and known < len(unit.files):
        known = len(unit.files)
        values = [value for data in unit.files.values() for value in _MACRO_FOR_HEADER.findall(data)]
        values += re.findall(b"=" + _HEADER_OR_BARE, os.fsencode("\n".join(flags)))
        headers = [header or b'"%s"' % bare for header, bare in values]
        for path, leads in computing.items():
            leads.extend(number for header in headers for number in follow(header, path))
        read_new_files()
    return unit


def _path_of(folder: str, name: str, passed: set[str]) -> str:
    path = os.path.normpath(spelled := os.path.join(folder, name))
    if ".." in name:
        if not (os.path.exists(path) and os.path.samefile(path, spelled)):
            raise Unservable(f"its header {name} is reached by leaving a linked folder")
        parts = name.split("/")
        passed.update(os.path.normpath(os.path.join(folder, *parts[:count])) for count in range(len(parts)))
    return path


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise Unservable(f"{path} cannot be read: {error.strerror}") from None
