"""Installs by the real solver, from a channel of one tiny package."""

import errno
import fcntl
import hashlib
import io
import json
import os
import tarfile

import pytest
import rattler

from dsprebuild.builder.toolchain.conda import Conda
from dsprebuild.errors import BuildError
from support.artifacts import settings

PLACEHOLDER = "/opt/placeholder"


@pytest.fixture
def build_dir(tmp_path):
    return tmp_path / "Zoë 数据"


@pytest.fixture
def conda(tmp_path, build_dir):
    """Its package `tool` wants a driver for CUDA 13, and has a file that names the folder it is installed in."""
    index = {"name": "tool", "version": "1", "build": "0", "build_number": 0, "constrains": ["__cuda >=13"]}
    paths = [{"_path": "home", "path_type": "hardlink", "prefix_placeholder": PLACEHOLDER, "file_mode": "text"}]
    files = {
        "info/index.json": json.dumps(index),
        "info/paths.json": json.dumps({"paths_version": 1, "paths": paths}),
        "home": PLACEHOLDER,
    }
    (folder := tmp_path / "channel/noarch").mkdir(parents=True)
    with tarfile.open(package := folder / "tool-1-0.tar.bz2", "w:bz2") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    record = index | {"subdir": "noarch", "depends": [], "sha256": hashlib.sha256(package.read_bytes()).hexdigest()}
    (folder / "repodata.json").write_text(json.dumps({"packages": {package.name: record}}))
    return Conda(settings(build_dir=build_dir, conda_channel=folder.parent.as_uri()))


def failing(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [failing, lambda *_: None])
def test_installs_that_no_lock_keeps_apart_both_succeed(conda, build_dir, monkeypatch, flock):
    def overtake(prefix):
        (prefix / "mine").touch()
        (conda.install("tool", ["tool"]) / "in use").touch()
        assert (prefix / "mine").exists()

    monkeypatch.setattr(fcntl, "flock", flock)
    prefix = conda.install("tool", ["tool"], finish=overtake)
    assert (prefix / "in use").exists()
    assert (prefix / "home").read_text() == str(prefix)
    assert not list(build_dir.glob("toolchains/.drafts/*"))


def test_the_solver_keeps_its_locks_out_of_a_folder_that_has_none(conda, build_dir, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing)
    locks = []
    conda.install("tool", ["tool"], finish=lambda _: locks.extend(file.name for file in build_dir.rglob("*.lock")))
    assert locks == ["tool.lock"]


def test_only_what_a_killed_install_left_is_removed(conda, build_dir):
    for name in ("mine/bin", ".drafts/letter", ".drafts/dsprebuild-abcd1234"):
        (build_dir / "toolchains" / name).mkdir(parents=True)
        os.utime(build_dir / "toolchains" / name, (0, 0))
    with pytest.raises(BuildError):
        conda.install("mine", ["tool"])
    assert (conda.install("tool", ["tool"]) / "home").exists()
    assert os.listdir(build_dir / "toolchains/mine") == ["bin"]
    assert os.listdir(build_dir / "toolchains/.drafts") == ["letter"]


def test_an_old_driver_does_not_rule_out_a_compiler(conda, monkeypatch):
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "12.4")
    with_driver = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    assert "__cuda" in [each.into_generic().name.normalized for each in with_driver]
    monkeypatch.setattr(rattler.VirtualPackage, "detect", lambda: with_driver)
    assert (conda.install("tool", ["tool"]) / "home").exists()
