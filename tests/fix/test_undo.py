"""What `fix` changes and how it says to undo that. The installer and the job's load are stand-ins."""

import pytest

from dsprebuild.errors import DsprebuildError
from dsprebuild.fix import run
from dsprebuild.fix.plan import FixPlan
from dsprebuild.installer.programs import Installer
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.providers.deepspeed.provider import DeepSpeed
from dsprebuild.settings import builder_file, environment_file
from support.artifacts import open_cache, publish, settings, stand_in_environment


@pytest.fixture
def environment(tmp_path):
    return stand_in_environment(tmp_path / "env")._replace(has_hook=True)


@pytest.fixture
def carry_out(tmp_path, environment, monkeypatch):
    record = publish(open_cache(tmp_path / "cache"), tmp_path)
    monkeypatch.setattr(run, "find_environment", lambda _: environment)
    monkeypatch.setattr(run, "find_installer", lambda _: Installer(("pip",)))
    monkeypatch.setattr(Installer, "install", lambda *_: None)
    monkeypatch.setattr(run, "cpu_level", lambda: 3)

    def carry_out(level=3, errors=None):
        monkeypatch.setattr(DeepSpeed, "load_as_job", lambda *_: ({"fused_adam": "op.so"}, errors or {}))
        request = BuildRequest(OpChoice.of("fused_adam"), (Target(level),), "cuda")
        return run.carry_out(FixPlan(environment, settings(cache=tmp_path / "cache"), request, [], [record], []))

    carry_out.project = record.wheel.project
    carry_out.removal = f"pip uninstall --yes {record.wheel.project}"
    return carry_out


def test_undo_names_the_new_wheels_and_files_and_not_the_hook_that_was_there(carry_out, environment):
    files = f"{environment_file(environment.prefix)} {builder_file(environment.prefix)}"
    assert carry_out().undo == f"{carry_out.removal} && rm {files}"


def test_a_configuration_that_was_there_is_neither_changed_nor_undone(carry_out, environment):
    (file := environment_file(environment.prefix)).parent.mkdir(parents=True)
    file.write_text("on_miss = 'jit'\n")
    assert str(file) not in carry_out().undo
    assert file.read_text() == "on_miss = 'jit'\n"


def test_a_load_that_fails_says_how_to_undo(carry_out):
    with pytest.raises(DsprebuildError, match=f"(?s)fused_adam did not load.*no symbol.*{carry_out.removal}"):
        carry_out(errors={"fused_adam": "no symbol"})


def test_ops_for_newer_cpus_are_installed_and_not_tried(carry_out):
    result = carry_out(level=4, errors={"fused_adam": "illegal instruction"})
    assert result.installed and not result.loaded


def test_undo_keeps_a_wheel_that_took_an_earlier_ones_place(carry_out, environment):
    (record := environment.path[0] / f"{carry_out.project.replace('-', '_')}-1+h0.dist-info").mkdir()
    (record / "INSTALLER").write_text("pip")
    assert carry_out().undo.startswith("rm ")


def test_the_settings_are_saved_before_an_install_can_be_interrupted(carry_out, environment, monkeypatch):
    saved = []
    monkeypatch.setattr(Installer, "install", lambda *_: saved.append(environment_file(environment.prefix).exists()))
    carry_out()
    assert saved == [True]


def test_undo_after_an_interrupted_run_names_that_runs_wheels_too(carry_out, environment):
    (environment.path[0] / "dsprebuild_cpu_adam_v3_0123abcd-1+h0.dist-info").mkdir()
    (environment.path[0] / "dsprebuild_hook.pth").touch()
    removal = f"pip uninstall --yes dsprebuild dsprebuild-cpu-adam-v3-0123abcd {carry_out.project} && "
    assert carry_out().undo.startswith(removal)
