"""With `on_miss = build`, a child of one of the ranks builds a missing op, while the other ranks wait."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence

from ..errors import BuildError, ForbiddenError
from ..load.store import LocalArtifact
from ..messages import say
from ..model.document import fingerprint
from ..model.ops import OpChoice
from ..model.selection import OpRequest
from ..providers.catalog import provider_of
from ..resolver.resolver import Miss, Resolver
from ..settings import Settings, variable_name
from ..settings.values import node_name
from .advice import Advice
from .claims import TIMEOUTS_OF_SILENCE, Claimant, Died, Lease
from .job import advise_job

# This asks for SIGTERM at the parent's death, then becomes the command. A `preexec_fn` would fork the rank.
_TIED_TO_PARENT = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(1, 15)
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


def build_once(
    resolver: Resolver, request: OpRequest, advice: Advice, record: tuple[str, ...], started: float
) -> LocalArtifact:
    """Have the op built, by recording a command if one is given. `started` is roughly when this process started."""
    settings, provider = resolver.settings, provider_of(resolver.environment, request.op)
    build = advice.request._replace(ops=OpChoice.of(request.op), record=record)

    def work() -> None:
        say(f"No prebuilt {request.op} fits this node: {advice.reason}. Building it once, for all ranks.")
        _run_build(build.arguments(), settings)
        if isinstance(miss := resolver.published(request), Miss):  # If even this does not fit, no other rank need try.
            raise advise_job(resolver, miss).error()

    def is_published() -> bool:
        return not isinstance(resolver.published(request), Miss)

    same_build = [provider.stack.key, provider.version, build._replace(python="").arguments()]
    key, patience = f"{request.op}-{fingerprint(same_build)}", TIMEOUTS_OF_SILENCE * settings.timeout
    lease = Lease(resolver.cache.storage, key, _claimant(started), patience=patience)
    try:
        if "cache" in settings.origins:  # The default cache is the user's own.
            resolver.cache.storage.require_made()
        lease.once(request.op, work, is_published, settings.build_wait)
    except ForbiddenError as error:
        raise ForbiddenError(
            f"{advice.error()}\non_miss = build cannot do that from this job. {error.cause}",
            fix=error.fix,
        ) from None
    if isinstance(found := resolver.obtain(request), Miss):
        raise advise_job(resolver, found).error()
    return found


def _claimant(started: float) -> Claimant:
    # Every command typed in an interactive step has the same step id, so there it names no single launch.
    is_launch = "SLURM_STEP_ID" in os.environ and "SLURM_PTY_PORT" not in os.environ
    job = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ['SLURM_STEP_ID']}" if is_launch else ""
    return Claimant(f"process {os.getpid()} on {node_name()}", job, started)


def _run_build(arguments: Sequence[str], settings: Settings) -> None:
    verb, *rest = arguments  # They may end in a command to record.
    command = [settings.python_that_builds or sys.executable, "-m", "dsprebuild", verb, "--json", *rest]
    with tempfile.TemporaryFile() as report, subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _TIED_TO_PARENT, str(os.getpid()), *command],
        env={**os.environ, variable_name("cache"): settings.cache},  # A command line would show its password.
        stdin=subprocess.DEVNULL,
        stdout=report,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as child:
        limit = threading.Timer(settings.build_wait, child.terminate)
        limit.start()
        try:
            for line in child.stderr or ():
                say(f"  {line.rstrip()}")
            child.wait()
            is_late = limit.finished.is_set()
        finally:
            limit.cancel()
            limit.join()
            child.terminate()
        report.seek(0)
        reported = report.read()
    if child.returncode and is_late:
        raise BuildError(
            f"It took over {settings.build_wait:g} s.",
            fix="Raise DSPREBUILD_BUILD_WAIT, or run `dsprebuild build` before the job. What was compiled is kept.",
        )
    if child.returncode:
        raise _failure(reported, child.returncode)


def _failure(report: bytes, status: int) -> Exception:
    """Return the error in the child's `--json` report. A killed child leaves none, and may be tried again."""
    try:
        fields = json.loads(report)
    except ValueError:
        if status > 0:
            return BuildError(f"It ended with status {status}.", fix="Its output is above.")
        fields = {"interrupted": True}
    if fields.get("interrupted"):
        say("The build was stopped from outside.")
        return Died()
    problems = [each for each in fields.get("refused", ()) if each["is_error"]] + fields.get("failed", [])
    lines = [f"{each['op']} was not built: {each['reason']}" for each in problems]
    if fields.get("log"):
        lines.append(f"The log is {fields['log']}.")
    return BuildError(fields.get("error") or "\n".join(lines))
