"""Submitting a job array to a Slurm that cannot be followed or does not answer."""

import os

import pytest

from dsprebuild.errors import UsageError
from dsprebuild.slurm import array
from dsprebuild.slurm.commands import SlurmError, parse_options


@pytest.mark.parametrize("option", ["clusters=other", "--cluster=other"])
def test_another_cluster_is_refused_with_the_variable_that_works(option):
    with pytest.raises(UsageError, match="set SLURM_CLUSTERS"):
        parse_options([option])
    assert parse_options(["cluster-constraint=a"]) == {"cluster-constraint": "a"}


@pytest.mark.parametrize("option", ["parsable", "test-only"])
def test_an_option_that_hides_the_jobs_id_is_refused(option):
    with pytest.raises(UsageError, match="lose track"):
        parse_options([option])


def test_an_sbatch_that_hangs_is_given_up(tmp_path, monkeypatch):
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text('#!/bin/sh\n[ "$1" = --version ] || exec sleep 60\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(array, "_SUBMIT_SECONDS", 0.1)
    with pytest.raises(SlurmError, match=r"sbatch.*0\.1 s.*`squeue"):
        list(array.run_array(str, [1, 2], tmp_path / "jobs", {}, {}))
