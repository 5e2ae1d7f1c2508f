"""What `fix` makes of a build that did not give every op. The builder is a stand-in."""

import zipfile

import pytest

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.plan import Failure, Outcome, Plan
from dsprebuild.errors import BuildError, MissError, UntrustedError
from dsprebuild.fix import run
from dsprebuild.fix.compiled import PackagePlan
from dsprebuild.fix.plan import FixPlan
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest, Target
from dsprebuild.settings.keys import generate_keys
from support import packages
from support.artifacts import (
    STACK,
    make_artifact,
    make_wheel,
    open_cache,
    publish,
    settings,
    stand_in_environment,
    with_triton,
)

OPS = ("async_io", "fused_adam", "triton_helper")


@pytest.fixture
def environment(tmp_path):
    return with_triton(stand_in_environment(tmp_path / "env"), tmp_path / "triton")._replace(has_hook=True)


@pytest.fixture
def carry_out(tmp_path, environment, monkeypatch):
    """The build publishes DeepSpeed's ops, less those that fail."""
    monkeypatch.setattr(run, "find_environment", lambda _: environment)
    monkeypatch.setattr(run, "_load", lambda _, ops: dict.fromkeys(ops, "op.so"))

    def carry_out(*failing, named=(), libraries=(), is_rest=False, packages=(), **flags):
        cache, chosen = open_cache(tmp_path / "cache"), settings(cache=tmp_path / "cache", **flags)
        built = [publish(cache, tmp_path, op, libraries=libraries) for op in OPS[:2] if op not in failing]
        outcome = Outcome(Plan([], [], []), built, [Failure(op, "any hardware", "error") for op in failing])
        monkeypatch.setattr(run, "build_into_cache", lambda *_: (chosen, outcome))
        request = BuildRequest(OpChoice(OPS, frozenset(named)), (Target(3, parse_archs("8.0")),), "cuda")
        plan = FixPlan(
            environment, chosen, request, request, [] if is_rest else list(OPS), list(OPS), packages=packages
        )
        return run.build_rest(plan, run.carry_out(plan)) if is_rest else run.carry_out(plan)

    return carry_out


def test_a_failed_op_of_the_default_set_can_be_left_out(carry_out):
    with pytest.raises(BuildError) as caught:
        carry_out("async_io")
    assert caught.value.fix.endswith("--ops fused_adam.")


def test_no_package_is_installed_if_an_op_fails(carry_out, environment, tmp_path):
    found = packages.publish(open_cache(tmp_path / "cache"), tmp_path / "dist")
    before = sorted(environment.prefix.rglob("*"))
    with pytest.raises(BuildError):
        carry_out("async_io", packages=[PackagePlan(BuildRequest(), found)])
    assert sorted(environment.prefix.rglob("*")) == before


def test_a_failure_after_the_job_could_start_is_only_a_warning(carry_out, capsys):
    assert [record.artifact.op for record in carry_out("async_io", is_rest=True).built] == ["fused_adam"]
    assert "async_io" in capsys.readouterr().err


def test_an_op_that_the_log_names_cannot(carry_out):
    with pytest.raises(BuildError) as caught:
        carry_out("async_io", named=["async_io"])
    assert caught.value.fix == ""


def test_nor_can_one_that_was_installed_before(carry_out, environment, tmp_path):
    _, file = make_wheel(tmp_path, make_artifact("async_io", stack=STACK._replace(torch="2.4.0+cu124")))
    with zipfile.ZipFile(file) as wheel:
        wheel.extractall(environment.path[0])
    with pytest.raises(BuildError) as caught:
        carry_out("async_io")
    assert caught.value.fix == ""


def test_tritons_helper_stops_it_only_if_it_was_asked_for(carry_out, capsys):
    assert list(carry_out("triton_helper").loaded) == ["async_io", "fused_adam"]
    assert str(Failure("triton_helper", "any hardware", "error")) in capsys.readouterr().err
    with pytest.raises(BuildError):
        carry_out("triton_helper", named=["triton_helper"])


def test_builds_that_jobs_would_not_trust_are_no_success(carry_out, tmp_path):
    generate_keys(tmp_path / "site")
    with pytest.raises(UntrustedError):
        carry_out(trusted_keys=tmp_path / "site.pub")


def test_a_named_op_that_was_built_and_does_not_fit_is_no_success(carry_out):
    with pytest.raises(MissError, match="libcufile"):
        carry_out(named=["fused_adam"], libraries=("libcufile.so.9",))
