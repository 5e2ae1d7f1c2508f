"""Calling Slurm's own programs. They take options from variables too, so they get only some of the user's."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Mapping

from ..errors import DsprebuildError, UsageError

_SECONDS = 60
_REFUSED = {
    **dict.fromkeys(["cluster", "clusters"], "Leave it out, and set SLURM_CLUSTERS, which all Slurm commands obey."),
    **dict.fromkeys(["parsable", "test-only"], "Leave it out. To see the plan, use --dry-run."),
}
# These filter or reshape what a program prints, cancels or runs.
_PREFIXES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SRUN_")
_NAMES = (
    "SLURM_DEBUG",
    "SLURM_HOSTFILE",
    "SLURM_LABELIO",
    "SLURM_STDERRMODE",
    "SLURM_STDOUTMODE",
    "SBATCH_CLUSTERS",  # sbatch alone obeys it, so squeue would look for the job on the wrong cluster
    "SBATCH_WAIT",
)
# An allocation describes itself in these, and a new job would take that for its own.
_ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "CUDA_VISIBLE_DEVICES")
# Even in an allocation, these only say how to reach Slurm and whom to charge.
_SITE_NAMES = (
    "SLURM_ACCOUNT",
    "SLURM_CLUSTERS",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
    "SLURM_QOS",
    "SLURM_RESERVATION",
    "SLURM_SACK_SOCKET",
    "SLURM_WCKEY",
)
# The variable of `--some-option` is SBATCH_SOME_OPTION, except for these. Options that exclude each other share a row.
_IRREGULAR = {
    "array": "ARRAY_INX",
    "bb": "BURST_BUFFER",
    "cpu-freq": "CPU_FREQ_REQ",
    "cpus-per-task": "CPUS_PER_TASK CPUS_PER_GPU",
    "export": "EXPORT GET_USER_ENV",
    "switches": "REQ_SWITCH WAIT4SWITCH",
    "time": "TIMELIMIT",
    **dict.fromkeys(["mem", "mem-per-cpu", "mem-per-gpu"], "MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU"),
    **dict.fromkeys(["requeue", "no-requeue"], "REQUEUE NO_REQUEUE"),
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


def variables_for_slurm(inherited: Mapping[str, str], sbatch_options: Collection[str] = ()) -> dict[str, str]:
    """Return the variables that cannot change what we ask for or see. A site's defaults for other options stay.

    `sbatch_options` are those in our batch script, where a variable would override them.
    """
    names = {f"SBATCH_{name}" for option in sbatch_options for name in _variable_names(option)}.union(_NAMES)
    is_in_allocation = "SLURM_JOB_ID" in inherited or "SLURM_JOBID" in inherited
    prefixes = _PREFIXES + _ALLOCATION_PREFIXES if is_in_allocation else _PREFIXES
    return {
        name: value
        for name, value in inherited.items()
        if name in _SITE_NAMES or not (name in names or name.startswith(prefixes))
    }


def _variable_names(option: str) -> list[str]:
    return _IRREGULAR.get(option, option.upper().replace("-", "_")).split()
