"""What a package requires is added to an environment, and its torch stays."""

import shutil
import sys
import venv
import zipfile

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from dsprebuild.installer.packages import install_packages, lacking_for, packages_in
from dsprebuild.installer.programs import Installer
from support.artifacts import stand_in_environment
from support.index import add_wheel, use_index

DIRECT_URL = '{"url": "file:///built/torch.whl", "archive_info": {}}'  # `pip freeze` shows this address.


def test_only_what_this_python_needs_and_nothing_brings_is_lacking(tmp_path):
    environment = stand_in_environment(tmp_path)._replace(abi="cp39")
    (environment.path[0] / "numpy-2.0.dist-info").mkdir()
    wanted = ["einops>=0.6", 'tomli; python_full_version < "3.10"']
    others = ["Torch==2.5.1", "NumPy", "Its_Twin", 'pytest; extra == "dev"', 'six; python_version < "3"', "bad >"]
    metadata = "".join(f"Requires-Dist: {each}\n" for each in [*wanted, *others]).encode()
    assert list(map(str, lacking_for(environment, [metadata, b"Name: its-twin\n" + metadata]))) == wanted


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.matrix)])
@pytest.mark.parametrize(
    ("required", "is_registered", "is_added"),
    [("torch", True, True), ("torch==2.5.1+cu124", True, False), ("torch", False, False)],
)
def test_no_requirement_replaces_torch(installer, required, is_registered, is_added, tmp_path, monkeypatch):
    index = use_index(tmp_path / "index", monkeypatch)
    add_wheel(index, "torch", "2.5.1+cu124", {"torch.py": "the index's"})
    add_wheel(index, "helper", "1", {}, [required])
    add_wheel(index, "package", "1", {})
    add_wheel(tmp_path, "torch", "2.5.1", {"torch.py": "own", "torch-2.5.1.dist-info/direct_url.json": DIRECT_URL})
    venv.create(prefix := tmp_path / "env", symlinks=True)
    [site] = prefix.glob("lib/*/site-packages")
    zipfile.ZipFile(next(tmp_path.glob("torch/*.whl"))).extractall(site)
    if not is_registered:
        shutil.rmtree(site / "torch-2.5.1.dist-info")
    environment = stand_in_environment(prefix)._replace(path=(site,))
    pip = Installer((sys.executable, "-m", "pip", "--python", environment.python))
    uv = Installer((find_uv_bin(), "pip"), ("--python", environment.python), sources=("--index-url", index.as_uri()))
    install_packages({"pip": pip, "uv": uv}[installer], environment, ["package"], [Requirement("helper")])
    added = {"package", "helper"} if is_added else {"package"}
    assert ((site / "torch.py").read_text(), packages_in(environment).keys() - {"torch"}) == ("own", added)
