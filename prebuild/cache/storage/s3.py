"""A cache in an S3 bucket, with boto3's usual credentials, profiles and endpoint settings."""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

import boto3
import urllib3
from botocore import exceptions
from botocore.config import Config

from ...errors import DiskError, ForbiddenError, UnreachableError, UsageError
from ...settings import Settings
from .base import CHUNK_BYTES, Entry, Payload, Storage, Transient, opened

_CONTENT_TYPES = {"html": "text/html", "json": "application/json"}
T = TypeVar("T")


class S3Storage(Storage):
    def __init__(self, bucket: str, prefix: str, settings: Settings) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._timeout = settings.timeout
        self.location = f"s3://{bucket}/{prefix}".rstrip("/")
        config = Config(
            connect_timeout=settings.timeout,
            read_timeout=settings.timeout,
            retries={"total_max_attempts": 1},  # ours also cover a download's body
            # Many S3 servers reject the newer checksums, and we check SHA-256 ourselves.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            max_pool_connections=64,
        )
        try:
            self._client = boto3.session.Session().client("s3", config=config)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise UsageError(f"Cannot open {self.location}: {error}. Check your AWS settings.") from None
        self.url = f"{self._client.meta.endpoint_url.rstrip('/')}/{bucket}/{quote(prefix)}".rstrip("/")

    def download(self, path: str, sink: BinaryIO, limit: int) -> bool:
        def attempt() -> bool:
            try:
                body = self._client.get_object(**self._key(path))["Body"]
            except self._client.exceptions.NoSuchKey:
                return False
            try:
                self._receive(path, body.iter_chunks(CHUNK_BYTES // 4), sink, limit, self._timeout)
            finally:
                body.close()
            return True

        return self._call(path, attempt)

    def create(self, path: str, payload: Payload) -> bool:
        return self._put(path, payload, IfNoneMatch="*")

    def write(self, path: str, data: bytes) -> None:
        self._put(path, data)

    def update(self, path: str, derive: Callable[[bytes | None], bytes]) -> bool:
        # A bucket serves no index.html for a folder, so pip needs a page under the folder's own name too.
        paths = [path, path.removesuffix("index.html")] if path.endswith("/index.html") else [path]
        settled = [self._update(path, derive) for path in paths]
        return all(settled)

    def delete(self, path: str) -> None:
        self._call(path, lambda: self._client.delete_object(**self._key(path)))

    def files(self, folder: str) -> Iterator[Entry]:
        for page in self._pages(folder):
            for item in page.get("Contents", []):
                path = item["Key"].removeprefix(self._prefix)
                yield Entry(path, item["Size"], item["LastModified"].timestamp())

    def folders(self, folder: str) -> list[str]:
        pages = self._pages(folder, Delimiter="/")
        return [item["Prefix"].split("/")[-2] for page in pages for item in page.get("CommonPrefixes", [])]

    def _pages(self, folder: str, **options: Any) -> list[Any]:
        listing = self._client.get_paginator("list_objects_v2")
        options |= {"Bucket": self._bucket, "Prefix": self._prefix + folder}
        return self._call(folder, lambda: list(listing.paginate(**options)))

    def _update(self, path: str, derive: Callable[[bytes | None], bytes]) -> bool:
        def read() -> tuple[bytes | None, dict[str, str]]:
            try:
                found = self._client.get_object(**self._key(path))
            except self._client.exceptions.NoSuchKey:
                return None, {"IfNoneMatch": "*"}
            return found["Body"].read(), {"IfMatch": found["ETag"]}

        current, condition = self._call(path, read)
        if (derived := derive(current)) != current:
            self._put(path, derived, **condition)
        return derived == current

    def _put(self, path: str, payload: Payload, **condition: Any) -> bool:
        suffix = "html" if path.endswith("/") else path.rpartition(".")[2]
        content_type = _CONTENT_TYPES.get(suffix, "application/octet-stream")

        def attempt() -> bool:
            try:
                with opened(payload) as body:
                    self._client.put_object(**self._key(path), Body=body, ContentType=content_type, **condition)
            except exceptions.ClientError as error:
                code = error.response.get("Error", {}).get("Code")
                if code == "NotImplemented" and condition:
                    return self._put(path, payload)
                if code in ("PreconditionFailed", "NoSuchKey"):
                    return False
                raise
            return True

        return self._call(path, attempt)

    def _key(self, path: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + path}

    def _call(self, path: str, action: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return action()
            except exceptions.ClientError as error:
                raise self._explain(error, path) from None
            except (exceptions.NoCredentialsError, exceptions.CredentialRetrievalError):
                raise ForbiddenError(
                    f"No AWS credentials were found for {self.location}. Set AWS_PROFILE or "
                    f"AWS_ACCESS_KEY_ID, or read a public bucket as {self.url}."
                ) from None
            except exceptions.ParamValidationError:
                raise UsageError(f"{self.location} is not a valid bucket. Write s3://BUCKET/PREFIX.") from None
            except exceptions.SSLError:
                raise UnreachableError(f"TLS with {self.url} failed. Check AWS_CA_BUNDLE.") from None
            except (exceptions.ReadTimeoutError, exceptions.ConnectTimeoutError):
                raise Transient(f"no answer within {self._timeout:g} s") from None
            except (exceptions.BotoCoreError, urllib3.exceptions.HTTPError) as error:
                raise Transient(f"the request for {path} failed with {type(error).__name__}") from None

        return self._with_retries(attempt)

    def _explain(self, error: exceptions.ClientError, path: str) -> Exception:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = error.response.get("Error", {}).get("Code", "")
        answer = f"HTTP {status} {code} for {path}"
        if code == "NoSuchBucket":
            return UnreachableError(f"The bucket of {self.location} does not exist. Check its name, or create it.")
        if status == 507:
            return DiskError(f"The storage behind {self.location} is full ({answer}). Free some space.")
        if status >= 500 or status in (408, 409, 429):
            return Transient(f"the server answered {answer}")
        return ForbiddenError(
            f"The cache at {self.location} refused access ({answer}). Check your AWS credentials and "
            "the bucket's policy."
        )
