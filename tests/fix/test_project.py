"""The hook's line in a uv project, with real uv."""

import shutil
import sys
from pathlib import Path

import pytest
import tomlkit

import lab
from dsprebuild.cache.own_wheel import own_wheel
from dsprebuild.errors import DsprebuildError
from dsprebuild.fix.project import add_hook, locks_hook, remove_hook

PROJECT = '[project]\nname = "train"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["{}"]\n'


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("UV", str(Path(sys.executable).with_name("uv")))
    monkeypatch.setenv("UV_SYSTEM_CERTS", "1")
    (folder := tmp_path / "my project").mkdir()
    return folder


def lock(project, text, *flags):
    (project / "pyproject.toml").write_text(text)
    lab.uv("--directory", project, "lock", "--python", sys.executable, *flags)


def contents(project):
    return {file.name: file.read_bytes() for file in project.iterdir()}


@pytest.mark.parametrize("more", ["", '\n[dependency-groups]\ndev = [\n    "idna",\n]\n'])
def test_the_line_is_exact_holds_in_a_copy_and_comes_out_again(project, tmp_path, more):
    lock(project, text := PROJECT.format("packaging") + more)
    add_hook(project, sys.executable)
    line = tomlkit.parse((project / "pyproject.toml").read_text())["dependency-groups"]["dev"][0]
    assert line.startswith(f"dsprebuild=={own_wheel().version}")

    moved = shutil.move(project, tmp_path / "elsewhere")
    lab.uv("--directory", moved, "sync", "--locked", "--python", sys.executable)
    assert (moved / ".venv/bin/dsprebuild").exists()
    remove_hook(moved, sys.executable)
    assert ((moved / "pyproject.toml").read_text(), locks_hook(moved)) == (text, False)


def test_an_index_of_the_users_shell_stays_out_of_the_project(project, monkeypatch):
    lock(project, PROJECT.format("packaging"))
    (index := project.parent / "a-token").mkdir()
    monkeypatch.setenv("UV_INDEX", index.as_uri())
    add_hook(project, sys.executable)
    assert "a-token" not in (project / "pyproject.toml").read_text()


def test_a_locked_version_never_changes(project):
    lock(project, PROJECT.format("click>=7"), "--upgrade-package", "click==7.1.2")
    before = contents(project)
    with pytest.raises(DsprebuildError, match="click"):
        add_hook(project, sys.executable)
    assert contents(project) == before
