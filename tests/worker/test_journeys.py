"""From a real job's miss to its training, by way of a real worker. The missed op is the toy, which compiles quickly."""

import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

import lab
from dsprebuild.cache.publisher import Publisher
from dsprebuild.misses.inbox import open_inbox
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from dsprebuild.node.finding import environment_at
from dsprebuild.settings.keys import generate_keys
from support import toy
from support.artifacts import listed_in, open_cache
from support.index import add_wheel, use_index
from support.minio import minio
from support.misses import make_report
from support.processes import (
    DSPREBUILD,
    TRAIN,
    dsprebuild,
    dsprebuild_json,
    free_port,
    losses,
    run,
    start,
    torchrun,
    without_toolchain,
)
from support.server import serving, stop
from support.slurm import cluster, until

PUBLISHER = {"DSPREBUILD_TOKEN": "may-publish"}


@pytest.fixture
def script(tmp_path, cpu_cache, monkeypatch):
    """A job that needs the toy op, and takes its other ops from upstream."""
    monkeypatch.setenv("DSPREBUILD_UPSTREAM", str(shutil.copytree(cpu_cache, tmp_path / "upstream")))
    # A busy machine may take more than the second that a job gives to its report.
    patient = "from dsprebuild.misses import reporting; reporting._LIMIT_SECONDS = 120"
    (file := tmp_path / "job.py").write_text(f"{patient}\n{toy.LOAD}\nassert op.answer == 42\n{TRAIN.read_text()}")
    return file


@pytest.fixture(params=["directory", "s3", "server"])
def location(request, tmp_path, monkeypatch):
    with ExitStack() as servers:
        location = str(tmp_path / "cache")
        if request.param == "s3":
            s3 = servers.enter_context(minio(tmp_path / "minio"))
            monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
            location = s3.bucket()
        elif request.param == "server":
            location = servers.enter_context(serving(location, variables=PUBLISHER))
        monkeypatch.setenv("DSPREBUILD_CACHE", location)
        yield location


def one_rank(prefix, script, **options):
    place = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return run(*without_toolchain(prefix), prefix / "bin/python", script, variables=place, **options)


@contextmanager
def working(*flags, log):
    with log.open("w") as sink, start(*DSPREBUILD, "worker", *flags, stdout=subprocess.DEVNULL, stderr=sink) as worker:
        try:
            until(
                lambda: "Building what nodes miss" in log.read_text() or worker.poll() is not None,
                "the worker to start",
            )
            yield worker
        finally:
            stop(worker)
    assert "Traceback" not in log.read_text(), log.read_text()


@pytest.mark.parametrize(
    "location",
    ["server", *(pytest.param(each, marks=pytest.mark.matrix) for each in ("directory", "s3"))],
    indirect=True,
)
def test_a_job_misses_a_worker_builds_and_the_job_trains(toy_env, script, location, own_wheel):
    if location.startswith("s3://"):
        lab.install(toy_env, f"{own_wheel}[s3]")
    assert f"No prebuilt {toy.OP} fits this node" in one_rank(toy_env, script, status=1).stderr
    [missed] = dsprebuild_json("misses")["misses"]
    assert (missed["op"], missed["hardware"], missed["count"], missed["built"]) == (
        toy.OP,
        level_name(cpu_level()),
        1,
        False,
    )

    report = dsprebuild_json("worker", "--once", "--python", toy_env / "bin/python", variables=PUBLISHER)
    assert ([each["op"] for each in report["built"]], report["failed"]) == ([toy.OP], [])
    assert [each["built"] for each in dsprebuild_json("misses")["misses"]] == [True]
    first, *_, last = losses(one_rank(toy_env, script).stdout)
    assert last < first * 0.7


def test_a_running_worker_cures_two_waiting_ranks_and_other_nodes_get_the_op(toy_env, script, tmp_path, monkeypatch):
    generate_keys(tmp_path / "key")
    monkeypatch.setenv("DSPREBUILD_SIGNING_KEY", str(tmp_path / "key"))
    waits = {"DSPREBUILD_ON_MISS": "wait", "DSPREBUILD_TIMEOUT": 60}
    with working("--python", toy_env, log=tmp_path / "worker.log") as worker:
        job = run(*without_toolchain(toy_env), *torchrun(toy_env, 2, script), variables=waits)
    assert losses(job.stdout) and job.stderr.count("Waiting for a worker") == 2
    assert worker.returncode == 0 and (tmp_path / "worker.log").read_text().count("Built ") == 1

    def source_for_new_node(name, **variables):
        own = {"DSPREBUILD_CACHE": tmp_path / name / "cache", "DSPREBUILD_STORE": tmp_path / name / "store"}
        own |= {"DSPREBUILD_UPSTREAM": None, "DSPREBUILD_TRUSTED_KEYS": tmp_path / "key.pub"}
        command = [
            *without_toolchain(toy_env),
            toy_env / "bin/python",
            "-c",
            f"{toy.LOAD}; print(op.answer, op.__file__)",
        ]
        return run(*command, variables=own | variables).stdout.splitlines()[-1]

    assert source_for_new_node("a", DSPREBUILD_UPSTREAM=tmp_path / "cache").startswith(f"42 {tmp_path}/a/store/")
    with serving(tmp_path / "mirror", "--upstream", tmp_path / "cache") as url:
        assert source_for_new_node("b", DSPREBUILD_CACHE=url).startswith(f"42 {tmp_path}/b/store/")


