"""Which of the user's variables Slurm's programs get."""

from dsprebuild.slurm.commands import variables_for_slurm


def kept(names, options=()):
    return " ".join(variables_for_slurm(dict.fromkeys(names.split(), "1"), options))


def test_a_sites_defaults_stay_unless_we_set_that_option():
    defaults = "PATH SBATCH_ACCOUNT SBATCH_PARTITION SBATCH_GPUS_PER_NODE SBATCH_TIMELIMIT SLURM_CONSTRAINT"
    assert kept(defaults) == defaults
    assert kept(defaults, ["partition", "gpus-per-node", "time"]) == "PATH SBATCH_ACCOUNT SLURM_CONSTRAINT"


def test_of_an_allocation_only_the_way_to_slurm_and_the_account_stay():
    allocation = "SLURM_JOB_ID SLURM_MEM_PER_NODE SLURMD_NODENAME CUDA_VISIBLE_DEVICES"
    assert kept(f"{allocation} SLURM_CONF SLURM_ACCOUNT SBATCH_QOS") == "SLURM_CONF SLURM_ACCOUNT SBATCH_QOS"
