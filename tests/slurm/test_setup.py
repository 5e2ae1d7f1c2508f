"""`slurm setup`, and the scripts that it writes."""

import os
import sys

import pytest

from dsprebuild.slurm import scripts
from support.processes import run
from support.slurm import USER


def executable(file, body):
    file.write_text(f"#!/bin/sh\n{body}\n")
    file.chmod(0o755)
    return file


@pytest.mark.parametrize("status", [0, 7])
def test_the_sites_own_scripts_run_and_keep_their_status(site, status):
    site.publish("cpu_adam")
    own = executable(site.folder / "site's $own.sh", f'echo "export WHO=$SLURM_JOB_USER"; exit {status}')
    lines = site.set_up("--existing-prolog", own, "--existing-task-prolog", own)
    written = dict(line.split("=") for line in lines)
    assert list(written) == ["Prolog", "TaskProlog"]
    assert run("env", "-i", "SLURM_JOB_USER=ann", written["Prolog"], status=status).stdout == "export WHO=ann\n"
    assert site.held("site-*") == ([] if status else ["cpu_adam"])
    lines = site.as_user(written["TaskProlog"], status=status).stdout.splitlines()
    assert lines[0].startswith("export TRITON_CACHE_DIR=") and lines[-1] == "export WHO="


@pytest.mark.parametrize(("body", "status"), [("exit 3", 3), ("exec /bin/sleep 3600", 137)])
def test_the_prolog_succeeds_though_python_fails_or_hangs(tmp_path, monkeypatch, body, status):
    monkeypatch.setattr(sys, "executable", str(executable(tmp_path / "python", body)))
    monkeypatch.setattr(scripts, "PROLOG_SECONDS", 0)
    scripts.write_scripts({tmp_path / "prolog": scripts.prolog_script([], tmp_path, tmp_path / "log", None)})
    run("env", "-i", tmp_path / "prolog")
    assert f"ended with status {status}" in (tmp_path / "log").read_text()


def test_mistakes_are_refused_before_anything_is_written(site):
    def refusal(*flags):
        return site.dsprebuild("slurm", "setup", site.folder / "scripts", *flags, status=2).stderr

    assert "use --user" in refusal()
    assert "has no torch" in refusal("--env", site.folder)
    assert "Did you mean 'cpu_adam'" in refusal("--env", site.env, "--ops", "cpu_adan")
    assert "names no cache" in refusal("--env", site.env, "--config", site.folder / "absent.toml")
    assert "not executable" in refusal("--user", "--existing-task-prolog", site.config)
    assert not (site.folder / "scripts").exists()

    assert site.set_up() == site.set_up()
    ours = site.folder / "scripts" / scripts.TASK_PROLOG
    assert "own script" in refusal("--user", "--existing-task-prolog", ours)
    ours.write_text("the site's")
    assert "did not write it" in refusal("--user") and ours.read_text() == "the site's"


def test_it_warns_of_what_root_would_trust_and_others_can_change(site):
    def warnings(folder):
        flags = ["--env", site.env, "--config", site.config, "--log", site.log]
        return [line for line in site.dsprebuild("slurm", "setup", folder, *flags).stderr.split("\n") if "Warn" in line]

    assert warnings(site.folder / "scripts") == []
    [warning] = warnings(site.home / "scripts")
    assert f"can change {site.home}," in warning


def test_root_runs_dsprebuilds_files_and_a_link_to_a_users_file_is_no_safer(tmp_path):
    assert {sys.executable, scripts.__file__} <= set(map(str, scripts.code_that_root_runs()))
    (tmp_path / "theirs").touch()
    os.chown(tmp_path / "theirs", USER.pw_uid, USER.pw_gid)
    (tmp_path / "link").symlink_to("theirs")
    assert tmp_path / "theirs" in scripts.open_to_others([tmp_path / "link"])
