"""Telling what was loaded and what was not: on standard error, and in the audit log."""

import os
import sys
import time
from contextlib import suppress

from ..errors import DsprebuildError, MissError
from ..messages import say
from ..model import document
from ..model.selection import OpRequest
from ..settings import Settings
from .store import LocalArtifact


def to_standard_error(message: str) -> None:
    """One write keeps ranks from splitting each other's lines. A job may have closed or replaced the stream."""
    with suppress(Exception):
        sys.stderr.write(f"dsprebuild: {message}\n")


class Journal:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def loaded(self, local: LocalArtifact) -> None:
        artifact = local.artifact
        if self._settings.log == "info":
            say(f"loaded {artifact} from the {local.source} at {local.main_file}")
        sha256 = artifact.manifest.files[artifact.manifest.main_file].sha256
        self._append(
            "load",
            artifact.op,
            artifact=artifact.id,
            source=local.source,
            file=str(local.main_file),
            sha256=sha256,
        )

    def failed(self, request: OpRequest, error: DsprebuildError, *, compiles: bool, is_swallowed: bool) -> None:
        is_miss = isinstance(error, MissError)
        if compiles and (self._settings.log == "info" or not is_miss):
            say(f"the job will compile {request.op} itself. {error}")
        elif not compiles and is_swallowed:
            say(str(error))
        self._append("miss" if is_miss else "error", request.op, error=type(error).__name__, message=str(error))

    def _append(self, event: str, op: str, **details: str) -> None:
        if not (file := self._settings.audit_log):
            return
        line = document.dump(
            event=event,
            op=op,
            time=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            host=os.uname().nodename,
            uid=os.geteuid(),
            pid=os.getpid(),
            rank=os.environ.get("RANK"),
            job=os.environ.get("SLURM_JOB_ID"),
            **details,
        )
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK  # A pipe with no reader must not block.
            with open(os.open(file, flags, 0o666), "wb", buffering=0) as log:
                log.write(line)
        except OSError as error:
            say(f"cannot append to the audit log {file}: {error.strerror}")
