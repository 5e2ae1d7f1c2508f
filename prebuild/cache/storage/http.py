"""Read a cache from any web server, and publish to one that `dsprebuild serve` runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import BinaryIO, TypeVar
from urllib.parse import quote, unquote_to_bytes, urlsplit

from urllib3 import HTTPResponse, exceptions

from ...errors import CorruptError, DiskError, ForbiddenError, UnreachableError, UsageError
from ...node.hashing import measure
from ...settings import Settings
from .base import CHUNK_BYTES, PROXY_FAILED, Payload, RemoteStorage, Transient, fault_for, opened
from .connections import Connections
from .http_client import Client, authorities, basic_authorization, finish
from .location import is_loopback, token_for_cache, without_credentials
from .watch import Silence

DIGEST_HEADER = "X-Content-SHA256"
T = TypeVar("T")


class HttpStorage(RemoteStorage):
    is_managed = True

    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(without_credentials(url).rstrip("/"), settings.timeout)
        self.url = self.location
        self._allows_plain_http = settings.allow_http or bool(settings.trusted_keys)
        self._require_safe_transport(url)
        parts, authorization = urlsplit(url), ""
        self._token_note = ""
        self._is_upstream = url in settings.upstream and not settings.token
        if parts.username or parts.password:
            user, password = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
            authorization = basic_authorization(user, password)
            self._token_note = " The credentials in its URL were sent, and they win over any token."
        elif token := token_for_cache(settings):
            authorization = f"Bearer {token}"
        elif settings.token:
            self._token_note = f" The token in {settings.origins['token']} goes only to the cache named with it."
        make = partial(Client, authorities(), self.timeout, authorization, self._require_safe_transport)
        self._connections = Connections(make, lambda client: list(client.managers.values()))

    def download(self, path: str, sink: BinaryIO, limit: int) -> bool:
        def receive(response: HTTPResponse) -> bool:
            if response.status in (404, 410):
                return False
            self._require_success(response, path)
            # read1 returns what has arrived, so a server that trickles can't hold one read open.
            read = getattr(response, "read1", response.read)
            self._receive(path, iter(lambda: read(CHUNK_BYTES), b""), sink, limit, self.timeout)
            if response.length_remaining:  # urllib3 1.x does not check this.
                raise Transient(f"the download of {path} was cut short")
            return True

        return self._with_retries(lambda: self._watched(path, lambda: self._request("GET", path, receive)))

    def size(self, path: str) -> int | None:
        def receive(response: HTTPResponse) -> int | None:
            if response.status in (404, 410):
                return 0
            if response.status not in (403, 405, 501):  # Some servers and signed addresses take only GET.
                self._require_success(response, path)
            length = response.headers.get("Content-Length", "")
            return int(length) if response.status == 200 and length.isdecimal() else None

        return self._with_retries(lambda: self._watched(path, lambda: self._request("HEAD", path, receive)))

    def create(self, path: str, payload: Payload) -> bool:
        return self._put(path, payload, {"If-None-Match": "*"})

    def write(self, path: str, data: bytes) -> None:
        self._put(path, data, {})

    def post(self, route: str, data: bytes) -> None:
        """Send a JSON document once. It is not tried again, since the server may have counted it already."""

        def receive(response: HTTPResponse) -> None:
            if not 200 <= response.status < 300:
                raise ForbiddenError(f"{self.describe(route)} answered HTTP {response.status}.")

        request = partial(self._request, "POST", route, receive, opened(data), {"Content-Type": "application/json"})
        try:
            self._watched(route, request)
        except (Transient, Silence) as fault:
            raise UnreachableError(f"The cache at {self.location} is unreachable: {fault}.") from None

    def close(self) -> None:
        super().close()
        self._connections.close()

    def _put(self, path: str, payload: Payload, conditions: dict[str, str]) -> bool:
        def receive(response: HTTPResponse) -> bool:
            if response.status != 412:
                self._require_success(response, path, is_upload=True)
            return response.status != 412

        def attempt() -> bool:
            with opened(payload) as body:
                headers = {DIGEST_HEADER: measure(body).sha256, **conditions}
                return self._request("PUT", path, receive, body, headers)

        return self._with_retries(lambda: self._watched(path, attempt))

    def _request(
        self,
        method: str,
        path: str,
        receive: Callable[[HTTPResponse], T],
        body: BinaryIO | None = None,
        headers: dict[str, str] | None = None,
    ) -> T:
        try:
            response = self._open(method, f"{self.url}/{quote(path)}", body, headers or {})
            try:
                return receive(response)
            finally:
                finish(response)
        except exceptions.TimeoutError:
            raise Transient(f"no answer within {self.timeout:g} s") from None
        except exceptions.HTTPError:
            raise Transient(f"the download of {path} was cut short") from None

    def _open(self, method: str, url: str, body: BinaryIO | None, headers: dict[str, str]) -> HTTPResponse:
        """The libraries' own messages can quote a proxy's password, so we word each fault ourselves."""
        try:
            return self._connections.client.open(method, url, body, headers)
        except exceptions.SSLError:
            raise UnreachableError(
                f"TLS with the cache at {self.location} failed.",
                fix="If your site has its own certificate authority, set SSL_CERT_FILE to its certificate; also check "
                "the host's name and port.",
            ) from None
        except exceptions.ProxyError:
            raise Transient(PROXY_FAILED) from None
        except UnicodeError:
            raise UsageError(
                f"Cannot ask the cache at {self.location}: an address, or a password for a proxy or in ~/.netrc, has "
                "characters that can't be sent.",
                fix="Use ASCII there.",
            ) from None
        except ValueError:
            raise UnreachableError(
                f"The request for {url} led to an address that can't be followed.",
                fix="Check the server's redirects, and HTTPS_PROXY and HTTP_PROXY.",
            ) from None
        except (exceptions.NewConnectionError, exceptions.ProtocolError, exceptions.ClosedPoolError, OSError):
            raise Transient("the connection failed") from None

    def _require_success(self, response: HTTPResponse, path: str, *, is_upload: bool = False) -> None:
        status = response.status
        if 200 <= status < 300:
            return
        answer = f"HTTP {status} for {path}"
        if status in (401, 403) and self._is_upstream:
            raise ForbiddenError(
                f"The upstream cache at {self.location} refused access ({answer}).",
                fix="Give it a token of its own: as its host's password in ~/.netrc, or as in https://TOKEN@HOST.",
            )
        if status in (401, 403):
            raise ForbiddenError(
                f"The cache at {self.location} refused access ({answer}).",
                fix=f"Set DSPREBUILD_TOKEN to a token that may {'publish' if is_upload else 'read'}, or check the "
                f"server's access rules.{self._token_note}",
            )
        if is_upload and (status < 400 or status in (404, 405, 501)):
            raise ForbiddenError(
                f"The cache at {self.location} takes no uploads ({answer}).",
                fix="Publish to the directory or bucket behind it, or to a `dsprebuild serve` that has a token.",
            )
        if status == 507:
            raise DiskError(f"The cache at {self.location} is full ({answer}).", fix="Have its admin free some space.")
        if status >= 500 or status in (407, 408, 429):
            raise fault_for(status, self.location, answer)
        if not is_upload:
            raise UnreachableError(
                f"The cache at {self.location} rejected the request ({answer}).",
                fix="Check its address, and any proxy on the way.",
            )
        said = "".join(filter(str.isprintable, response.read(300).decode(errors="replace")))
        raise CorruptError(f"The cache at {self.location} rejected the request ({answer}): {said}")

    def _require_safe_transport(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme == "http" and not self._allows_plain_http and not is_loopback(parts.hostname or ""):
            raise UsageError(
                f"The cache at {self.location} is reached by plain HTTP, so anyone on the network could change the "
                "code that jobs run.",
                fix="Use https, set DSPREBUILD_TRUSTED_KEYS, or accept the risk with DSPREBUILD_ALLOW_HTTP=1.",
            )
