"""The files in deploy/ pass their linters, and their command lines run."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

import lab
from dsprebuild.node.finding import find_environment
from released.site import age
from released.stand_in import make_environment
from support import toy
from support.artifacts import listed_in, open_cache, publish
from support.processes import dsprebuild_json, run, start
from support.scripts import BUILDERS_ONLY
from support.server import serving, stop, wait_for_port

DEPLOY = lab.CHECKOUT / "deploy"
TOKEN = "a-token-that-may-publish"


def fleet_text(prefix, op, cache="/nowhere"):
    return f'cache = "{cache}"\nops = ["{op}"]\n[environments.train]\npython = "{prefix}"\n[nodes.cpu]\ncpu = "v3"\n'


@pytest.fixture
def root(tmp_path):
    """A folder that stands for /, with the units installed, and our own environment as /opt/dsprebuild."""
    for folder in ("etc/dsprebuild", "var/lib/dsprebuild", "units", "scratch"):
        (tmp_path / folder).mkdir(parents=True)
    for unit in DEPLOY.glob("dsprebuild-*"):
        text = re.sub(r"/(etc|var/lib)/dsprebuild", lambda found: f"{tmp_path}{found[0]}", unit.read_text())
        (tmp_path / "units" / unit.name).write_text(text.replace("/opt/dsprebuild", sys.prefix))
    return tmp_path


def commands_of(root, name):
    """Yield each command line as systemd would start it: with the unit's variables alone, on a read-only system."""
    lines = re.findall(r"(?m)^(\w+)=(.*)", (root / f"units/dsprebuild-{name}.service").read_text())
    state, scratch = root / "var/lib/dsprebuild", root / "scratch"
    variables = {"PATH": "/usr/bin:/bin", "HOME": str(state), "TMPDIR": str(scratch)}
    for key, value in lines:
        if key == "Environment":
            variables.update(word.split("=", 1) for word in shlex.split(value))
        elif key == "EnvironmentFile" and (file := Path(value.lstrip("-"))).exists():
            variables.update(line.split("=", 1) for line in file.read_text().splitlines())
    sandbox = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--die-with-parent", "--chdir", "/", "--clearenv"]
    sandbox += [word for folder in (state, scratch) for word in ("--bind", folder, folder)]
    sandbox += [word for pair in variables.items() for word in ("--setenv", *pair)]
    for line in (value for key, value in lines if key == "ExecStart"):
        yield [*sandbox, *re.sub(r"\$(\w+)", lambda found: variables.get(found[1], ""), line).split()]


def stop_service(sandbox):
    """systemd sends SIGTERM to the service itself, which is the sandbox's child."""
    [child] = Path(f"/proc/{sandbox.pid}/task/{sandbox.pid}/children").read_text().split()
    os.kill(int(child), signal.SIGTERM)
    return sandbox.wait(120)


def test_systemd_finds_no_fault_in_the_units(root):
    units = sorted((root / "units").iterdir())
    process = run("systemd-analyze", "verify", "--man=no", *units)
    assert len(units) == 4 and "dsprebuild" not in process.stdout + process.stderr


def test_actionlint_finds_no_fault_in_the_workflow():
    shellcheck = lab.conda_package("shellcheck") / "bin/shellcheck"
    run(lab.conda_package("actionlint") / "bin/actionlint", f"-shellcheck={shellcheck}", DEPLOY / "build-fleet.yml")


def test_the_server_starts_with_no_cache_yet_takes_a_build_and_stops(root):
    (root / "etc/dsprebuild/services.env").write_text(f"SERVE_OPTIONS=--port 0\nDSPREBUILD_TOKEN={TOKEN}")
    [command] = commands_of(root, "server")
    with start(*command) as server:
        try:
            url = server.stdout.readline().strip()
            assert url, server.stderr.read()
            wait_for_port(urlsplit(url).port, server)
            record = publish(open_cache(url, token=TOKEN), root / "made")
            assert stop_service(server) == 0
        finally:
            stop(server)
    assert listed_in(open_cache(root / "var/lib/dsprebuild/cache")) == [record]


def test_gc_keeps_the_fleets_op_and_removes_an_old_one(root):
    prefix = make_environment(root / "env", root / "scratch")
    (root / "etc/dsprebuild/fleet.toml").write_text(fleet_text(prefix, "cpu_adam"))
    cache, stack = open_cache(root / "var/lib/dsprebuild/cache"), find_environment(str(prefix)).stack("deepspeed")
    needed = publish(cache, root / "made", "cpu_adam", accelerator="cpu", stack=stack)
    publish(cache, root / "made")
    age(root / "var", days=200)
    for command in commands_of(root, "gc"):
        run(*command)
    assert listed_in(cache) == [needed]


@pytest.mark.matrix
def test_the_worker_builds_what_a_job_missed(root, toy_env, toolchains):
    (root / "etc/dsprebuild/fleet.toml").write_text(fleet_text(toy_env, toy.OP))
    (root / "etc/dsprebuild/services.env").write_text("WORKER_OPTIONS=--toolchain system")
    [command] = commands_of(root, "worker")
    variables = {"DSPREBUILD_CACHE": root / "var/lib/dsprebuild/cache", "DSPREBUILD_ON_MISS": "wait"}
    with start(*command) as worker:
        try:
            worker.stderr.readline()  # It has said that it is at work.
            job = run(toy_env / "bin/python", "-c", f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer)", variables=variables)
            assert job.stdout == "42\n"
            assert stop_service(worker) == 0
        finally:
            stop(worker)


@pytest.mark.matrix
def test_the_workflows_steps_build_sign_and_publish_a_fleet(toy_env, own_wheel, tmp_path):
    key = dsprebuild_json("keygen", tmp_path / "key")
    given = {
        "vars.DSPREBUILD_SOURCE": own_wheel.as_uri(),
        "secrets.DSPREBUILD_TOKEN": TOKEN,
        "secrets.DSPREBUILD_SIGNING_KEY": (tmp_path / "key").read_text(),
    }
    (runner := tmp_path / "runner").mkdir()
    common = {"RUNNER_TEMP": runner, "DSPREBUILD_CACHE": None, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    with serving(tmp_path / "served", variables={"DSPREBUILD_TOKEN": TOKEN}) as url:
        (tmp_path / "dsprebuild.toml").write_text(fleet_text(toy_env, toy.OP, url))
        for step in yaml.safe_load((DEPLOY / "build-fleet.yml").read_text())["jobs"]["build"]["steps"]:
            if "run" in step:
                variables = {name: given[value.strip("${} ")] for name, value in step["env"].items()}
                run("bash", "-ec", step["run"], variables=common | variables, cwd=tmp_path)
    [record] = listed_in(open_cache(tmp_path / "served"))
    assert list(record.artifact.signatures) == [key["key_id"]] and not (runner / "signing-key").exists()
