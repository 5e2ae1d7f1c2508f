"""Answer a GET of the cache's files, and of its pages in HTML and in JSON (PEPs 503, 691 and 714)."""

import asyncio
import hashlib
import html
import json
import re
import time
from contextlib import suppress
from functools import lru_cache, partial
from html.parser import HTMLParser
from pathlib import Path
from typing import ClassVar, NamedTuple
from urllib.parse import unquote

import mimeparse
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.types import Receive, Scope, Send

from dsprebuild.cache import layout
from dsprebuild.cache.index import html_page
from dsprebuild.cache.storage.base import Storage
from dsprebuild.errors import DsprebuildError
from dsprebuild.model import document

from .batching import Batched
from .confined import ConfinedDirectory
from .mirror import Mirror
from .paths import Kind
from .spool import Spool, digest_in

_MEDIA_TYPES = {Kind.METADATA: "text/plain", Kind.PAGE: "text/html"}
_FOREVER = "max-age=31536000, immutable"
_LIFETIMES = {Kind.WHEEL: _FOREVER, Kind.METADATA: _FOREVER, Kind.BUILD: "no-store"}
_SHARED_BYTES = 6 * 2**20
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**14, 2**18
HTML = "text/html"
JSON = "application/vnd.pypi.simple.v1+json"
# Where a client likes several equally, it gets the last: `*/*` comes from curl and from old clients.
_OFFERS = (JSON, "application/vnd.pypi.simple.v1+html", HTML)


class Body(NamedTuple):
    data: bytes
    etag: str

    @classmethod
    def of(cls, data: bytes) -> "Body":
        return cls(data, f'"{hashlib.sha256(data).hexdigest()[:16]}"')


class DownloadNotes:
    """A server notes each wheel that it sends. Only a note's time counts, and it is renewed once a day."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._noted: dict[str, float] = {}

    def is_due(self, wheel_path: str) -> bool:
        return time.time() - self._noted.get(wheel_path, 0) >= layout.SECONDS_BETWEEN_NOTES

    def note(self, wheel_path: str) -> None:
        """Call it only for a wheel that exists. A cache that the server may not write stays without notes."""
        if self.is_due(wheel_path):
            self._noted[wheel_path] = time.time()
            if re.fullmatch(layout.NOTE_PATTERN, path := f"{layout.NOTES}{layout.owner_of(wheel_path)}.json"):
                with suppress(DsprebuildError):
                    self._storage.write(path, document.dump())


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


class LowMemoryFileResponse(FileResponse):
    """Send large chunks while few clients download, and small ones when there are many.

    granian queues a few chunks for each client. Its own file sending is no faster, and holds 270 kB for each.
    """

    _in_flight: ClassVar[int] = 0
    source: object  # A held file lasts only while something refers to it.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD" or any(name == b"range" for name, _ in scope["headers"]):
            await super().__call__(scope, receive, send)
            return
        LowMemoryFileResponse._in_flight += 1
        try:
            await self._send_whole(send)
        finally:
            LowMemoryFileResponse._in_flight -= 1

    async def _send_whole(self, send: Send) -> None:
        # A trip to a thread would cost several times the read itself.
        with open(self.path, "rb", buffering=0) as file:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while chunk := file.read(max(_SMALLEST_CHUNK, min(_LARGEST_CHUNK, _SHARED_BYTES // self._in_flight))):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body", "body": b""})


@lru_cache(maxsize=64)
def negotiate(accept: str) -> str:
    """Return the media type that an Accept header likes best, or HTML if it likes none."""
    with suppress(ValueError):
        return mimeparse.best_match(_OFFERS, accept.lower().replace(".latest+", ".v1+")) or HTML
    return HTML


def root_page(projects: list[str], media_type: str) -> Body:
    if media_type == JSON:
        return _json(projects=[{"name": name} for name in projects])
    return Body.of(html_page("Projects", (f'<a href="{name}/">{name}</a>' for name in map(html.escape, projects))))


def project_page(project: str, stored: Body, media_type: str) -> Body:
    """The JSON is read from the stored HTML page, because no other file lists the wheels of one project."""
    if media_type != JSON:
        return stored
    reader = _PageReader()
    reader.feed(stored.data.decode(errors="replace"))
    return _json(name=project, files=reader.files)


class _PageReader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.files: list[dict[str, object]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = {name: value or "" for name, value in attrs}
        url, _, digest = link.get("href", "").partition("#sha256=")
        metadata = link.get("data-core-metadata", "").removeprefix("sha256=")
        if tag == "a" and digest and metadata:
            hashes = {"hashes": {"sha256": digest}, "core-metadata": {"sha256": metadata}}
            self.files.append({"filename": unquote(url.rpartition("/")[2]), "url": url, **hashes})


def _json(**fields: object) -> Body:
    return Body.of(json.dumps({"meta": {"api-version": "1.0"}, **fields}).encode())
