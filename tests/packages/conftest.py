import pytest

import lab
from support import packages
from support.processes import dsprebuild_json


@pytest.fixture(autouse=True)
def build_dir(tmp_path, monkeypatch):
    """Each test starts with no objects. The link is never followed by a pure test."""
    (tmp_path / "build").mkdir()
    (tmp_path / "build/toolchains").symlink_to(lab.BUILD_DIR / "toolchains")
    monkeypatch.setenv("DSPREBUILD_BUILD_DIR", str(tmp_path / "build"))
    return tmp_path / "build"


@pytest.fixture(scope="session")
def toy_site(once_a_run, toolchains):
    """A folder with the toy's sdist, and a cache in which it is built for cu124 and two GPUs. Don't change it."""

    def make(folder):
        sdist = packages.toy_sdist(folder)
        (folder / "build").mkdir()
        (folder / "build/toolchains").symlink_to(toolchains)
        wanted = ["--python", lab.environment("cu124"), "--package", sdist, "--arch", "8.6;9.0"]
        dsprebuild_json(
            "build", *wanted, "--cache", folder / "cache", variables={"DSPREBUILD_BUILD_DIR": folder / "build"}
        )

    return once_a_run("toy-package", make)
