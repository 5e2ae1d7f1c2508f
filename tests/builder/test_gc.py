import json
import os
import shutil
import time

import pytest
from click.testing import CliRunner

from dsprebuild.builder import build_folder
from dsprebuild.builder.build_folder import BuildFolder
from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.cache.locks import best_effort_lock
from dsprebuild.cli import dsprebuild
from support.artifacts import STACK, settings

OURS = [STACK.key, "toolchains/g++-12-glibc-2.28", "toolchains/nvcc-12.4", "environments/0123456789ab"]
OURS.append(STACK._replace(provider="triton").key)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A build folder in which nothing has been used for years. It also holds a user's own folders, and a link."""
    monkeypatch.setenv("DSPREBUILD_BUILD_DIR", str(root := tmp_path / "build"))
    for name in [*OURS, "thesis"]:
        (root / name).mkdir(parents=True)
        (root / name / ".dsprebuild-complete").write_text("x" * 1000)
        (root / name / "trees").mkdir()
    for name in ("toolchains/my-gcc-12", "environments/aaaaaaaaaaaa", "cp311-torch2.5-aaaaaaaaaaaa"):
        (root / name).mkdir()
    (root / "toolchains/linked").symlink_to(root / "thesis")
    for path in root.rglob("*"):
        os.utime(path, (0, 0))
    return root


def removed(*flags):
    report = json.loads(CliRunner().invoke(dsprebuild, ["gc", "--build-dir", "--json", *flags]).stdout)
    return sorted(removal["what"] for removal in report["places"][0]["removals"])


def test_what_no_build_has_used_lately_goes_and_the_users_own_files_stay(root):
    Conda(settings(build_dir=root)).install("nvcc-12.4")
    unused = sorted(set(OURS) - {"toolchains/nvcc-12.4"})
    assert removed() == [] and removed("--older-than", "30d") == unused
    assert removed("--older-than", "30d", "--delete") == unused
    assert {file.parent.name for file in root.rglob(".dsprebuild-complete")} == {"nvcc-12.4", "thesis"}


def test_the_least_recently_used_go_until_the_rest_fits(root):
    os.utime(root / OURS[0])
    assert removed("--max-size", "1k") == sorted(OURS[1:])


@pytest.mark.parametrize("below", ["", "allowed/0123"], ids=["a build", "a worker's"])
def test_nothing_goes_while_a_build_is_running(root, below):
    with BuildFolder(root / below, STACK).occupied():
        assert removed("--max-size", "0", "--delete") == []


def test_a_workers_environments_go_unless_it_is_installing(root):
    names = [f"allowed/{'a' * 20}", "allowed/downloads"]
    for name in (*names, "allowed/thesis"):
        (root / name).mkdir(parents=True)
        (root / name / "CACHEDIR.TAG").write_text("x")
        (root / name / "toolchains").symlink_to("../../toolchains")
    with best_effort_lock(root / "allowed/lock", wait=0):
        assert removed("--max-size", "0", "--delete") == []
    assert removed("--max-size", "0", "--delete") == sorted(OURS + names)
    assert sorted(os.listdir(root / "allowed")) == ["lock", "thesis"]


def test_a_long_compile_is_not_taken_for_a_killed_build(root, monkeypatch):
    monkeypatch.setattr(build_folder, "_BEAT_SECONDS", 0.01)
    with (folder := BuildFolder(root, STACK)).occupied():
        os.utime(scratch := folder.scratch(), (0, 0))
        while not scratch.stat().st_mtime:
            time.sleep(0.01)
        assert removed("--max-size", "0") == []


def test_what_a_killed_build_or_a_killed_gc_has_left_goes(root, monkeypatch):
    (run := root / OURS[0] / "runs" / ("a" * 16)).mkdir(parents=True)
    os.utime(run, (time.time() - 700,) * 2)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        assert removed("--max-size", "0", "--delete") == sorted(OURS)
    assert removed("--delete") == []
    assert [file.parent.name for file in root.rglob(".dsprebuild-complete")] == ["thesis"]


def test_a_build_removes_only_its_own_old_files(tmp_path):
    folder = BuildFolder(tmp_path / "scratch", STACK)
    logs = ("slurm-1234.out", "run-1/model.ckpt", "20240101-120000-7.log")
    theirs = [*(folder.log.parent / name for name in logs), folder.objects / "mine.o", folder.trees / "oak/leaf"]
    ours = [folder.log, folder.objects / f"{'a' * 20}.o", folder.trees / ("a" * 20) / "op.cpp"]
    for file in theirs + ours:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    with folder.occupied():
        pass
    assert [file for file in theirs + ours if file.exists()] == theirs
