"""A library that is copied into a wheel takes its package's licence along."""

import json
import tarfile

import pytest

from dsprebuild.builder.packing import add_licence, has_licences
from dsprebuild.builder.toolchain.conda import Conda
from support.artifacts import settings

LGPL = "GNU LESSER GENERAL PUBLIC LICENSE"


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def licence_of(library, folder):
    add_licence(library, folder)
    return (folder / "libaio.LICENSE").read_text("utf-8")


def test_the_hosts_libaio_comes_with_the_whole_licence(host_compiler, tmp_path):
    assert LGPL in licence_of(host_compiler.library("libaio.so").resolve(), tmp_path)


def test_a_conda_package_that_we_install_keeps_its_licence(tmp_path):
    index = {"name": "libaio", "version": "1", "build": "0", "build_number": 0, "subdir": "noarch", "depends": []}
    write(tmp_path / "info/index.json", json.dumps(index))
    write(tmp_path / "info/paths.json", json.dumps({"paths_version": 1, "paths": []}))
    write(tmp_path / "info/licenses/COPYING", "the terms")
    write(tmp_path / "channel/noarch/repodata.json", json.dumps({"packages": {"libaio-1-0.tar.bz2": index}}))
    with tarfile.open(tmp_path / "channel/noarch/libaio-1-0.tar.bz2", "w:bz2") as archive:
        archive.add(tmp_path / "info", "info")
    conda = Conda(settings(build_dir=tmp_path / "build", conda_channel=(tmp_path / "channel").as_uri()))
    assert licence_of(conda.install("libaio", ["libaio"], alone=True) / "lib/libaio.so.1", tmp_path) == "the terms"


def test_an_artifact_whose_library_has_no_licence_is_recognised():
    assert has_licences(["cpu_adam.so"]) and has_licences(["async_io.so", "libaio.so.1t64", "libaio.LICENSE"])
    assert not has_licences(["async_io.so", "libaio.so.1"])


@pytest.mark.parametrize(
    ("folder", "licence"),
    [
        ("lib64", "share/licenses/libaio/COPYING"),
        ("lib/x86_64-linux-gnu", "share/doc/libaio1t64/copyright"),
        ("lib", "pkgs/libaio/info/licenses/COPYING"),
    ],
)
def test_each_kind_of_package_has_its_place_for_the_licence(tmp_path, folder, licence):
    write(tmp_path / licence, "the terms")
    write(tmp_path / "conda-meta/libaio-0.3-0.json", json.dumps({"extracted_package_dir": f"{tmp_path}/pkgs/libaio"}))
    assert licence_of(tmp_path / folder / "libaio.so.1.0.2", tmp_path) == "the terms"


def test_a_missing_licence_is_a_warning_and_no_other_packages_is_taken(tmp_path, capsys):
    write(tmp_path / "share/licenses/libaio/COPYING", "the terms of another copy")
    add_licence(tmp_path / "local/lib/libaio.so.1", tmp_path)
    assert "has no licence file" in capsys.readouterr().err
    assert not (tmp_path / "libaio.LICENSE").exists()