def test_a_job_with_an_unlisted_deepspeed_waits_and_trains_and_an_edited_one_learns_why(
    toy_env, cpu_base, script, tmp_path, monkeypatch
):
    """The index has the job's DeepSpeed, and a torch whose wheel only points to the lab's, which saves gigabytes."""
    packages, index = lab.site_packages(toy_env), use_index(tmp_path / "index", monkeypatch)
    record = packages / "deepspeed/git_version_info_installed.py"
    record.write_text(re.sub("(?m)^version=.*", "version='0.20.99'", record.read_text()))
    files = [file for file in packages.glob("deepspeed/**/*") if file.is_file() and file.suffix != ".pyc"]
    add_wheel(index, "deepspeed", "0.20.99", {str(file.relative_to(packages)): file.read_bytes() for file in files})
    add_wheel(index, "torch", environment_at(toy_env).torch_version, {"lab.pth": str(lab.site_packages(cpu_base))})
    (allow := tmp_path / "allow.toml").write_text('version = 1\ntorch = ">=2"\ndeepspeed = "==0.20.*"\n')
    monkeypatch.setenv("DSPREBUILD_ON_MISS", "wait")
    with working("--allow", allow, "--only-missed", log=tmp_path / "worker.log"):
        first, *_, last = losses(one_rank(toy_env, script).stdout)
        toy.header(toy_env).write_text("#define ANSWER 43\n")
        refused = one_rank(toy_env, script, status=1)
    assert last < first * 0.7
    edited, released = dsprebuild_json("misses")["misses"]
    assert (edited["state"], released["state"]) == ("missing", "built")
    assert "other sources" in edited["passed_over"]["reason"] and edited["passed_over"]["reason"] in refused.stderr
    assert [record.artifact.op for record in listed_in(open_cache(tmp_path / "cache"))] == [toy.OP]


def test_a_workers_reason_reaches_misses_through_every_kind_of_cache(location, tmp_path):
    (allow := tmp_path / "allow.toml").write_text('torch = ">=2.6"\ndeepspeed = ">=0.15"\n')
    variables = {**PUBLISHER, "DSPREBUILD_BUILD_DIR": tmp_path / "build"}
    dsprebuild("worker", "--once", "--allow", allow, variables=variables)
    open_inbox(open_cache(location).storage).add(make_report(sources="0"))
    [passed_over] = dsprebuild_json("worker", "--once", "--allow", allow, variables=variables)["passed_over"]
    [missed] = dsprebuild_json("misses")["misses"]
    assert "torch>=2.6" in missed["passed_over"]["reason"] == passed_over["reason"]


def test_a_fleets_worker_builds_on_the_cluster_and_shows_a_failure_with_its_log(toy_env, tmp_path, monkeypatch):
    fleet = tmp_path / "dsprebuild.toml"
    fleet.write_text(f'[environments.train]\npython = "{toy_env}"\n[nodes.any]\ncpu = "x86-64-v3"\n')
    environment, cache = environment_at(toy_env), open_cache(tmp_path / "cache")
    release = {"stack": environment.stack("deepspeed"), "version": environment.version_of("deepspeed")}
    Publisher(cache).prepare()
    for cpu, times in (("x86-64-v4", 2), ("x86-64-v3", 1)):
        open_inbox(cache.storage).add(make_report(toy.OP, accelerator="cpu", gpus=(), cpu=cpu, times=times, **release))
    toy.header(toy_env).write_text("#ifndef __AVX512F__\n#error not ported yet\n#endif\n#define ANSWER 42\n")
    with cluster(monkeypatch):
        ended = dsprebuild("worker", "--once", "--fleet", fleet, "--executor", "slurm", status=1)
    assert ended.stderr.count("Submitted 1 array task") == 2, ended.stderr
    failed, built = dsprebuild_json("misses")["misses"]
    assert (built["hardware"], built["state"], failed["state"]) == ("x86-64-v4", "built", "failed")
    assert "not ported yet" in failed["failure"]["error"] and "(log: " in failed["failure"]["error"]


@pytest.mark.matrix
def test_one_run_of_the_worker_cures_a_job_whose_cache_is_empty(cpu_env):
    """The job stops at its first op, and the worker builds the whole training set."""
    job = [*without_toolchain(cpu_env), *torchrun(cpu_env)]
    run(*job, status=1)
    [missed] = dsprebuild_json("misses")["misses"]
    assert "--ops" not in missed["command"]
    built = [each["op"] for each in dsprebuild_json("worker", "--once", "--python", cpu_env)["built"]]
    assert built[0] == missed["op"] and "cpu_adam" in built[1:]
    assert losses(run(*job).stdout)
