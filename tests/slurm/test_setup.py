"""`slurm setup`, and the scripts that it writes."""

import os
import re
import shlex
import sys

import pytest
from click.testing import CliRunner

from dsprebuild.cli import dsprebuild, slurm
from dsprebuild.slurm import scripts, setup
from dsprebuild.slurm.prolog import open_to_others
from support.processes import run
from support.slurm import USER, cluster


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
    assert site.artifacts("site-*") == ([] if status else ["cpu_adam"])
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
    assert "Did you mean 'cpu_adam'" in refusal("--user", "--ops", "cpu_adan")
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


def test_root_runs_dsprebuilds_files_and_a_link_to_a_users_file_is_no_safer(as_root, tmp_path):
    assert {sys.executable, scripts.__file__} <= set(map(str, setup.code_that_root_runs()))
    (tmp_path / "theirs").touch()
    os.chown(tmp_path / "theirs", USER.pw_uid, USER.pw_gid)
    (tmp_path / "link").symlink_to("theirs")
    assert tmp_path / "theirs" in open_to_others([tmp_path / "link"])


@pytest.mark.parametrize("kind", ["link", "fifo"])
def test_the_scripts_last_words_follow_no_link_and_wait_for_nobody(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    log = tmp_path / "the log"
    log.symlink_to(tmp_path / "precious") if kind == "link" else os.mkfifo(log)
    scripts.write_scripts({tmp_path / "prolog": scripts.prolog_script([], tmp_path, log, None)})
    run("env", "-i", tmp_path / "prolog", timeout=60)
    assert not (tmp_path / "precious").exists()


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    """`setup` in this process, with no environment to check. Returns what it said, or only its `stdout`."""
    monkeypatch.setattr(slurm, "_check_environments", lambda *arguments: None)
    monkeypatch.setattr(setup, "code_that_root_runs", list)
    (tmp_path / "site.toml").write_text('cache = "cache"\nsite_store = "site"\ntrusted_keys = ["site.pub"]')
    (tmp_path / "logs").mkdir(0o755)

    def set_up(*flags, stream="output"):
        own = [tmp_path / "bin", "--env", tmp_path, "--config", tmp_path / "site.toml", "--log", tmp_path / "logs/log"]
        result = CliRunner().invoke(dsprebuild, ["slurm", "setup", *map(str, [*own, *flags])], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return getattr(result, stream)

    return set_up


@pytest.mark.parametrize(
    ("name", "mode"), [("own", 0o777), ("task", 0o1777), ("site.pub", 0o666), ("logs", 0o777), ("logs", 0o1777)]
)
def test_it_warns_of_the_sites_scripts_the_keys_and_the_logs_folder(as_root, set_up, tmp_path, name, mode):
    own, task, _ = (executable(tmp_path / name, "") for name in ("own", "task", "site.pub"))
    assert "Warning" not in set_up("--existing-prolog", own, "--existing-task-prolog", task)
    (tmp_path / name).chmod(mode)
    assert f"can change {tmp_path / name}," in set_up()


def test_the_sites_scripts_stay_chained_until_they_are_dropped(set_up, tmp_path):
    def texts():
        return [(tmp_path / "bin" / name).read_text() for name in (scripts.PROLOG, scripts.TASK_PROLOG)]

    set_up()
    plain, own = texts(), executable(tmp_path / "site's\n€.sh", "")
    set_up("--existing-prolog", own, "--existing-task-prolog", own)
    chaining = texts()
    assert set_up().count(f"still runs {own}") == 2
    assert texts() == chaining != plain
    set_up("--drop-existing")
    assert texts() == plain


def test_by_default_only_the_prolog_is_printed_and_both_scripts_are_kept_up_to_date(set_up, tmp_path):
    set_up("--require")
    task = tmp_path / "bin" / scripts.TASK_PROLOG
    assert "--require" in task.read_text()
    assert set_up(stream="stdout") == f"Prolog={tmp_path}/bin/{scripts.PROLOG}\n"
    assert "--require" not in task.read_text()


@pytest.mark.parametrize("flags", ["--task-prolog", "--require", "--ops cpu_adam", "--existing-task-prolog /bin/true"])
def test_the_task_prolog_is_printed_with_its_mount_when_a_flag_asks_for_it(set_up, tmp_path, flags):
    task = tmp_path / "bin" / scripts.TASK_PROLOG
    assert set_up(*flags.split(), stream="stdout").splitlines()[1:] == [f"TaskProlog={task}"]
    assert f"{task} {task} none x-create=file,bind,ro" in set_up(*flags.split(), stream="stderr")


def test_the_printed_mounts_are_all_that_the_task_prolog_needs_in_a_container(set_up, tmp_path):
    own = executable(tmp_path / "site's own", "echo export WHO=site")
    mounts = re.findall(r"(\S+) (\S+) none x-create", set_up("--existing-task-prolog", own))
    binds = [word.replace(r"\040", " ") for mount in mounts for word in ("--ro-bind", *mount)]
    image = [word for folder in ("/usr", "/bin", "/lib", "/lib64") for word in ("--ro-bind", folder, folder)]
    task = tmp_path / "bin" / scripts.TASK_PROLOG
    assert "No such file" in run("bwrap", *image, task, status=1).stderr
    assert run("bwrap", *image, *binds, task).stdout == "export WHO=site\n"


def test_a_user_is_told_the_mount_for_a_container(set_up, tmp_path):
    task = tmp_path / "bin" / scripts.TASK_PROLOG
    assert f"--container-mounts={task}:{task}:ro" in set_up("--user", stream="stderr")


def test_a_site_with_a_folder_of_prologs_links_ours_and_it_runs_after_theirs(set_up, tmp_path, monkeypatch):
    folder, order = tmp_path / "prolog.d", tmp_path / "order"
    folder.mkdir()
    executable(folder / "50-mount", f"echo site >> {order}")
    monkeypatch.setattr(sys, "executable", str(executable(tmp_path / "python", f"echo dsprebuild >> {order}")))
    [link] = re.findall(r"ln -s .*", set_up())
    run(*shlex.split(link.replace("/etc/slurm/prolog.d", str(folder))))
    with cluster(monkeypatch, f"Prolog={folder}/*"):
        run("srun", "true")
    assert order.read_text().split() == ["site", "dsprebuild"]
