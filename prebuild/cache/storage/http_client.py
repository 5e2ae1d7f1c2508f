"""Send one request to a web server: through the right proxy, along its redirects, and with its own password.

This uses urllib3, because importing requests would take a third of an empty node's first load. Only a user who has a
proxy or a netrc file pays for that import, and gets them read as pip reads them.
"""

from __future__ import annotations

import base64
import os
import ssl
from collections.abc import Callable
from typing import Any, BinaryIO, cast
from urllib.parse import quote, urldefrag, urljoin, urlsplit

from urllib3 import HTTPResponse, PoolManager

from ...errors import UsageError
from .connections import interruptible
from .location import is_loopback, server_of

_URL_SIGNS = "!#$%&'()*+,/:;=?@[]~"  # Any other is encoded. Parsers disagree on the host of a URL with a backslash.
_MAX_REDIRECTS = 30
_KEPT_CONNECTIONS = 10


class Client:
    """`vet` sees each address that a redirect leads to, and raises if it may not be asked."""

    def __init__(self, authorities: str, timeout: float, authorization: str, vet: Callable[[str], None]) -> None:
        self.managers: dict[str, PoolManager] = {}  # by proxy
        self._tls: dict[str, Any] = {"ca_cert_dir" if os.path.isdir(authorities) else "ca_certs": authorities}
        self._options = {"timeout": timeout, "retries": False, "preload_content": False, "decode_content": False}
        self._authorization = authorization
        self._vet = vet

    def open(self, method: str, url: str, body: BinaryIO | None, headers: dict[str, str]) -> HTTPResponse:
        """Return the answer, with its body unread. An address that can't be followed is a ValueError."""
        authorization = self._authorization
        if body:
            headers = {**headers, "Content-Length": str(body.seek(0, os.SEEK_END))}
            body.seek(0)
        for _ in range(_MAX_REDIRECTS + 1):
            sent = {"Accept": "*/*", **headers}
            if credentials := authorization or _from_netrc(url):
                sent["Authorization"] = credentials
            send = self._manager_for(_proxy_for(url)).urlopen
            response = cast("HTTPResponse", send(method, url, redirect=False, body=body, headers=sent, **self._options))
            if body or not (location := response.get_redirect_location()):
                return response
            finish(response)
            target = urldefrag(urljoin(url, quote(location, _URL_SIGNS, "latin-1"))).url
            if not target.lower().startswith(("http://", "https://")):
                break
            self._vet(target)
            url, authorization = target, authorization if _is_same_server(url, target) else ""
        raise ValueError("The redirects lead nowhere.")

    def _manager_for(self, proxy: str) -> PoolManager:
        if proxy not in self.managers:
            if proxy:
                from requests.adapters import HTTPAdapter

                manager = HTTPAdapter().proxy_manager_for(proxy, **self._tls)
            else:
                manager = PoolManager(maxsize=_KEPT_CONNECTIONS, **self._tls)
            manager.pool_classes_by_scheme = interruptible(manager.pool_classes_by_scheme)
            self.managers.setdefault(proxy, manager)
        return self.managers[proxy]


def finish(response: HTTPResponse) -> None:
    """Give up an answer. Its connection is used again only if the body was read to its end."""
    response.close()
    response.release_conn()


def basic_authorization(user: bytes, password: bytes) -> str:
    return "Basic " + base64.b64encode(user + b":" + password).decode()


def authorities() -> str:
    """Return the file or the folder of the certificate authorities that this site trusts."""
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if path := os.environ.get(name):
            if not os.path.exists(path):
                raise UsageError(f"{name} names {path}, which does not exist.", fix="Correct it or unset it.")
            return path
    if path := ssl.get_default_verify_paths().cafile:
        return path
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    return DEFAULT_CA_BUNDLE_PATH


def _is_same_server(url: str, target: str) -> bool:
    """A step from HTTP up to HTTPS on the usual ports stays there too."""
    before, after = server_of(url), server_of(target)
    return before == after or bool(before and before[::2] == ("http", 80) and after == ("https", before[1], 443))


def _proxy_for(url: str) -> str:
    """Return the proxy for an address. Plain HTTP is trusted on loopback, so such a request never leaves the host."""
    if is_loopback(urlsplit(url).hostname or "") or not any(name.lower().endswith("_proxy") for name in os.environ):
        return ""
    from requests.utils import get_environ_proxies, prepend_scheme_if_needed, select_proxy

    proxy = select_proxy(url, get_environ_proxies(url))
    return prepend_scheme_if_needed(proxy, "http") if proxy else ""  # type: ignore[no-untyped-call]


def _from_netrc(url: str) -> str:
    files = [os.environ.get("NETRC", ""), "~/.netrc", "~/_netrc"]
    if not any(os.path.exists(os.path.expanduser(file)) for file in files):
        return ""
    from requests.utils import get_netrc_auth

    found = get_netrc_auth(url)
    return basic_authorization(*(part.encode("latin-1") for part in found)) if found else ""
