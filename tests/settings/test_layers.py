"""An environment that imports another's packages keeps that one's trusted keys, and nothing else of its settings."""

import sys
from pathlib import Path

import pytest

from dsprebuild.errors import DsprebuildError
from dsprebuild.load.local import is_set_up
from dsprebuild.model.providers import PROVIDERS
from dsprebuild.settings import environment_file, load_settings


@pytest.fixture
def base_file(tmp_path, monkeypatch):
    """This process is in the environment `top`, which is layered on `base`."""
    monkeypatch.delenv("DSPREBUILD_CACHE")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "top"))
    monkeypatch.syspath_prepend(tmp_path / "base/lib/python3.11/site-packages")
    (file := environment_file(tmp_path / "base")).parent.mkdir(parents=True)
    file.write_text("trusted_keys = ['site.pub']\non_miss = 'wait'\n")
    return file


def test_only_the_keys_are_kept_and_they_set_nothing_up(base_file):
    settings = load_settings(Path(sys.prefix))
    assert (settings.trusted_keys, settings.on_miss) == ((base_file.with_name("site.pub"),), "error")
    assert not is_set_up(settings, [], PROVIDERS["deepspeed"])


def test_a_command_from_outside_sees_the_same_keys(base_file, tmp_path):
    assert load_settings(tmp_path / "other", sys.path).trusted_keys == (base_file.with_name("site.pub"),)
    assert load_settings(tmp_path / "other").trusted_keys == ()


def test_a_base_file_that_cannot_be_read_is_an_error(base_file):
    base_file.unlink()
    base_file.symlink_to("gone")
    with pytest.raises(DsprebuildError):
        load_settings(Path(sys.prefix))
