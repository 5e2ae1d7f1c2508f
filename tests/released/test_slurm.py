"""0.1.0's Slurm commands, and the scripts that earlier releases have left on clusters.

Small scripts stand in for Slurm's programs here. Like the real one, the prolog needs root.
"""

import json
import re

import pytest

from released.golden import masked, pinned
from released.site import STORED
from released.stand_in import add_slurm


@pinned
def test_probe(site):
    add_slurm(site)
    report = masked(site.report("slurm", "probe", "--python", site.python), "left_out")
    code = "import json, tomllib; print(json.dumps(tomllib.load(open('dsprebuild.toml', 'rb'))))"
    return report | {"the fleet file": json.loads(site.job(code).stdout)}


@pinned
def test_describe(site):
    answer = json.loads(site.execute(site.python, "-I", "-m", "dsprebuild", "slurm", "describe").stdout)
    assert re.fullmatch(r"x86-64(-v[234])?", answer["cpu"]) and re.fullmatch(r"2\.\d+", answer["glibc"])
    return masked(answer, "cpu", "glibc")


def _prepare(site):
    """Returns the flags of `setup` for the whole site."""
    site.write("site.toml", f'cache = "{site.cache}"\nsite_store = "{site.folder}/site-store"\n')
    site.write("own-prolog", "#!/bin/sh\necho 'The site prolog ran.'\n", 0o755)
    site.write("own-task-prolog", "#!/bin/sh\necho 'export SITE_TASK_PROLOG=ran'\n", 0o755)
    site.variables |= {"DS_ACCELERATOR": "cuda", "PATH": f"{site.environment}/bin:/usr/bin:/bin"}
    return ["--env", site.environment, "--config", "site.toml", "--log", "prolog.log"]


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def cluster(request, site):
    """A site that was set up by an earlier release, and has been upgraded since."""
    site.restore(STORED / request.param / "slurm")
    _prepare(site)
    return site


def _staged(store):
    return {binary.stem for binary in store.rglob("*.so")}


def _assert_both_scripts_work(site):
    task = site.execute(site.folder / "admin/dsprebuild-task-prolog", DSPREBUILD_SITE_STORE="none")
    assert task.returncode == 0
    assert task.stdout.splitlines()[-1] == "export SITE_TASK_PROLOG=ran"
    assert f"export TRITON_CACHE_DIR={site.store}/triton" in task.stdout.splitlines()
    for _ in range(10):  # On a busy machine the prolog stops at its time limit, and the next job's goes on.
        prolog = site.execute(site.folder / "admin/dsprebuild-prolog", SLURMD_NODENAME="gpu01", SLURM_JOB_ID=42)
        assert (prolog.returncode, prolog.stdout) == (0, "The site prolog ran.\n")
        if _staged(site.folder / "site-store") == _staged(site.store):
            break
    assert " gpu01 job 42: " in (site.folder / "prolog.log").read_text()
    assert _staged(site.store) == {"async_io", "cpu_adam", "fused_adam", "pin_memory"}
    assert _staged(site.folder / "site-store") == _staged(site.store)


def test_a_sites_scripts_from_an_earlier_release_still_stage_ops(cluster):
    _assert_both_scripts_work(cluster)


def test_a_users_script_from_an_earlier_release_still_stops_only_a_job_that_would_miss(cluster):
    script = cluster.folder / "user/dsprebuild-task-prolog"
    miss = cluster.execute(script, DSPREBUILD_CACHE="nowhere")
    assert miss.returncode == 1
    assert "print dsprebuild: No prebuilt cpu_adam" in miss.stdout
    assert cluster.execute(script).returncode == 0
    assert _staged(cluster.store) == {"cpu_adam", "pin_memory"}


def test_setup_replaces_an_earlier_releases_scripts_and_keeps_what_they_chained(cluster):
    process = cluster.run("slurm", "setup", "admin", *_prepare(cluster))
    assert process.returncode == 0, process.stderr
    assert f"Prolog={cluster.folder}/admin/dsprebuild-prolog" in process.stdout.splitlines()
    _assert_both_scripts_work(cluster)
    user = cluster.run("slurm", "setup", "user", "--user")
    assert user.stdout == f"srun --task-prolog={cluster.folder}/user/dsprebuild-task-prolog\n"
