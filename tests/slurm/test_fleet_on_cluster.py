"""Asking a real Slurm's nodes what they are, and building on them."""

import json
import platform
import signal

import pytest

from dsprebuild.fleet.file import node_types, read_fleet
from dsprebuild.model import document
from dsprebuild.node.facts import Description, cpu_level
from dsprebuild.slurm import probe as probed
from dsprebuild.slurm.probe import Host
from support import toy
from support.processes import DSPREBUILD, dsprebuild, dsprebuild_json, run, start
from support.slurm import cluster, node_states, until, wait_for_jobs


@pytest.fixture
def slurm(tmp_path, toolchains, monkeypatch):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/toolchains").symlink_to(toolchains)
    monkeypatch.setenv("DSPREBUILD_BUILD_DIR", str(tmp_path / "build"))
    monkeypatch.chdir(tmp_path)
    with cluster(monkeypatch):
        yield


def test_an_array_builds_the_matrix_and_only_a_failed_part_is_redone(slurm, tmp_path, public_env, toy_env):
    (tmp_path / "dsprebuild.toml").write_text(
        f'ops = ["{toy.OP}"]\n'
        f'[environments.now]\npython = "{public_env}"\n[environments.next]\npython = "{toy_env}"\n'
        '[nodes.old]\ncpu = "x86-64-v3"\n[nodes.new]\ncpu = "x86-64-v4"\n'
    )
    for name in ("build.py", "inspect.py"):
        (tmp_path / name).write_text("raise SystemExit('a project of the user')")
    fleet = ["--fleet", "dsprebuild.toml"]
    toy.header(toy_env).write_text("#error not ported yet\n")
    first = dsprebuild("build", *fleet, "--executor", "slurm", status=1)
    assert "Submitted 2 array tasks" in first.stderr and "not ported yet" in first.stderr, first.stderr
    rows = [line.split() for line in dsprebuild("status", *fleet, status=1).stdout.splitlines()[1:]]
    assert {(row[0], row[3]) for row in rows} == {("next", "0/1"), ("now", "1/1")}

    toy.header(toy_env).write_text("#define ANSWER 43\n")
    second = dsprebuild("build", *fleet, "--executor", "slurm", "--json")
    assert "Submitted 1 array task " in second.stderr
    assert [len(build["published"]) for build in json.loads(second.stdout)["builds"]] == [0, 2]

    local = dsprebuild_json("build", *fleet)["builds"]
    assert [(len(build["cached"]), build["planned"], build["log"]) for build in local] == [(2, [], None)] * 2
    dsprebuild("status", *fleet)


def test_a_refused_a_cancelled_and_an_interrupted_array(slurm, public_env):
    build = ["build", "--python", public_env, "--ops", toy.OP, "--cpu", "v3", "--executor", "slurm", "--sbatch"]
    assert "invalid partition" in dsprebuild(*build, "partition=none", status=1).stderr.lower()

    def held_until(act):
        with start(*DSPREBUILD, *build, "hold") as process:
            assert any(line.startswith("Submitted") for line in process.stderr)
            act(process)
            said = process.stderr.read()
        assert process.returncode == 1 and "Traceback" not in said, said
        wait_for_jobs()
        return said

    assert "never started" in held_until(lambda _: run("scancel", "--name=dsprebuild"))
    held_until(lambda process: process.send_signal(signal.SIGTERM))


def test_probe_writes_a_fleet_file_and_names_nodes_that_are_down_or_busy(slurm, tmp_path, public_env):
    everyone = dsprebuild_json("slurm", "probe", "--python", public_env)
    assert [facts["hosts"] for facts in everyone["nodes"].values()] == ["n[1-3]"]
    [environment] = read_fleet(tmp_path / "dsprebuild.toml").environments
    [node] = environment.nodes
    assert environment.python == f"{public_env}/bin/python"
    assert (node.cpu_level, ".".join(map(str, node.glibc))) == (cpu_level(), platform.libc_ver()[1])
    assert "may hold your edits" in dsprebuild("slurm", "probe", status=2).stderr

    run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    run("sbatch", "--nodelist=n3", "--exclusive", "--wrap", "sleep 600")
    until(lambda: node_states()["n3"] == "allocated", "n3 to be busy")
    some = dsprebuild_json("slurm", "probe", "--wait", 6, "-o", "some.toml")
    assert [facts["hosts"] for facts in some["nodes"].values()] == ["n1"]
    assert list(some["left_out"]) == ["n2", "n3"]
    assert "down" in some["left_out"]["n2"] and "# Left out n2" in (tmp_path / "some.toml").read_text()


@pytest.mark.parametrize(
    ("gres", "asked"),
    [
        ("(null)", ""),
        ("gpu:8(S:0,1)", "gpu:1"),
        ("gpu:a100:2(S:0-1),gpu:v100:2,shard:a100:8", "gpu:a100:1,gpu:v100:1"),
        ("gpu:1g.5gb:7", "gpu:1g.5gb:1"),
    ],
)
def test_a_probe_asks_for_one_gpu_of_each_kind(gres, asked):
    assert Host("n1", "p", "idle", gres).gpu_request == asked


def test_a_probe_wakes_only_the_nodes_that_are_named(monkeypatch):
    monkeypatch.setattr(probed, "_hosts", lambda *filters: [Host("cloud1", "p", "idle~", "(null)")])
    monkeypatch.setattr(probed, "_ask_node", lambda *arguments: Description(cpu_level=3))
    assert "powered down" in probed.probe_nodes(None, None, {}, 1).silent["cloud1"]
    assert list(probed.probe_nodes(None, "cloud1", {}, 1).answers) == ["cloud1"]


def test_nodes_with_the_same_answer_are_one_type_named_for_its_gpus_and_cpu(monkeypatch):
    mixed = {"arch": "8.0;10.0", "driver": "13.0", "cpu": "x86-64-v4", "glibc": "2.28"}
    plain = {"cpu": "x86-64", "glibc": "2.17"}
    answers = {"a": mixed, "b": mixed, "c": mixed | {"driver": "12.8"}, "d": {"arch": "", "driver": "", **plain}}
    monkeypatch.setattr(probed, "_hosts", lambda *filters: [Host(name, "p", "idle", "(null)") for name in answers])

    def srun(*words, seconds):
        [answer] = (answer for name, answer in answers.items() if f"--nodelist={name}" in words)
        return document.dump(**answer).decode()

    monkeypatch.setattr(probed, "ask", srun)
    monkeypatch.setattr("dsprebuild.fleet.file.host_list", ",".join)
    assert node_types(probed.probe_nodes(None, None, {}, 600)) == {
        "sm80-sm100-v4": {**mixed, "hosts": "a,b"},
        "sm80-sm100-v4-2": {**answers["c"], "hosts": "c"},
        "cpu-v1": {**plain, "hosts": "d"},
    }


def test_without_slurm(tmp_path):
    failed = dsprebuild("slurm", "probe", cwd=tmp_path, variables={"PATH": tmp_path}, status=1)
    assert "sinfo" in failed.stderr and "PATH" in failed.stderr
