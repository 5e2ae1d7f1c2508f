"""Answer the simple repository API, in HTML and in JSON (PEPs 503, 691 and 714)."""

import html
import json
from contextlib import suppress
from functools import lru_cache
from html.parser import HTMLParser
from urllib.parse import unquote

import mimeparse

from dsprebuild.cache.index import html_page

from .downloads import Body

HTML = "text/html"
JSON = "application/vnd.pypi.simple.v1+json"
# Where a client likes several equally, it gets the last: `*/*` comes from curl and from old clients.
_OFFERS = (JSON, "application/vnd.pypi.simple.v1+html", HTML)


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
