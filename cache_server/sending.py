"""Send large files to any number of clients in little memory."""

from typing import ClassVar

from starlette.responses import FileResponse
from starlette.types import Receive, Scope, Send

_SHARED_BYTES = 6 * 2**20
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**14, 2**18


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
