"""Set up boto3's client, and put its errors in our words."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import boto3
import botocore.session
import urllib3
from botocore import exceptions
from botocore.config import Config
from botocore.credentials import Credentials

from ...errors import DiskError, ForbiddenError, UnreachableError, UsageError
from .base import PROXY_FAILED, Transient, fault_for
from .connections import interruptible
from .location import without_credentials

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
)
_CUT_SHORT = (exceptions.IncompleteReadError, exceptions.ResponseStreamingError, urllib3.exceptions.ProtocolError)


class Client(NamedTuple):
    s3: S3Client
    credentials: Credentials | None

    @property
    def session(self) -> Any:
        return self.s3._endpoint.http_session  # type: ignore[attr-defined]  # There is no public way to its pools.

    def pool_managers(self) -> list[urllib3.PoolManager]:
        return [self.session._manager, *self.session._proxy_managers.values()]


def new_session(timeout: float) -> botocore.session.Session:
    """By default botocore gives an EC2 node's credentials one attempt of 1 s, which a busy node can miss."""
    defaults = {"metadata_service_num_attempts": 2, "metadata_service_timeout": max(1, int(timeout / 3))}
    # Each setting is its name in the AWS configuration file, its variable, its default and its type.
    return botocore.session.Session(
        {name: (name, f"AWS_{name.upper()}", value, int) for name, value in defaults.items()}
    )


def new_client(location: str, timeout: float) -> Client:
    config = Config(
        connect_timeout=timeout,
        read_timeout=timeout,
        retries={"total_max_attempts": 1},  # Our own attempts also cover a download's body.
        # Many S3 servers reject the newer checksums, and we check SHA-256 ourselves.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        max_pool_connections=64,
    )
    try:
        session = new_session(timeout)
        s3 = boto3.session.Session(botocore_session=session).client("s3", config=config)
        # Asking the session would repeat a search that found nothing, and wait for it again.
        client = Client(s3, s3._get_credentials())  # type: ignore[attr-defined]
    except (exceptions.BotoCoreError, ValueError, OSError) as error:
        reason = without_credentials(str(error))  # It can quote the endpoint.
        raise UsageError(f"Cannot open {location}: {reason}.", fix="Check your AWS settings.") from None
    pool_classes = client.session._pool_classes_by_scheme  # All of its managers share this table.
    pool_classes.update(interruptible(pool_classes))
    return client


@contextmanager
def explaining(location: str, url: str, path: str, timeout: float) -> Iterator[None]:
    """Turn what boto3 raises into one of our errors, or into Transient where another attempt may help."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _explain_answer(error, location, url, path) from None
    except _NO_CREDENTIALS:
        raise ForbiddenError(
            f"No valid AWS credentials were found for {location}.",
            fix=f"Set AWS_PROFILE or AWS_ACCESS_KEY_ID, log in again, or read a public bucket as {url}.",
        ) from None
    except exceptions.ParamValidationError:
        raise UsageError(f"{location} is not a valid bucket.", fix="Write s3://BUCKET/PREFIX.") from None
    except exceptions.SSLError:
        raise UnreachableError(f"TLS with {url} failed.", fix="Check AWS_CA_BUNDLE.") from None
    except (exceptions.ReadTimeoutError, exceptions.ConnectTimeoutError, urllib3.exceptions.TimeoutError):
        raise Transient(f"no answer within {timeout:g} s") from None
    except exceptions.ProxyConnectionError:
        raise Transient(PROXY_FAILED) from None
    except exceptions.EndpointConnectionError:
        raise Transient(f"the connection to {url} failed") from None
    except _CUT_SHORT:
        raise Transient(f"the download of {path} was cut short") from None
    except (exceptions.BotoCoreError, urllib3.exceptions.HTTPError) as error:
        raise Transient(f"the request for {path} failed with {type(error).__name__}") from None


def _explain_answer(error: exceptions.ClientError, location: str, url: str, path: str) -> Exception:
    status, code = status_of(error), code_of(error)
    answer = f"HTTP {status} {code} for {path}" if code.isalpha() else f"HTTP {status} for {path}"
    if code == "NoSuchBucket":
        return UnreachableError(f"The bucket of {location} does not exist.", fix="Check its name, or create it.")
    if status == 507:
        return DiskError(f"The storage behind {location} is full ({answer}).", fix="Free some space.")
    if status >= 500 or status in (407, 408, 409, 429) or code in ("SlowDown", "RequestTimeout"):
        return fault_for(429 if code == "SlowDown" else status, location, answer)
    if status in (404, 405) or (status == 400 and "Name" in code):
        return UnreachableError(f"{url} is not a usable bucket ({answer}).", fix="Check its name and the endpoint.")
    return ForbiddenError(
        f"The cache at {location} refused access ({answer}).", fix="Check your AWS credentials and the bucket's policy."
    )


def status_of(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)


def code_of(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code") or ""
