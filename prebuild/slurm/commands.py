"""This module calls Slurm's own programs."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable

from ..errors import DsprebuildError, UsageError
from .variables import variables_for_slurm

_SECONDS = 60
_REFUSED = {
    **dict.fromkeys(["cluster", "clusters"], "Leave it out, and set SLURM_CLUSTERS, which all Slurm commands obey."),
    **dict.fromkeys(["parsable", "test-only"], "Leave it out. To see the plan, use --dry-run."),
}


class SlurmError(DsprebuildError):
    """A program of Slurm's failed, or is not there."""


def ask(*command: str, seconds: float = _SECONDS) -> str:
    """Run one of Slurm's commands, and return what it prints."""
    try:
        process = subprocess.run(
            command,
            env=variables_for_slurm(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
    except FileNotFoundError:
        raise SlurmError(
            f"{command[0]} is not on PATH.", fix="Run this on a machine that can submit Slurm jobs."
        ) from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer within {seconds:.0f} s.", fix="Try `scontrol ping`.") from None
    if process.returncode:
        lines = process.stderr.strip().splitlines()
        raise SlurmError("; ".join(lines[-2:]) or f"{command[0]} ended with status {process.returncode}.")
    return process.stdout


def parse_options(given: Iterable[str]) -> dict[str, str]:
    """Split each `partition=cpu` or `--partition=cpu` into a name and a value. A switch has an empty value."""
    options = {}
    for text in given:
        name, _, value = text.lstrip("-").partition("=")
        if not re.fullmatch(r"[a-z][a-z-]+", name) or not value.isprintable():
            raise UsageError(
                f"{text[:60]!r} is not one of Slurm's long options.", fix="Write NAME=VALUE, as in account=ml."
            )
        if name in _REFUSED:
            raise UsageError(f"With the option {name}, dsprebuild would lose track of its job.", fix=_REFUSED[name])
        options[name] = value
    return options
