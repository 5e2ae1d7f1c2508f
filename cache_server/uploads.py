"""Receive the body of a PUT, check it, and publish it. An upload that is refused changes nothing."""

import asyncio
import hashlib
import json
import re
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request

from dsprebuild.cache import contents, layout
from dsprebuild.cache.indexer import read_hook_wheel, read_record
from dsprebuild.cache.publisher import IndexFullError, Publisher, describe_wheel, put_file
from dsprebuild.cache.reader import Cache
from dsprebuild.cache.storage.http import DIGEST_HEADER
from dsprebuild.errors import CorruptError, MissError, NewerFormatError
from dsprebuild.model import HOOK_PROJECT, document, trust
from dsprebuild.model.manifest import MAX_ARTIFACT_BYTES, SHA256_PATTERN
from dsprebuild.model.wheel import Record, Wheel
from dsprebuild.node.hashing import content_of

from .paths import Kind, kind_of

STALL_SECONDS = 60
_DRAIN_SECONDS = 2
_DOCUMENT_BYTES = 4 * 2**20
_BUILD_BYTES = 16 * 2**10


class Upload:
    """An upload streams to a file, and its size and its hash are checked on the way."""

    def __init__(self, request: Request, path: str) -> None:
        self.path = path
        self.may_replace = request.headers.get("If-None-Match") != "*"
        self._headers = request.headers
        self._chunks: AsyncIterator[bytes] = request.stream()

    def writable_kind(self) -> Kind:
        kind = kind_of(self.path)
        if kind is None:
            raise HTTPException(400, "This path is not part of a cache.")
        if kind in (Kind.INDEX, Kind.PAGE):
            raise HTTPException(400, "Only the server writes indexes and pages. Upload a manifest instead.")
        if self.may_replace and kind is not Kind.BUILD:
            raise HTTPException(428, "Published files never change. Send `If-None-Match: *`.")
        return kind

    async def save(self, file: Path, kind: Kind, wheel_limit: int) -> None:
        limit = {Kind.WHEEL: wheel_limit, Kind.BUILD: _BUILD_BYTES}.get(kind, _DOCUMENT_BYTES)
        claimed = self._headers.get(DIGEST_HEADER, "").lower()
        if not re.fullmatch(SHA256_PATTERN, claimed):
            raise HTTPException(400, f"Send the body's SHA-256, in hex, as {DIGEST_HEADER}.")
        _require_within(int(self._headers.get("Content-Length", 0)), limit, kind)
        digest = hashlib.sha256()
        with file.open("wb") as sink:
            while chunk := await self._next_chunk():
                _require_within(sink.tell() + len(chunk), limit, kind)
                digest.update(chunk)
                sink.write(chunk)
        if digest.hexdigest() != claimed:
            raise HTTPException(400, f"The body does not have the hash in {DIGEST_HEADER}. Upload it again.")

    async def drain(self) -> None:
        """Read on for a moment. A client that is cut off while it sends sees a reset, and not our reason."""

        async def discard() -> None:
            async for _ in self._chunks:
                pass

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(discard(), _DRAIN_SECONDS)

    async def _next_chunk(self) -> bytes:
        try:
            return await asyncio.wait_for(anext(self._chunks, b""), STALL_SECONDS)
        except asyncio.TimeoutError:
            raise HTTPException(408, f"The upload stalled for {STALL_SECONDS} s. Try again.") from None


def _require_within(size: int, limit: int, kind: Kind) -> None:
    if size > limit:
        fix = " Its admin can raise that with `dsprebuild serve --max-upload`." if kind is Kind.WHEEL else ""
        raise HTTPException(413, f"This server takes at most {limit:,} bytes for a {kind.label} file.{fix}")


