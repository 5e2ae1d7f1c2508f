"""A user's DeepSpeed job on two nodes of a real Slurm, with no compiler in sight."""

import re
import shutil
from collections import Counter

import pytest

from dsprebuild.slurm.scripts import PROLOG
from support.artifacts import listed_in, open_cache
from support.processes import TRAIN, free_port, losses, without_toolchain
from support.slurm import cluster

# Any request of a rank's own would show under /ranks.
RANK = """
export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS LOCAL_SIZE=2
export MASTER_ADDR=127.0.0.1 MASTER_PORT={port} DSPREBUILD_CACHE={url}/ranks DSPREBUILD_LOG=info
if g++ --version >/dev/null 2>&1; then exit 9; fi
exec python {script}
"""


@pytest.fixture
def train(site, web, cpu_cache):
    shutil.copytree(cpu_cache, site.cache)
    rank = RANK.format(port=free_port(), url=web.url, script=shutil.copy(TRAIN, site.folder))

    def train(*srun):
        tasks = ["-N2", "--ntasks-per-node=2", "--kill-on-bad-exit"]
        job = site.as_user(*srun, *tasks, *without_toolchain(site.env), "sh", "-c", rank)
        assert losses(job.stdout)[-1] < losses(job.stdout)[0]
        assert not [path for path in web.requests if path.startswith("/ranks")]
        downloads = Counter(path for path in web.requests if path.endswith(".whl"))
        assert list(downloads.values()) == [2] * len(listed_in(open_cache(site.cache)))
        assert not list(site.home.glob("jit/**/*.so"))
        return job.stderr

    return train


def test_the_prolog_stages_once_a_node_and_ranks_ask_for_nothing(site, train, monkeypatch):
    lines, prolog = site.set_up("--task-prolog"), site.folder / "scripts" / PROLOG
    # On a busy machine the prolog would stop at its limit, and leave the rest to the job.
    prolog.write_text(re.sub(r"KILL \d+ (.* slurm prolog) ", r"KILL 303 \1 --time-limit 300 ", prolog.read_text()))
    with cluster(monkeypatch, *lines):
        said = train("srun")
    for node in ("n1", "n2"):
        assert f"site store at {site.folder}/site-{node}/" in said, site.log.read_text()
    assert site.artifacts("home/store-*") == []


@pytest.mark.matrix
def test_the_task_prolog_alone_does_the_same(site, train, monkeypatch):
    srun = site.as_user("dsprebuild", "slurm", "setup", "bin", "--user").stdout.split()
    with cluster(monkeypatch):
        said = train(*srun)
    for node in ("n1", "n2"):
        assert f"from the store at {site.home}/store-{node}/" in said
