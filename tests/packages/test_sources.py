"""Getting a package's source from an archive or an address."""

import os
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from dsprebuild.builder.build_folder import BuildFolder
from dsprebuild.builder.package import source as sources
from dsprebuild.errors import BuildError, DiskError
from dsprebuild.model.package import Spec
from support import artifacts


@pytest.fixture
def fetch(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(sources, "find_spec", lambda name: None)  # Asking pip for its settings takes a second.
    environment = artifacts.stand_in_environment(tmp_path)
    return lambda spec: sources.fetch_source(Spec.parse(str(spec)), environment, tmp_path_factory.mktemp("scratch"))


def archive_of(folder, *names):
    """Each file in it is a program."""
    with tarfile.open(file := folder / "pack-1.tar.gz", "w:gz") as archive:
        for name in names:
            (member := tarfile.TarInfo(f"pack-1/{name}")).mode = 0o755
            archive.addfile(member)
    return file


def test_unpacking_a_program_leaves_the_umask_as_it_was(fetch, tmp_path):
    before = os.umask(0o027)
    fetch(archive_of(tmp_path, "setup.py"))
    assert os.umask(before) == 0o027


def test_a_bare_name_that_is_also_a_folder_is_not_taken_from_the_index(fetch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "_download", lambda *_: pytest.fail("The index was asked."))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/setup.py").touch()
    with pytest.raises(BuildError):
        fetch("mine")
    assert fetch("./mine").digest


def test_an_archive_cannot_write_outside_its_folder(fetch, tmp_path):
    with pytest.raises(BuildError):
        fetch(archive_of(tmp_path, "setup.py", "../../escaped"))
    assert list(tmp_path.parent.glob("escaped")) == []


def test_each_subdirectory_is_a_source_of_its_own_and_keeps_the_files_around_it(fetch, tmp_path):
    address = archive_of(tmp_path, "a/setup.py", "b/setup.py", "shared.h").as_uri()
    first, second = (fetch(f"{address}#subdirectory={name}") for name in "ab")
    assert first.digest != second.digest
    assert (first.project.name, (first.folder / "shared.h").exists()) == ("a", True)


@pytest.mark.parametrize(("marker", "is_kept"), [("PKG-INFO", True), ("README", False)])
def test_only_an_sdist_keeps_its_list_of_data_files(marker, is_kept, fetch, tmp_path):
    source = fetch(archive_of(tmp_path, "setup.py", marker, "pack.egg-info/SOURCES.txt"))
    sources.copy_source(source.folder, tmp_path / "copy")
    assert (tmp_path / "copy/pack.egg-info/SOURCES.txt").exists() == is_kept


def test_a_failed_download_shows_no_token(fetch):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        with pytest.raises(BuildError) as error:
            fetch(f"http://me:secret@127.0.0.1:{server.server_port}/pack.tar.gz?token=secret")
        server.shutdown()
    assert "501" in str(error.value) and "secret" not in str(error.value)


def test_a_setup_py_that_another_backend_would_not_run_is_refused(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[build-system]\nbuild-backend = "scikit_build_core.build"\n')
    with pytest.raises(BuildError, match="scikit_build_core"):
        sources.setup_tools(sources.Source(tmp_path, ""), artifacts.stand_in_environment(tmp_path), None)


def test_a_full_build_folder_is_not_blamed_on_the_spec(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "data").write_bytes(b"x")
    folder = BuildFolder(tmp_path / "build", artifacts.STACK)
    with pytest.raises(DiskError) as caught, folder.occupied(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "copyfile", lambda *_, **__: Path("/dev/full").write_bytes(b"x"))
        sources.fetch_source(Spec.parse(str(source)), artifacts.stand_in_environment(tmp_path), folder.fresh_folder())
    assert str(tmp_path / "build") in caught.value.cause
