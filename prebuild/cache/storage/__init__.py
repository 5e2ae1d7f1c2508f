"""A cache lives in a directory, in a bucket or behind a server. Each storage loads its libraries only when used."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...errors import UsageError, needing_extra
from ...settings import Settings
from ...settings.values import unset_variable
from .base import Storage
from .directory import DirectoryStorage
from .location import without_credentials


def open_storage(settings: Settings) -> Storage:
    """Open the storage that the `cache` setting names. This makes no request."""
    location = settings.cache
    if unset := unset_variable(location):
        raise UsageError(
            f"The cache {location} starts with ${unset}, which is not set here.", fix="Write the path out."
        )
    if "://" not in location:
        return DirectoryStorage(Path(location), settings.timeout)
    try:
        url = urlsplit(location)
        is_valid = url.port != 0 and "@" not in url.path + url.fragment and not url.query
    except ValueError:
        url, is_valid = urlsplit(""), False
    folder = unquote(url.path)
    if url.scheme == "file" and url.netloc in ("", "localhost") and folder.startswith("/") and folder.isprintable():
        return DirectoryStorage(Path(folder), settings.timeout)
    if is_valid and url.scheme in ("http", "https") and url.hostname:
        from .http import HttpStorage

        return HttpStorage(location, settings)
    if is_valid and url.scheme == "s3" and url.netloc and url.username is None:
        with needing_extra("s3", "An s3:// cache"):
            from .s3 import S3Storage

        return S3Storage(url.netloc, url.path.strip("/"), settings)
    shown = without_credentials(location)
    unshown = "" if shown == location else " It takes no ?query, and a password in it must be percent-encoded."
    raise UsageError(
        f"{shown!r} is not a cache location.",
        fix=f"Give a directory, file:///PATH, s3://BUCKET/PREFIX or https://HOST/PATH.{unshown}",
    )
