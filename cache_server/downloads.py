"""Answer a GET of one of the cache's files."""

import asyncio
import hashlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from dsprebuild.cache.maintenance.use import DownloadNotes
from dsprebuild.cache.storage.base import Storage

from .batching import Batched
from .confined import ConfinedDirectory
from .mirror import Mirror
from .paths import Kind
from .sending import LowMemoryFileResponse
from .wheels import Spool, digest_in

_MEDIA_TYPES = {Kind.METADATA: "text/plain", Kind.PAGE: "text/html"}
_FOREVER = "max-age=31536000, immutable"
_LIFETIMES = {Kind.WHEEL: _FOREVER, Kind.METADATA: _FOREVER, Kind.BUILD: "no-store"}


class Body(NamedTuple):
    data: bytes
    etag: str

    @classmethod
    def of(cls, data: bytes) -> "Body":
        return cls(data, f'"{hashlib.sha256(data).hexdigest()[:16]}"')


class Downloads:
    def __init__(self, storage: Storage, scratch: Path, mirror: Mirror | None = None) -> None:
        self._storage = mirror or storage
        find = storage.find if isinstance(storage, ConfinedDirectory) else Spool(storage, scratch).find
        self._wheel = Batched(partial(mirror.find_wheel, find) if mirror else find)
        self._notes = DownloadNotes(storage)
        self.document = Batched(self._read)

    async def respond(self, request: Request, path: str, kind: Kind) -> Response | None:
        """Return None if the cache has no such file."""
        if kind is not Kind.WHEEL:
            body = await self.document(path)
            return body and body_response(request, body, kind, _MEDIA_TYPES.get(kind, "application/json"))
        if not (file := await self._wheel(path)):
            return None
        if request.method == "GET" and self._notes.is_due(path):
            await asyncio.to_thread(self._notes.note, path)
        headers = _headers(Kind.WHEEL, f'"{digest_in(path)}"')
        whole = LowMemoryFileResponse(file.path, 200, headers, "application/octet-stream", stat_result=file.stat)
        whole.source = file
        return _unchanged(request, headers) or whole

    def _read(self, path: str) -> Body | None:
        data = self._storage.read(path)
        return None if data is None else Body.of(data)


def body_response(request: Request, body: Body, kind: Kind, media_type: str) -> Response:
    headers = _headers(kind, body.etag)
    return _unchanged(request, headers) or Response(body.data, 200, headers, media_type)


def _headers(kind: Kind, etag: str) -> dict[str, str]:
    headers = {"ETag": etag, "Cache-Control": _LIFETIMES.get(kind, "no-cache"), "X-Content-Type-Options": "nosniff"}
    if kind is Kind.PAGE:
        # The sandbox is for a page that someone with access to the storage wrote by hand.
        headers |= {"Vary": "Accept", "Content-Security-Policy": "sandbox"}
    return headers


def _unchanged(request: Request, headers: dict[str, str]) -> Response | None:
    known = request.headers.get("If-None-Match", "")
    return Response(None, 304, headers) if known == "*" or headers["ETag"] in known else None
