"""Submitting a job array to a Slurm that cannot be followed or does not answer."""

import os
import pickle
from types import SimpleNamespace

import pytest

from dsprebuild.builder.plan import Outcome, Plan
from dsprebuild.cache.storage.location import token_for_cache
from dsprebuild.errors import UsageError
from dsprebuild.fleet import cluster
from dsprebuild.fleet.matrix import Job
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest
from dsprebuild.settings import environment_file, load_settings
from dsprebuild.slurm import array
from dsprebuild.slurm.commands import SlurmError, parse_options
from support.artifacts import stand_in_environment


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


def test_an_array_task_reads_the_settings_that_its_build_was_planned_with(tmp_path, monkeypatch):
    """With `--requirements` and `--allow`, the key and the token are not those of the environment to build for."""

    def run_here(function, items, folder, options, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        saved = pickle.dumps(items)
        assert b"a-secret" not in saved
        return [array.Ended(0, function(*pickle.loads(saved)), "", folder)]

    def builder(environment, request, settings, **_):
        used.append((settings.signing_key, token_for_cache(settings)))
        return SimpleNamespace(run=Outcome)

    monkeypatch.setattr(cluster, "run_array", run_here)
    monkeypatch.setattr(cluster, "Builder", builder)
    (file := environment_file(tmp_path / "own")).parent.mkdir(parents=True)
    file.write_text('signing_key = "site"\ntoken = "a-secret"')
    settings, used = load_settings(tmp_path / "own", cache=str(tmp_path / "cache")), []
    job = Job("cuda", stand_in_environment(tmp_path / "made"), BuildRequest(OpChoice.of("cpu_adam")), settings)
    build = SimpleNamespace(op="cpu_adam", recipe=SimpleNamespace(loads_first=()))
    cluster.build_on_cluster([(job, Outcome(Plan(builds=[build])))], {})
    assert used == [(file.with_name("site"), "a-secret")]
