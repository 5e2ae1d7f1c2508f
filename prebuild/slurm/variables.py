"""Slurm's programs take options from variables too. This decides which of the user's variables they get."""

from __future__ import annotations

from collections.abc import Collection, Mapping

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
