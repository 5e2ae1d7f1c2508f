"""Keep idle connections from taking the places of those that have something to ask."""

import time
from collections import OrderedDict

from starlette.types import ASGIApp, Message, Receive, Scope, Send

IDLE_SECONDS = 30  # after which granian closes a connection that sends no request


class LimitedKeepAlive:
    """Let at most `limit` connections stay open after an answer, and tell the others that it is their last.

    A rank with the hook of 0.1.0 keeps its connection until its job ends. granian does not tell us when a client hangs
    up, so a connection is taken to be open for as long as it could be.
    """

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit
        self._kept: OrderedDict[object, float] = OrderedDict()  # when each was last used, the oldest first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_closing(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        client = tuple(scope["client"])
        if self._keeps(client):
            await self._app(scope, receive, send)
            self._note(client)  # Its idle time starts only now.
        else:
            await self._app(scope, receive, send_closing)

    def _keeps(self, client: object) -> bool:
        expired = time.monotonic() - IDLE_SECONDS
        while self._kept and next(iter(self._kept.values())) < expired:
            self._kept.popitem(last=False)
        if client not in self._kept and len(self._kept) >= self._limit:
            return False
        self._note(client)
        return True

    def _note(self, client: object) -> None:
        self._kept[client] = time.monotonic()
        self._kept.move_to_end(client)
