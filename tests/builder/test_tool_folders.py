"""Filling a folder once where locks don't work. The installer is a stand-in, to set the order of events."""

import os
from contextlib import nullcontext

import pytest

from dsprebuild.builder import tool_folders
from dsprebuild.errors import DsprebuildError
from support.artifacts import settings


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "environments" / ("0" * 12)


@pytest.fixture
def build(prefix, monkeypatch):
    """Installs, and calls `meanwhile` between two packages, each of which is a file with the build's name."""
    monkeypatch.setattr(tool_folders, "best_effort_lock", lambda *arguments, **options: nullcontext(True))

    def build(name, meanwhile=lambda: None):
        def make(folder):
            folder.mkdir()
            (folder / "torch").write_text(name)
            meanwhile()
            (folder / "deepspeed").write_text(name)

        tool_folders.ToolFolders(settings(build_dir=prefix.parents[1]), "environments").once(prefix.name, "torch", make)

    return build


def installed_by(prefix):
    assert (prefix / ".dsprebuild-complete").exists()
    return {(prefix / package).read_text() for package in ("torch", "deepspeed")}


def fail():
    raise DsprebuildError("pip failed.")


def test_of_two_installs_at_once_the_first_to_end_stands_and_the_other_is_removed(build, prefix):
    build("slow", meanwhile=lambda: build("quick"))
    assert installed_by(prefix) == {"quick"}
    assert os.listdir(prefix.parent / ".drafts") == []


def test_an_install_that_fails_takes_nothing_from_one_that_is_running(build, prefix):
    def another_fails():
        with pytest.raises(DsprebuildError):
            build("bad", meanwhile=fail)

    build("good", meanwhile=another_fails)
    assert installed_by(prefix) == {"good"}
    assert os.listdir(prefix.parent / ".drafts") == []


def test_a_lock_that_is_never_released_stops_no_install(build, prefix, monkeypatch):
    monkeypatch.setattr(tool_folders, "best_effort_lock", lambda *arguments, **options: nullcontext(False))
    build("patient")
    assert installed_by(prefix) == {"patient"}


def test_an_environment_that_the_first_release_installed_in_place_is_kept(build, prefix):
    prefix.mkdir(parents=True)
    (prefix / ".dsprebuild-complete").touch()
    build("needless", meanwhile=fail)
    assert list(prefix.parent.iterdir()) == [prefix] and not prefix.is_symlink()


def test_a_link_to_nothing_is_replaced(build, prefix):
    prefix.parent.mkdir()
    prefix.symlink_to("x")
    build("new")
    assert installed_by(prefix) == {"new"}


def test_a_folder_that_is_in_the_way_is_never_removed(build, prefix):
    (prefix / "bin").mkdir(parents=True)
    with pytest.raises(DsprebuildError):
        build("new")
    assert os.listdir(prefix) == ["bin"]


def test_the_folder_of_a_killed_install_is_removed_once_it_is_old(build, prefix):
    names = ("dsprebuild-00000000", "dsprebuild-11111111", "backup")
    old, recent, users = (prefix.parent / ".drafts" / name for name in names)
    for folder in (old, recent, users):
        folder.mkdir(parents=True)
    for folder in (old, users):
        os.utime(folder, (0, 0))
    build("new")
    assert recent.exists() and users.exists() and not old.exists()
