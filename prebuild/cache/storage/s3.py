"""Store a cache in an S3 bucket, with boto3's usual credentials, profiles and endpoint settings."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar
from urllib.parse import quote

from botocore.exceptions import ClientError

from ...backports import cache, removeprefix, removesuffix
from ...errors import DsprebuildError
from ...lazy import cached_property
from ...messages import say
from ...model import document
from ...settings import Settings
from ..layout import WHEELS, in_every_root
from .base import CHUNK_BYTES, Entry, Payload, RemoteStorage, Transient, opened, pause
from .connections import Connections
from .location import without_credentials
from .s3_client import Client, code_of, explaining, new_client, status_of

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

NO_FOLDER_PAGES = ".no-folder-pages.json"  # marks a bucket that refuses data under a name that ends in a slash
_CONTENT_TYPES = {"html": "text/html", "json": "application/json"}
_AWS_ENDPOINT = r"(https://s3(?:\.dualstack)?)(?:\.[a-z0-9-]+)?(\.amazonaws\.com(?:\.cn)?)"
# These are the ways to say "only if unchanged", best first. Ceph and DigitalOcean refuse an ETag in quotes.
_CONDITIONS: list[Callable[[str], dict[str, str]]] = [
    lambda etag: {"IfMatch": etag},
    lambda etag: {"IfMatch": etag.strip('"')},
    lambda etag: {},
]
T = TypeVar("T")


class _Put(Enum):
    STORED = auto()
    UNMET = auto()  # the store says that the condition does not hold
    LOST = auto()  # another writer got in between
    THROTTLED = auto()
    IMPOSSIBLE = auto()  # the store can't hold data under this name


class S3Storage(RemoteStorage):
    def __init__(self, bucket: str, prefix: str, settings: Settings) -> None:
        super().__init__(f"s3://{bucket}/{prefix}".rstrip("/"), settings.timeout)
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._connections = Connections(partial(new_client, self.location, settings.timeout), Client.pool_managers)
        self._endpoint = without_credentials(self._client.meta.endpoint_url).rstrip("/")
        self._conditions = _CONDITIONS
        self._say_once = cache(say)

    @cached_property
    def url(self) -> str:
        """AWS sends boto3 on to the bucket's region, but not pip, so there the bucket is asked where it is."""
        if aws := re.fullmatch(_AWS_ENDPOINT, self._endpoint):
            with suppress(DsprebuildError):
                if re.fullmatch("[a-z0-9-]+", region := self._call("", self._region)):
                    return self._url_at(f"{aws[1]}.{region}{aws[2]}")
        return self._url_at(self._endpoint)

    def download(self, path: str, sink: BinaryIO, limit: int) -> bool:
        return self._get(path, sink, limit) is not None

    def create(self, path: str, payload: Payload) -> bool:
        # Looking first protects published files on a store that ignores the condition, and saves the upload.
        return not self._exists(path) and self._put(path, payload, IfNoneMatch="*") is _Put.STORED

    def write(self, path: str, data: bytes) -> None:
        for copy in self.copies_of(path):
            self._put(copy, data)

    def update(self, path: str, derive: Callable[[bytes | None], bytes]) -> bool:
        settled = [self._update(copy, derive) for copy in self.copies_of(path)]
        if _is_page(path) and not self._has_folder_pages:
            self._say_once(
                f"{self.location} cannot hold the pages that pip reads. Nodes are not affected. "
                "For pip and uv, put `dsprebuild serve` in front of it."
            )
        return all(settled)

    def delete(self, path: str) -> None:
        for copy in reversed(self.copies_of(path)):  # The listed one goes last, so that a kill hides nothing.
            self._call(copy, partial(self._client.delete_object, **self._key(copy)))

    def copies_of(self, path: str) -> list[str]:
        """A bucket serves no index.html for a folder, so pip needs a page under the folder's own name too."""
        return [path, removesuffix(path, "index.html")] if _is_page(path) and self._has_folder_pages else [path]

    def files(self, folder: str) -> Iterator[Entry]:
        for page in self._pages(folder):
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # Such a key is a page's copy, or a folder that a console made.
                    yield Entry(removeprefix(item["Key"], self._prefix), item["Size"], item["LastModified"].timestamp())

    def folders(self, folder: str) -> list[str]:
        pages = self._pages(folder, Delimiter="/")
        return [item["Prefix"].split("/")[-2] for page in pages for item in page.get("CommonPrefixes", [])]

    def close(self) -> None:
        super().close()
        self._connections.close()

    @property
    def _client(self) -> S3Client:
        return self._connections.client.s3

    @cached_property
    def _has_folder_pages(self) -> bool:
        """The bucket itself keeps the answer, since `verify` must know it without writing."""
        return not self._exists(NO_FOLDER_PAGES)

    def _url_at(self, endpoint: str) -> str:
        return f"{endpoint}/{self._bucket}/{quote(self._prefix)}".rstrip("/")

    def _region(self) -> str:
        try:
            answer = self._client.head_bucket(Bucket=self._bucket)["ResponseMetadata"]["HTTPHeaders"]
        except ClientError as error:  # A refusal names the region too.
            answer = error.response["ResponseMetadata"]["HTTPHeaders"]
        return answer.get("x-amz-bucket-region", "")

    def _pages(self, folder: str, **options: Any) -> Iterator[Any]:
        """Ask for one page at a time, so that each has its own attempts and a large listing is never held whole."""
        options.update({"Bucket": self._bucket, "Prefix": self._prefix + folder})

        def attempt() -> Any:
            page = self._client.list_objects_v2(**options)
            # Anything else would pass for a short listing, and whoever derives an index from that unlists artifacts.
            token = page.get("NextContinuationToken")
            if "IsTruncated" not in page or (page["IsTruncated"] and token in (None, options.get("ContinuationToken"))):
                raise Transient(f"the listing of {folder} is incomplete")
            return page

        while True:
            yield (page := self._call(folder, attempt))
            if not page["IsTruncated"]:
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _get(self, path: str, sink: BinaryIO, limit: int) -> str | None:
        """Return the file's ETag, or None if it is absent."""

        def attempt() -> str | None:
            try:
                found = self._client.get_object(**self._key(path))
            except self._client.exceptions.NoSuchKey:
                return None
            with closing(found["Body"]) as body:
                # urllib3's read1 returns what has arrived, so a server that trickles can't hold one read open.
                read = getattr(getattr(body, "_raw_stream", None), "read1", body.read)
                self._receive(path, iter(partial(read, CHUNK_BYTES), b""), sink, limit, self.timeout)
            if sink.tell() < found.get("ContentLength", 0):
                raise Transient(f"the download of {path} was cut short")
            return found.get("ETag", "")

        return self._call(path, attempt)

    def _exists(self, path: str) -> bool:
        def attempt() -> bool:
            try:
                self._client.head_object(**self._key(path))
            except ClientError as error:
                if status_of(error) in (403, 404):  # HEAD gives no reason, but the PUT that follows does.
                    return False
                raise
            return True

        return self._call(path, attempt)

    def _update(self, path: str, derive: Callable[[bytes | None], bytes]) -> bool:
        sink = io.BytesIO()
        etag = self._get(path, sink, document.MAX_BYTES)
        current = None if etag is None else sink.getvalue()
        if (derived := derive(current)) == current:
            return True
        if etag is None:
            self._put(path, derived, is_update=True, IfNoneMatch="*")
        else:
            self._replace(path, derived, etag)
        return False

    def _replace(self, path: str, data: bytes, etag: str) -> None:
        """A refusal although the file is unchanged shows that the store wants the condition put another way."""
        conditions = self._conditions
        for number, condition in enumerate(conditions):
            outcome = self._put(path, data, is_update=True, **condition(etag))
            if outcome is _Put.STORED:
                self._conditions = conditions[number:]
            if outcome is not _Put.UNMET or self._get(path, io.BytesIO(), document.MAX_BYTES) != etag:
                return

    def _put(self, path: str, payload: Payload, *, is_update: bool = False, **condition: Any) -> _Put:
        """An update that meets another writer is not repeated, since its caller must read the file again anyway."""

        def attempt() -> _Put:
            try:
                with opened(payload) as body:
                    self._client.put_object(**self._key(path), Body=body, **_headers_of(path), **condition)
            except ClientError as error:
                code, status = code_of(error), status_of(error)
                if code == "NotImplemented" and condition:
                    condition.clear()
                    return attempt()
                if code in ("PreconditionFailed", "NoSuchKey"):
                    return _Put.UNMET
                if code == "DirectoryObjectContainsData" and path.endswith("/"):  # A file gateway says so.
                    return _Put.IMPOSSIBLE
                if status == 429 and is_update:
                    return _Put.THROTTLED
                if status == 409 and "IfMatch" in condition:
                    return _Put.LOST
                raise
            return _Put.STORED

        outcome = self._call(path, attempt)
        if outcome is _Put.THROTTLED:
            self._say_once(f"Waiting for {self.location}, which limits how often a file may be written.")
            pause(1, is_throttled=True)
        if outcome is _Put.IMPOSSIBLE:
            self._has_folder_pages = False
            self.create(NO_FOLDER_PAGES, document.dump())
        return outcome

    def _key(self, path: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + path}

    def _call(self, path: str, request: Callable[[], T]) -> T:
        def attempt() -> T:
            with explaining(self.location, self._url_at(self._endpoint), path, self.timeout):
                # Renewing credentials can ask the user for a code, so it is kept out of the time limit.
                if credentials := self._connections.client.credentials:
                    credentials.get_frozen_credentials()
                try:
                    return self._watched(path, request)
                finally:
                    if not credentials:  # A client never looks for them twice, and they may be there next time.
                        self._connections.forget()

        return self._with_retries(attempt)


def _is_page(path: str) -> bool:
    return path.endswith("/index.html")


def _headers_of(path: str) -> dict[str, Any]:
    suffix = "html" if path.endswith("/") else path.rpartition(".")[2]
    # Unless told otherwise, uv keeps a page for ten minutes and a CDN keeps an index for longer.
    lifetime = {} if path.startswith(tuple(in_every_root(WHEELS))) else {"CacheControl": "no-cache"}
    return {"ContentType": _CONTENT_TYPES.get(suffix, "application/octet-stream"), **lifetime}
