"""The prolog stages what it can, and nothing that goes wrong takes a node out of service."""

import os
import signal
import socket
import time

import pytest

from dsprebuild.slurm.staging import run_limited
from support.processes import free_port, run
from support.slurm import NODES, USER, cluster, node_states, wait_for_jobs


def prolog(site, *flags, **variables):
    own = ["--env", site.env, "--config", site.config, "--log", site.log]
    site.dsprebuild("slurm", "prolog", *flags, *own, variables={"SLURMD_NODENAME": "n1", **variables})
    return site.log.read_text()


@pytest.fixture
def stalled():
    """The URL of a server that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=100) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def run_array(site, *flags):
    done = site.home / f"done-{time.time_ns()}"
    site.as_user("sbatch", "--array=0-5", "-c2", *flags, "--wrap", f"echo $SLURMD_NODENAME >>{done}")
    wait_for_jobs()
    assert len(done.read_text().split()) == 6
    assert node_states() == dict.fromkeys(NODES, "idle")


def test_a_dead_or_stalled_cache_and_a_hostile_comment_leave_every_node_in_service(site, stalled, monkeypatch):
    site.publish("cpu_adam")
    planted = site.folder / "planted"
    comment = f"'; touch {planted} #$(touch {planted}) --env {site.home} --log {planted} cache={site.home}"
    with cluster(monkeypatch, *site.set_up("--task-prolog")):
        site.configure(f"http://127.0.0.1:{free_port()}")
        run_array(site)
        assert "the connection failed" in site.log.read_text()

        site.configure(stalled)
        run_array(site)
        # Which of the three limits ends the wait depends on how busy the machine is.
        endings = ("no answer within", "Stopped at the limit", "ended with status 137")
        assert any(words in site.log.read_text() for words in endings), site.log.read_text()

        site.configure(site.cache)
        run_array(site, f"--comment={comment}")
    assert not planted.exists() and str(site.home) not in site.log.read_text()
    assert site.artifacts("site-n1") == ["cpu_adam"]


def test_it_stages_both_accelerators_for_all_users_and_names_what_does_not_fit(site):
    site.publish("cpu_adam")
    site.publish("fused_adam", accelerator="cuda", arch="8.0")
    site.publish("async_io", libraries=("libabsent.so.1",))
    previous = os.umask(0o077)
    try:
        log = prolog(site)
    finally:
        os.umask(previous)
    assert site.artifacts("site-n1") == ["cpu_adam", "fused_adam"]
    assert "no async_io fits" in log and "libabsent.so.1" in log
    site.as_user("cat", *site.folder.glob("site-n1/v1/*/*/*/*.so"))
    assert site.as_user("find", site.folder / "site-n1", "-writable").stdout == ""


def test_it_takes_nothing_from_variables_and_runs_nothing_of_an_environment(site):
    site.publish("cpu_adam")
    other = site.folder / "other"
    (other / "bin").mkdir(parents=True)
    (other / "lib").symlink_to(site.env / "lib")
    (other / "bin/python").write_text(f"#!/bin/sh\ntouch {site.folder}/ran\n")
    (other / "bin/python").chmod(0o755)
    (other / "etc/dsprebuild").mkdir(parents=True)
    (other / "etc/dsprebuild/config.toml").write_text("not toml")
    log = prolog(site, "--env", other, DSPREBUILD_SITE_STORE=site.home / "mine", DSPREBUILD_CACHE=site.home)
    assert f"{other}: 1 cpu op ready" in log
    assert not (site.folder / "ran").exists() and not (site.home / "mine").exists()


def test_one_broken_environment_costs_the_others_nothing(site):
    site.publish("cpu_adam")
    assert "has no torch" in prolog(site, "--env", site.folder / "gone")
    assert site.artifacts("site-n1") == ["cpu_adam"]


@pytest.mark.parametrize(
    ("text", "words"), [("cache = ", "not valid TOML"), ("cahce = 'x'", "Did you mean 'cache'"), ("", "names no cache")]
)
def test_a_broken_configuration_is_logged(site, text, words):
    site.config.write_text(text)
    assert words in prolog(site)


@pytest.mark.parametrize("is_link", [False, True])
def test_a_site_store_that_a_user_prepared_is_refused(site, is_link):
    site.publish("cpu_adam")
    store = site.folder / "site-n1"
    store.symlink_to(site.folder / "dist") if is_link else store.mkdir()
    os.lchown(store, USER.pw_uid, USER.pw_gid)
    assert "root's alone" in prolog(site)
    assert not (store / "v1").exists()


def test_a_full_disk_is_logged(site):
    site.publish("cpu_adam", binary=os.urandom(200_000))
    site.set_up()
    small = ["bwrap", "--dev-bind", "/", "/", "--size", 65536, "--tmpfs", site.folder / "site-n1"]
    run(*small, site.folder / "scripts/dsprebuild-prolog", variables={"SLURMD_NODENAME": "n1"})
    assert "No space left" in site.log.read_text()


def test_a_read_that_never_returns_ends_at_the_limit(site):
    site.config.unlink()
    os.mkfifo(site.config)
    assert "limit of 0.5 s" in prolog(site, "--time-limit", 0.5)


def test_a_cache_that_is_down_is_not_asked_by_the_next_job(site):
    site.configure(f"http://127.0.0.1:{free_port()}")
    assert "Not asking again" not in prolog(site)
    assert "Not asking again" in prolog(site)


def test_the_limit_holds_for_work_that_ignores_signals():
    def work():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(3600)

    assert run_limited(work, 0.2, print) is None
