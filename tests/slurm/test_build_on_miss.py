"""Eight ranks on two nodes of a real Slurm, with on_miss = build."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from support import toy
from support.artifacts import listed_in, open_cache
from support.processes import start
from support.scripts import BUILDERS_ONLY
from support.slurm import cluster, until

# The ranks meet before they load, as those of a real job do.
RANK = f"""
import os, time, deepspeed.ops.op_builder
open(f"ready-{{os.environ['SLURM_PROCID']}}", "w").close()
while sum(name.startswith("ready-") for name in os.listdir()) < int(os.environ["SLURM_NTASKS"]):
    time.sleep(0.1)
try:
    {toy.LOAD}
    print("answer", op.answer)
except RuntimeError as error:
    print("failed", repr(error))
"""
EIGHT = ("-N2", "--ntasks-per-node=4")


@pytest.fixture
def job(site, toolchains, monkeypatch):
    site.allow_builds(toolchains)

    def job(*srun, runner=None, imports=BUILDERS_ONLY, **variables):
        options = {"runner": runner} if runner else {}
        variables["DSPREBUILD_ON_MISS"] = "build"
        return site.as_user("srun", *srun, "python", "-c", imports + RANK, variables=variables, **options)

    with cluster(monkeypatch):
        yield job


def compiles(site):
    logs = [log.read_text() for log in site.home.glob("build-*/logs/*.log")]
    return sum(len(re.findall(r"(?m)^\[\d+/\d+\] \S+\.o$", log)) for log in logs)


def test_one_compiles_and_the_others_wait(site, job):
    ended = job(*EIGHT, imports="import deepspeed")
    assert ended.stdout.count("answer 42") == 8, ended.stdout + ended.stderr
    assert "Traceback" not in ended.stderr
    assert ended.stderr.count("Building it once") == compiles(site) == 1
    assert len(re.findall(rf"Waiting.*process \d+ on n[12].*{toy.OP}", ended.stderr)) == 7
    assert len(listed_in(open_cache(site.cache))) == 1
    assert site.artifacts("home/store-n1") == site.artifacts("home/store-n2") == [toy.OP]


def test_all_get_the_compilers_own_error(site, job):
    ended = job(*EIGHT, TOY_SOURCE="csrc/broken.cpp")
    errors = [line for line in ended.stdout.splitlines() if line.startswith("failed")]
    assert len(errors) == 8 and len(set(errors)) == 1, ended.stdout + ended.stderr
    assert "no_such_name" in errors[0] and "was not declared" in errors[0]
    assert compiles(site) == 1


@pytest.mark.matrix
def test_another_takes_over_from_a_killed_builder(site, job):
    gate = site.home / "gate"
    gate.touch()
    with job(*EIGHT, runner=start, TOY_GATE=gate, DSPREBUILD_TIMEOUT=4) as running:
        try:
            until(gate.with_suffix(".reached").exists, "the build to start")
            [claim] = site.cache.glob("builds/*/1.json")
            rank = int(json.loads(claim.read_text())["holder"].split()[1])
            [child] = children_of(rank)
            os.kill(rank, signal.SIGKILL)
            until(lambda: not is_running(child), "the build to end with its rank")
        finally:
            gate.unlink()
        output, said = running.communicate()
    assert output.count("answer 42") == 7, output + said
    assert "so another takes over" in said
    assert compiles(site) == 1


def status_of(process):
    try:
        return Path(f"/proc/{process}/status").read_text()
    except OSError:
        return ""


def children_of(parent):
    return [name for name in os.listdir("/proc") if name.isdigit() and f"PPid:\t{parent}\n" in status_of(name)]


def is_running(process):
    return bool(re.search(r"State:\t[^Z]", status_of(process)))
