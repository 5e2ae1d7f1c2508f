"""How pip or uv is run, and how its failure is reported."""

import os
import signal
import sys

import pytest

from dsprebuild.builder.packing import pack
from dsprebuild.errors import DsprebuildError
from dsprebuild.installer.programs import Installer, uv_for
from support.processes import start


def test_a_failure_shows_the_last_lines_without_the_indexs_password():
    installer = Installer(
        ("sh", "-c", 'echo "cannot reach $INDEX" >&2; false'), variables={"INDEX": "https://a:pw@host"}
    )
    with pytest.raises(DsprebuildError) as caught:
        installer.install(["op.whl"])
    assert caught.value.cause.splitlines()[1:] == ["  cannot reach https://host"]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_an_installer_finishes_though_our_whole_group_gets_a_signal(ending, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    installer = Installer(("sh", "-c", f"exec > {pipe}; sleep 0.5; echo whole"))
    script = f"""
import signal
from dsprebuild.installer.programs import Installer
signal.signal(signal.SIGTERM, signal.default_int_handler)
{installer}.install([])
"""
    with start(sys.executable, "-c", script, start_new_session=True) as ours, pipe.open() as installed:
        os.killpg(ours.pid, ending)
        assert installed.read() == "whole\n"


def test_tools_go_into_their_folder_though_pip_is_set_to_install_for_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_USER", "1")
    wheel = pack(tmp_path / "tool-1-py3-none-any.whl", {"tool.py": b""})
    Installer((sys.executable, "-m", "pip")).install(["--no-index", "--target", tmp_path / "tools", wheel])
    assert (tmp_path / "tools/tool.py").is_file()


def test_an_installer_that_is_not_there_is_named():
    with pytest.raises(DsprebuildError, match="/no/uv"):
        Installer(("/no/uv", "pip")).remove(["op"])


def test_uv_gets_pips_mirror_unless_the_user_has_named_one_for_uv(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = file:///mirror\nfind-links = /from/the/file\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_FIND_LINKS", "/one /two")
    variables = uv_for("python").variables
    assert (variables["UV_DEFAULT_INDEX"], variables["UV_FIND_LINKS"]) == ("file:///mirror", "/one,/two")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert "--no-index" in uv_for("python").installation(["op"])
    monkeypatch.setenv("UV_DEFAULT_INDEX", "file:///own")
    assert "UV_DEFAULT_INDEX" not in uv_for("python").variables
