"""Give each upload and download in progress a private temporary folder."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "dsprebuild-serve-"
_LOCK = "held-by-a-dsprebuild-server"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield this server's folder in TMPDIR. Those of killed servers are known by a lock that is free, and removed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):
            if lock.parent.lstat().st_uid == os.geteuid():
                with lock.open("r+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(lock.parent)
    temporary = tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)
    with temporary as folder, (draft := Path(folder, f"{_LOCK}.draft")).open("w") as file:
        with suppress(OSError):  # The file gets its name only once it is locked.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.rename(draft.with_name(_LOCK))
        yield Path(folder)


def draft_folder(scratch: Path) -> "tempfile.TemporaryDirectory[str]":
    """Make a folder in `scratch`, and `scratch` itself again if a cleaner of /tmp took it while the server was idle."""
    scratch.mkdir(0o700, exist_ok=True)
    if scratch.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{scratch} now belongs to another user. Start the server again.")
    return tempfile.TemporaryDirectory(dir=scratch)
