"""Finding the environment that is to be fixed."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from ..errors import UsageError
from ..messages import say
from ..node.environment import Environment
from ..node.finding import active_environment, environment_at, find_environment
from ..providers.catalog import required_providers


def environment_to_fix(python: str | None, in_log: Path | None) -> Environment:
    """Take `python`, or else the active environment, or else the one that the log names, or else our own.

    The log's environment is only read. None of its code runs until the user has seen it in the plan.
    """
    environment = find_environment(python) if python else active_environment()
    # An active environment with no DeepSpeed, such as conda's base, is less likely the job's than the log's.
    if environment and (python or not in_log or required_providers(environment)):
        if in_log and os.path.realpath(in_log) != os.path.realpath(environment.prefix):
            say(f"Note: the log is from {in_log}. To fix that environment instead, name it with --python.")
        return environment
    if in_log:
        with suppress(UsageError, OSError):
            if _is_out_of_others_reach(named := environment_at(in_log.resolve())):
                return named
    try:
        return environment or find_environment()
    except UsageError:
        where = f"the log's, {in_log}, is not one of yours on this machine" if in_log else "no log names one"
        raise UsageError(
            f"No environment with torch is active, and {where}.",
            fix="Activate your training environment, or name it with --python.",
        ) from None


def _is_out_of_others_reach(environment: Environment) -> bool:
    """Whoever wrote the log must not choose code that we run. A folder such as /tmp is root's, but anyone's to fill."""
    python = Path(environment.python)
    places = [environment.prefix, python.parent, python, *map(Path, environment.path)]
    found = [place.stat() for place in places if place.exists()]
    return all(each.st_uid in (os.geteuid(), 0) and not each.st_mode & stat.S_IWOTH for each in found)
