"""Define what a cache needs from its storage."""

from __future__ import annotations

import io
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NoReturn, TypeVar, Union

from ...errors import CorruptError, DiskError, DsprebuildError, ForbiddenError, UnreachableError, UsageError
from ...lazy import NamedTuple
from ...model.document import MAX_BYTES, RUN_VERIFY
from .watch import Silence, Watch, progress

CHUNK_BYTES = 2**18
ATTEMPTS = 3
PROXY_FAILED = "the proxy failed or refused its credentials (see HTTPS_PROXY, HTTP_PROXY and NO_PROXY)"
_SLOWEST_BYTES_PER_SECOND = 50_000
_REQUESTS_AT_ONCE = 8

Payload = Union[bytes, Path]
Item = TypeVar("Item")
T = TypeVar("T")


class Entry(NamedTuple):
    path: str
    size: int
    modified: float
    accessed: float = 0  # Only a directory knows it.


class Storage(ABC):
    """A storage holds files by relative path. A reader sees a whole file or none, and every failure raises."""

    url: str  # where pip reads it
    is_remote = True
    is_managed = False  # a server keeps the indexes, and clients can neither list nor delete

    def __init__(self, location: str, timeout: float) -> None:
        self.location = location  # This is safe to show, since it holds no credentials.
        self.timeout = timeout
        self._watch = Watch(timeout)

    @abstractmethod
    def download(self, path: str, sink: BinaryIO, limit: int) -> bool:
        """Replace the contents of `sink` with a file of at most `limit` bytes. Return False if it is absent."""

    @abstractmethod
    def create(self, path: str, payload: Payload) -> bool:
        """Write a file unless it exists. Return False if it does."""

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Write or replace a file."""

    def delete(self, path: str) -> None:
        """Remove a file, if it exists."""
        self._refuse()

    def files(self, folder: str) -> Iterator[Entry]:
        """Yield every file at any depth below a folder, whose name ends in a slash."""
        self._refuse()

    def folders(self, folder: str) -> list[str]:
        """Return the names of the folders directly in a folder."""
        self._refuse()

    def paths(self, folder: str) -> Iterator[str]:
        """Yield the paths of `files`, which a directory can give several times faster without sizes and times."""
        return (entry.path for entry in self.files(folder))

    def update(self, path: str, derive: Callable[[bytes | None], bytes]) -> bool:
        """Replace a file with what `derive` makes of it, unless another writer gets in between.

        Return True if the file was already what `derive` made, and so was left alone.
        """
        current = self.read(path)
        if (derived := derive(current)) != current:
            self.write(path, derived)
        return derived == current

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes | None:
        sink = io.BytesIO()
        return sink.getvalue() if self.download(path, sink, limit) else None

    def save(self, path: str, file: Path, limit: int) -> bool:
        with file.open("wb", buffering=0) as sink:
            return self.download(path, sink, limit)

    def batched(self, folder: str, reads: Callable[[], T]) -> T:
        """Run many small reads of one folder. A directory makes them all in one trip to its helper thread."""
        return reads()

    def for_each(self, action: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """Work on several files. Threads pay only where the storage is remote, and most time goes to waiting."""
        if not self.is_remote:
            return list(map(action, items))
        from concurrent.futures import ThreadPoolExecutor  # It is slow to import, and a job has no use for it.

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(action, items))

    def close(self) -> None:
        """Give up every connection and helper thread. The storage can be used again afterwards."""
        self._watch.close()

    def size(self, path: str) -> int | None:
        """Return a file's size without downloading it: 0 if it is absent, and None if that can't be told."""
        with suppress(ForbiddenError):  # A node need not have the right to list a bucket.
            return next((entry.size for entry in self.files(path.rpartition("/")[0] + "/") if entry.path == path), 0)
        return None

    def require_made(self) -> None:  # noqa: B027 (Only a directory is made by writing to it.)
        """Raise if writing would make a job the owner of a cache that other users can reach."""

    def require_closed(self) -> None:  # noqa: B027 (Only a directory shows its rights.)
        """Raise if every user can write the cache."""

    def copies_of(self, path: str) -> list[str]:
        """Return every name under which this storage keeps a file."""
        return [path]

    def links(self, folder: str) -> Iterator[str]:
        """Yield the symbolic links at or below a folder. Only a directory has any."""
        return iter(())

    def paths_and_links(self, folder: str) -> tuple[list[str], list[str]]:
        """Return both `paths` and `links`, which a directory finds in one walk."""
        return list(self.paths(folder)), []

    def is_linked(self, path: str) -> bool:
        """Tell whether a file is a symbolic link, or lies behind one."""
        return False

    def describe(self, path: str) -> str:
        return f"{self.location.rstrip('/')}/{path}"

    def _refuse(self) -> NoReturn:
        """What is reached by known paths alone can neither list nor delete."""
        raise UsageError(
            "This cannot be done over HTTP.", fix=f"Give --cache the directory or bucket behind {self.location}."
        )

    def _receive(self, path: str, chunks: Iterable[bytes], sink: BinaryIO, limit: int, grace: float) -> None:
        """Copy a download to `sink`, and give up on one that is too large or only trickles."""
        progress()  # If this call was given up, the next attempt may be filling the sink by now.
        started, size = time.monotonic(), 0
        with self._saving(path, sink):
            sink.seek(0)
            sink.truncate()
        for chunk in chunks:
            progress()
            size += len(chunk)
            if size > limit:
                raise CorruptError(
                    f"{self.describe(path)} is larger than the {limit:,} bytes it may have.", fix=RUN_VERIFY
                )
            if time.monotonic() - started > grace + size / _SLOWEST_BYTES_PER_SECOND:
                raise Transient("the download is slower than 50 kB a second")
            with self._saving(path, sink):
                while chunk:  # On a full disk, an unbuffered write takes a part and raises nothing.
                    chunk = chunk[sink.write(chunk) :]
                sink.flush()

    @contextmanager
    def _saving(self, path: str, sink: BinaryIO) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(
                f"Cannot save {self.describe(path)} as {sink.name}: {error.strerror}.",
                fix="Free some space there, then try again.",
            ) from None


class Transient(Exception):
    """Another attempt may not meet this fault."""


class Throttled(Transient):
    """The server asks for fewer requests. Cloudflare R2 takes only one write a second to a key."""


class RemoteStorage(Storage):
    """Across the network a request is tried again, and every failure becomes one of our errors."""

    def _watched(self, path: str, request: Callable[[], T]) -> T:
        # A socket's timeout starts anew with each byte. Two of them leave time to connect to a host's second address.
        return self._watch.run(request, self.describe(path), timeouts=2)

    def _with_retries(self, action: Callable[[], T]) -> T:
        attempt = 1
        while True:
            try:
                return action()
            except (Transient, Silence) as fault:
                if attempt == ATTEMPTS:
                    raise UnreachableError(
                        f"The cache at {self.location} is unreachable: {fault} ({ATTEMPTS} attempts).",
                        fix="Check the address, the network and the server, then try again.",
                    ) from None
                pause(attempt, is_throttled=isinstance(fault, Throttled))
            except DsprebuildError:
                raise
            except Exception as error:  # Its text is left out, since that can quote a password.
                raise UnreachableError(
                    f"A request to the cache at {self.location} failed with {type(error).__name__}.",
                    fix="Check that the address is a cache's, and what any proxy on the way answers.",
                ) from None
            attempt += 1


def fault_for(status: int, location: str, answer: str) -> Exception:
    """Return what to raise for a proxy's refusal, or for an answer that another attempt may not get."""
    if status != 407:
        return (Throttled if status == 429 else Transient)(f"the server answered {answer}")
    return UnreachableError(
        f"The proxy on the way to {location} wants credentials (HTTP 407).",
        fix="Give them in HTTPS_PROXY or HTTP_PROXY as http://USER:PASSWORD@PROXY, or list the cache in NO_PROXY.",
    )


def pause(attempt: int, *, is_throttled: bool = False) -> None:
    """The jitter keeps a cluster's nodes from coming back all at once."""
    time.sleep(is_throttled + random.uniform(0.1, 0.4) * 2**attempt)


class _Upload(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        progress()
        return super().read(size)


def opened(payload: Payload) -> BinaryIO:
    """Open a stream whose every read counts as progress, so that a long upload is not taken for silence."""
    try:
        return _Upload(io.FileIO(payload) if isinstance(payload, Path) else io.BytesIO(payload))
    except OSError as error:
        raise DiskError(f"Cannot read {payload!s}: {error.strerror}.", fix="Check that file, then try again.") from None