class Intake:
    def __init__(self, cache: Cache, trusted_keys: list[bytes]) -> None:
        self._storage = cache.storage
        self._publisher = Publisher(cache)
        self._trusted_keys = trusted_keys
        self._turns = [threading.Lock() for _ in range(64)]

    def take(self, kind: Kind, path: str, file: Path, may_replace: bool) -> str:
        """Publish `file`, which has a private folder to itself. Return "created", "exists" or "written"."""
        if may_replace:  # Only a build's claim gets this far.
            self._storage.write(path, _json_object(file))
            return "written"
        adders: dict[Kind, Callable[[str, Path], bool]] = {
            Kind.MARKER: self._add_marker,
            Kind.WHEEL: self._add_wheel,
            Kind.METADATA: self._add_metadata,
            Kind.MANIFEST: self._add_manifest,
            Kind.REVOCATION: self._add_revocation,
            Kind.HOOK: self._add_hook,
            Kind.BUILD: lambda path, file: self._add_document(path, _json_object(file)),
        }
        # Taking turns, and looking before we write, leaves one winner even on a store with no conditional writes.
        with self._turns[hash(path) % len(self._turns)], _refusing((IndexFullError, MissError)):
            return "created" if adders[kind](path, file) else "exists"

    def _add_marker(self, path: str, file: Path) -> bool:
        with _parsing(file):
            data = document.dump()
        is_new = self._add_document(path, data)
        self._publisher.prepare()  # Every client starts here, so this finishes what a killed server left undone.
        return is_new

    def _add_wheel(self, path: str, file: Path) -> bool:
        with _refusing():
            wheel = describe_wheel(file)
        _require_path(path, layout.wheel(wheel))
        return put_file(self._storage, path, file)

    def _add_metadata(self, path: str, file: Path) -> bool:
        wheel_file = self._fetch_wheel(path.removesuffix(".metadata"), file.parent)
        with _refusing():
            metadata = contents.wheel_metadata(wheel_file)
        if file.read_bytes() != metadata:
            raise _refusal("This is not the METADATA file of its wheel.")
        return put_file(self._storage, path, metadata)

    def _add_manifest(self, path: str, file: Path) -> bool:
        with _parsing(file, layout.format_at(path)) as fields:
            record = Record.parse(fields)
        _require_path(path, layout.manifest(record.artifact))
        if reason := trust.distrust(record.artifact, self._trusted_keys):
            raise _refusal(f"The server refuses {record.artifact}: {reason}. Build with a trusted signing_key.")
        if published := read_record(self._storage, path):
            self._publisher.publish(published)  # This finishes the indexing if its publisher was cut off.
            return False
        wheel_file = self._checked_wheel(record.wheel, file.parent)
        with _refusing():
            contents.check_wheel(wheel_file, record)
        return self._publisher.publish(record)

    def _add_revocation(self, path: str, file: Path) -> bool:
        with _parsing(file, layout.format_at(path)) as fields:
            record = Record.parse(fields)
        _require_path(path, layout.revocation(record.artifact))
        # An artifact that this cache never had can be revoked too, since an older mirror could bring it in.
        was_revoked = self._storage.read(path) is not None
        return self._publisher.revoke(record) and not was_revoked

    def _add_hook(self, path: str, file: Path) -> bool:
        with _parsing(file) as fields:
            wheel = Wheel.parse(fields["wheel"])
        if wheel.project != HOOK_PROJECT:
            raise _refusal(f"{wheel.filename} is not a wheel of dsprebuild itself.")
        _require_path(path, layout.hook(wheel))
        if published := read_hook_wheel(self._storage, path):
            self._publisher.add_hook(published, {})
            return False
        self._checked_wheel(wheel, file.parent)
        return self._publisher.add_hook(wheel, fields)

    def _add_document(self, path: str, data: bytes) -> bool:
        return self._storage.read(path) is None and self._storage.create(path, data)

    def _checked_wheel(self, wheel: Wheel, folder: Path) -> Path:
        """Return a copy of the stored wheel, which must be as described and have its metadata beside it."""
        file = self._fetch_wheel(layout.wheel(wheel), folder)
        with _refusing():
            found = describe_wheel(file)
        if (found.content, found.metadata) != (wheel.content, wheel.metadata):
            raise _refusal(f"The uploaded {wheel.filename} does not have the hashes and sizes given here.")
        metadata = self._storage.read(layout.wheel_metadata(wheel))
        if metadata is None or content_of(metadata) != wheel.metadata:
            raise _refusal(f"Upload {layout.wheel_metadata(wheel)} first.")
        return file

    def _fetch_wheel(self, path: str, folder: Path) -> Path:
        file = folder / "stored.whl"
        if not self._storage.save(path, file, MAX_ARTIFACT_BYTES):
            raise _refusal(f"Upload {path} first.")
        return file


def _refusal(reason: str) -> HTTPException:
    return HTTPException(422, reason)


@contextmanager
def _refusing(kinds: tuple[type[Exception], ...] = (CorruptError, NewerFormatError)) -> Iterator[None]:
    """Blame the client for these errors. Outside this block they mean that our own storage is damaged."""
    try:
        yield
    except kinds as error:
        raise _refusal(str(error)) from None


@contextmanager
def _parsing(file: Path, format: int = document.FORMAT) -> Iterator[document.Document]:
    with _refusing(), document.reading(file.read_bytes(), "For this server, the upload", format) as fields:
        yield fields


def _require_path(path: str, expected: str) -> None:
    if path != expected:
        raise _refusal(f"By its contents, this file belongs at {expected}.")


def _json_object(file: Path) -> bytes:
    data = file.read_bytes()
    try:
        document.typed(json.loads(data), dict)
    except (ValueError, TypeError, RecursionError):
        raise _refusal("A file under builds/ must hold a JSON object.") from None
    return data
