"""How a failure of pip or uv is reported."""

import pytest

from dsprebuild.errors import DsprebuildError
from dsprebuild.installer.programs import Installer


def test_a_failure_shows_the_last_lines_without_the_indexs_password():
    installer = Installer(
        ("sh", "-c", 'echo "cannot reach $INDEX" >&2; false'), variables={"INDEX": "https://a:pw@host"}
    )
    with pytest.raises(DsprebuildError) as caught:
        installer.install(["op.whl"])
    assert caught.value.cause == "The installer failed:\n  cannot reach https://host\n"


def test_an_installer_that_is_not_there_is_named():
    with pytest.raises(DsprebuildError, match="Cannot run /no/uv: No such file"):
        Installer(("/no/uv", "pip")).remove(["op"])
