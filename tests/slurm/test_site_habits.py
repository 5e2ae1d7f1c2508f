"""Job arrays and probes on a real Slurm, under the variables and limits that sites have."""

import os
import subprocess

import pytest

from dsprebuild.messages import send_to
from dsprebuild.slurm.array import run_array
from dsprebuild.slurm.probe import probe_nodes
from support.processes import DSPREBUILD, run
from support.slurm import NODES, cluster, wait_for_jobs


@pytest.fixture(scope="module")
def slurm_conf():
    partitions = ("PartitionName=other Nodes=n3", "PartitionName=short Nodes=ALL MaxTime=60")
    with pytest.MonkeyPatch.context() as patch, cluster(patch, *partitions):
        yield os.environ["SLURM_CONF"]


@pytest.fixture(autouse=True)
def slurm(slurm_conf, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_conf)


def inherit(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def in_a_job(command, folder, options, say=print, parts=1):
    """What a shell command prints in each part."""
    send_to(say)
    ended = list(run_array(subprocess.getoutput, [command] * parts, folder, options, {"SECRET": "kept"}))
    assert [part.error for part in ended] == [""] * parts
    return [part.value for part in ended]


class Heard(Exception):
    pass


def stop_at(words):
    def say(line):
        if words in line:
            raise Heard(line)

    return say


@pytest.mark.parametrize("parts", [1, 2])
def test_variables_change_no_option_that_we_set_and_a_sites_other_defaults_stay(tmp_path, monkeypatch, parts):
    inherit(monkeypatch, SBATCH_PARTITION="other", SBATCH_EXPORT="NONE", SBATCH_OUTPUT="/dev/null", SBATCH_ACCOUNT="ml")
    inherit(monkeypatch, SBATCH_ARRAY_INX="7", SBATCH_JOB_NAME="theirs", SBATCH_TIMELIMIT="5", SBATCH_MEM_PER_CPU="9T")
    inherit(monkeypatch, SLURM_JOB_ID="999", SLURM_ARRAY_JOB_ID="998", SLURM_ARRAY_TASK_ID="3")
    before = dict(os.environ)
    command = "echo $SECRET $(squeue -h -t R -o '%P %a %j %l' | sort -u)"
    seen = in_a_job(command, tmp_path, {"partition": "p", "mem": "0"}, parts=parts)
    assert seen == ["kept p ml dsprebuild 4:00:00"] * parts
    assert dict(os.environ) == before


def test_a_waiting_job_is_seen_explained_and_cancelled_whatever_the_users_filters(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Heard, match="JobHeld"):
        inherit(patch, SQUEUE_PARTITION="other", SQUEUE_STATES="R", SCANCEL_PARTITION="other", SBATCH_WAIT="1")
        patch.setattr("dsprebuild.slurm.array._QUIET_SECONDS", 0)
        in_a_job("true", tmp_path, {"hold": ""}, stop_at("Held"))
    wait_for_jobs()


def test_a_partition_with_a_short_time_limit_runs_the_job(tmp_path):
    command = "squeue -h -j $SLURM_JOB_ID -o %l"
    assert in_a_job(command, tmp_path, {"partition": "short"}) == ["1:00:00"]
    assert in_a_job(command, tmp_path, {"partition": "short", "time": "10"}) == ["10:00"]


def test_a_time_that_the_partition_does_not_allow_is_named_with_its_cure(tmp_path, monkeypatch):
    monkeypatch.setattr("dsprebuild.slurm.array._QUIET_SECONDS", 0)
    with pytest.raises(Heard, match="--sbatch time=MINUTES"):
        in_a_job("true", tmp_path, {"partition": "short", "time": "90"}, stop_at("PartitionTimeLimit"))


def test_a_probe_inside_an_allocation_asks_every_node(tmp_path):
    said = run("salloc", "--nodelist=n1", *DSPREBUILD, "slurm", "probe", cwd=tmp_path)
    assert "n[1-3]" in said.stdout, said.stderr


def test_a_probe_sees_and_hears_every_node_whatever_the_users_variables(monkeypatch):
    inherit(monkeypatch, SINFO_PARTITION="other", SLURM_LABELIO="1", SLURM_DEBUG="1", SRUN_CPUS_PER_TASK="64")
    assert tuple(probe_nodes(None, None, {}, 120).answers) == NODES
