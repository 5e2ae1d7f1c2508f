"""Finding the environment that is to be fixed."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ..errors import UsageError
from ..messages import say
from ..node.environment import Environment
from ..node.finding import active_environment, environment_at, find_environment, is_out_of_others_reach
from ..providers.catalog import required_providers


def environment_to_fix(python: str | None, in_log: Path | None) -> Environment:
    """Take `python`, the active environment or the log's. With no log, ours is first if it has DeepSpeed.

    The log's environment is only read. None of its code runs until the user has seen it in the plan.
    """
    if not python and not in_log and find_spec("deepspeed"):  # A miss names the job's own dsprebuild.
        return find_environment(sys.executable)
    environment = find_environment(python) if python else active_environment()
    # An active environment with no DeepSpeed, such as conda's base, is less likely the job's than the log's.
    if environment and (python or not in_log or required_providers(environment)):
        if in_log and os.path.realpath(in_log) != os.path.realpath(environment.prefix):
            say(f"Note: the log is from {in_log}. To fix that environment instead, name it with --python.")
        return environment
    if in_log:
        with suppress(UsageError, OSError):
            if is_out_of_others_reach(named := environment_at(in_log.resolve())):
                return named
    try:
        return environment or find_environment()
    except UsageError:
        where = f"the log's, {in_log}, is not one of yours on this machine" if in_log else "no log names one"
        raise UsageError(
            f"No environment with torch is active, and {where}.",
            fix="Activate your training environment, or name it with --python.",
        ) from None
