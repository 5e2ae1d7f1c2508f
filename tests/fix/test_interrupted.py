"""An environment into which the hook is only half installed, and one that `fix` may not install into."""

import os
import shutil
import stat
import sys
import zipfile

import pytest

import lab
from dsprebuild.errors import ForbiddenError
from dsprebuild.fix.plan import make_plan
from dsprebuild.fix.room import has_half_hook
from dsprebuild.fix.run import carry_out
from dsprebuild.hook import is_whole
from dsprebuild.installer.programs import Installer
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.node.finding import find_environment
from support.artifacts import settings, stand_in_environment
from support.processes import run

WATCHED = "import triton.backends; print(triton.backends.IS_STOCK)"


def bare_venv(prefix):
    run(sys.executable, "-m", "venv", "--without-pip", prefix)
    return lab.site_packages(prefix)


@pytest.mark.parametrize("last", ["dsprebuild/hook/__init__.py", "dsprebuild/hook/patching.py", "METADATA"])
@pytest.mark.parametrize("disable", ["1", None])
def test_half_a_hook_leaves_jobs_alone(own_wheel, tmp_path, last, disable):
    site = bare_venv(tmp_path / "env")
    (site / "triton").mkdir()
    (site / "triton/backends.py").write_text("IS_STOCK = True")
    with zipfile.ZipFile(own_wheel) as wheel:
        wanted = ("dsprebuild_hook.pth", "dsprebuild_hook.start", "dsprebuild/__init__.py", "hook/__init__.py", last)
        wheel.extractall(site, [name for name in wheel.namelist() if name.endswith(wanted)])
    job = run(tmp_path / "env/bin/python", "-c", WATCHED, variables={"DSPREBUILD_DISABLE": disable})
    assert (job.stdout, "dsprebuild fix" in job.stderr) == ("True\n", not disable)


def test_fix_and_the_hook_agree_on_an_install_with_no_installer_file(own_wheel, tmp_path):
    environment = stand_in_environment(tmp_path / "env")
    with zipfile.ZipFile(own_wheel) as wheel:
        wheel.extractall(site := environment.path[0])
    assert (is_whole(str(site)), has_half_hook(environment)) == (True, False)
    (site / "dsprebuild/hook/patching.py").unlink()
    assert (is_whole(str(site)), has_half_hook(environment)) == (False, True)


def test_a_second_fix_finishes_the_install(cpu_env, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    site = lab.site_packages(prefix := lab.clone(cpu_env, tmp_path / "env", copy=["dsprebuild"]))
    for link in [*site.glob("dsprebuild_*"), prefix / "bin/dsprebuild"]:  # An installer would write through them.
        target = link.resolve()
        link.unlink()
        if link.name.startswith("dsprebuild_hook."):
            shutil.copy(target, link)
    [record] = site.glob("dsprebuild-*.dist-info")
    for file in (record / "INSTALLER", record / "RECORD", site / "dsprebuild/hook/patching.py"):
        file.unlink()

    def plan():
        request = BuildRequest(OpChoice(), (Target(1),), "cpu")
        return make_plan(find_environment(str(prefix)), settings(cache=tmp_path / "cache"), request, request)

    carry_out(plan())
    assert plan().is_empty and (site / "dsprebuild/hook/patching.py").exists()
    assert (site / "dsprebuild_hook.start").read_text() == "dsprebuild.hook:install\n"


def test_every_user_can_read_what_is_installed_whatever_the_umask(tmp_path):
    site = bare_venv(tmp_path / "env")
    with zipfile.ZipFile(wheel := tmp_path / "op-1-py3-none-any.whl", "w") as archive:
        archive.writestr("op/op.so", "")
        archive.writestr("op-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: op\nVersion: 1\n")
        archive.writestr("op-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("op-1.dist-info/RECORD", "")
    usual = os.umask(0o077)
    try:
        Installer((sys.executable, "-m", "pip", "--python", str(tmp_path / "env/bin/python"))).install([wheel])
    finally:
        assert os.umask(usual) == 0o077
    assert [stat.S_IMODE((site / name).stat().st_mode) for name in ("op", "op/op.so")] == [0o755, 0o644]


def plan_for(environment, tmp_path):
    request = BuildRequest(OpChoice.of("cpu_adam"), (Target(3),), "cpu")
    return make_plan(environment, settings(cache=tmp_path / "cache"), request, request)


def test_the_advice_for_a_read_only_venv_gives_an_environment_with_its_packages(tmp_path, monkeypatch):
    (site := bare_venv(base := tmp_path / "it's theirs")).joinpath("their_package.py").touch()
    environment = stand_in_environment(base)._replace(base_prefix=tmp_path / "usr", path=(site,))
    abi = f"cp3{sys.version_info.minor}"
    environment = environment._replace(abi=abi)
    with monkeypatch.context() as patch, pytest.raises(ForbiddenError) as caught:
        patch.setattr(os, "access", lambda *_: False)
        plan_for(environment, tmp_path)
    run("sh", "-c", caught.value.fix.splitlines()[-1], cwd=tmp_path)
    assert run(tmp_path / "DIR/bin/python", "-c", "import their_package; print(1)").stdout == "1\n"


def test_a_python_that_the_system_manages_is_refused_before_the_build(tmp_path, monkeypatch):
    environment = stand_in_environment(tmp_path / "usr")
    (environment.path[0] / "pip").mkdir()
    (stdlib := tmp_path / f"usr/lib/python3.{environment.abi[3:]}").mkdir(parents=True)
    (stdlib / "EXTERNALLY-MANAGED").touch()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.delenv("PIP_BREAK_SYSTEM_PACKAGES", raising=False)
    with pytest.raises(ForbiddenError):
        plan_for(environment, tmp_path)
    (tmp_path / "pip.conf").write_text("[install]\nbreak-system-packages = true\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert plan_for(environment, tmp_path).to_build == ["cpu_adam"]
