"""A folder that a setting or a flag names may hold its user's own files, and they stay."""

import pytest

from dsprebuild.bundle.label import Label
from dsprebuild.bundle.making import require_room
from dsprebuild.cache.maintenance.retention import Limits
from dsprebuild.errors import UsageError
from dsprebuild.resolver.gc import clean_store
from dsprebuild.resolver.stores import WritableStore
from dsprebuild.slurm.prolog import log_line
from support.artifacts import STACK


def write(file, data=b"mine"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    return file


def test_cleaning_a_store_leaves_a_folder_that_only_looks_like_an_ops(tmp_path):
    theirs, ours = (write(tmp_path / "v1" / top / "run" / ("a" * 20) / "file") for top in ("llama", STACK.key))
    clean_store(WritableStore(tmp_path), Limits(), delete=True)
    assert theirs.exists() and not ours.exists()


@pytest.mark.parametrize("name", ["install.py", "bundle/notes.txt", "bundle/bundle.json"])
def test_a_bundle_is_not_made_again_over_a_users_file(tmp_path, name):
    write(tmp_path / "bundle/bundle.json", Label("3.11", "x86_64", "cpu", [], "", "", {"pip-1.whl": ""}).dump())
    write(tmp_path / "bundle/pip-1.whl")
    require_room(tmp_path)
    write(tmp_path / name)
    with pytest.raises(UsageError):
        require_room(tmp_path)


@pytest.mark.parametrize("name", ["log", "log.1"])
def test_the_prolog_rotates_no_line_of_another_program_away(tmp_path, name):
    write(tmp_path / name, b"the site's own line\n")
    for _ in range(4):
        log_line(tmp_path / "log", "x" * 2**20)
    assert (tmp_path / name).read_bytes().startswith(b"the site's own line")
