"""What `fix` decides to do, on a stand-in environment."""

import json
import os
import re
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.cache import layout
from dsprebuild.cli import dsprebuild
from dsprebuild.errors import DsprebuildError, MissError, UntrustedError, UsageError
from dsprebuild.fix.plan import describe, find_earlier, make_plan
from dsprebuild.fix.setup import remember
from dsprebuild.fix.wanted import Earlier, choose_accelerator, environment_to_fix, needed_first, wanted_build
from dsprebuild.formats import v1
from dsprebuild.model.ops import OpChoice
from dsprebuild.model.request import BuildRequest, combine
from dsprebuild.node import finding
from dsprebuild.providers.catalog import ops_in_config
from dsprebuild.settings import fix_file
from dsprebuild.settings.editing import write_settings
from dsprebuild.settings.keys import generate_keys
from support.artifacts import STACK, open_cache, publish, settings, stand_in_environment, with_stack, with_triton

TRAINING = ["async_io", "cpu_adam", "fused_adam", "pin_memory"]
OLD_TORCH = STACK._replace(torch="2.4.0+cu124")


def request(ops="", archs="", levels=(0,), accelerator=""):
    return BuildRequest(OpChoice.of(*ops.split()), combine(levels, parse_archs(archs) if archs else ()), accelerator)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr("dsprebuild.fix.wanted.cpu_level", lambda: 4)
    return stand_in_environment(tmp_path / "env")


@pytest.fixture
def cache(tmp_path):
    return open_cache(tmp_path / "cache")


@pytest.fixture
def install(tmp_path, cache, environment):
    def install(*op, **traits):
        record = publish(cache, tmp_path, *op, **traits)
        with zipfile.ZipFile(tmp_path / record.wheel.filename) as wheel:
            wheel.extractall(environment.path[0])
        return record

    return install


@pytest.fixture
def plan(tmp_path, environment):
    def plan(given=BuildRequest(), in_log=BuildRequest(), **traits):  # noqa: B008
        found, chosen = environment._replace(**traits), settings(cache=tmp_path / "cache", build_dir=tmp_path / "b")
        earlier = find_earlier(found, chosen)
        given = given._replace(accelerator=choose_accelerator(found, in_log, earlier), toolchain="managed")
        wanted = wanted_build(found, given, in_log, earlier)
        made = make_plan(found, chosen, needed_first(found, wanted, given, in_log, earlier), wanted)
        write_settings(fix_file(found.prefix), {"cache": chosen.cache})
        return made

    return plan


def test_the_logs_op_comes_first_for_this_cpu_and_then_all_that_a_job_may_need(plan):
    made = plan(in_log=request("quantizer", "8.6"))
    assert (made.to_build, made.first.cpu_levels, made.first.archs) == (["quantizer"], [4], list(parse_archs("8.6")))
    assert (made.to_build_later, made.request.cpu_levels) == ([*TRAINING, "quantizer"], [3, 4])
    assert re.findall(r"(\S+) \(about", dict(describe(made))["Download"])[-1].startswith("nvcc-12.4")


def test_a_job_that_failed_before_its_optimizer_gets_the_likely_ones_first(plan, cache, tmp_path, monkeypatch):
    monkeypatch.setattr("dsprebuild.fix.wanted.unasked_ops", lambda *_: ["pin_memory"])
    assert plan(in_log=request("pin_memory", "8.0")).to_build == ["cpu_adam", "fused_adam", "pin_memory"]
    for op in ("cpu_adam", "pin_memory"):
        publish(cache, tmp_path, op)
    made = plan(in_log=request("pin_memory", "8.0"))
    assert (made.first.ops.names, made.to_build) == (("cpu_adam", "pin_memory"), [])


def test_the_cpu_of_the_node_that_missed_comes_before_this_hosts(plan):
    assert plan(in_log=request("cpu_adam", "8.0", [2])).first.cpu_levels == [2]


def test_if_the_cache_has_the_jobs_ops_nothing_is_compiled(plan, cache, tmp_path):
    record = publish(cache, tmp_path, "cpu_adam", cpu=4)
    made = plan(in_log=request("cpu_adam", "8.0"))
    assert (made.to_build, made.to_build_later, made.to_take) == ([], [], [record])
    assert not dict(describe(made)).keys() & {"Compile", "Download", "Afterwards"}


def test_after_an_upgrade_it_knows_the_ops_and_hardware_of_its_last_run(plan, cache, tmp_path, environment):
    publish(cache, tmp_path, "async_io", stack=OLD_TORCH)
    remember(environment, [publish(cache, tmp_path, "quantizer", arch="7.5", stack=OLD_TORCH)])
    made = plan(has_hook=True)
    assert (made.to_build, made.request.ops.names) == (["quantizer"], ("quantizer",))
    assert made.first.archs == list(parse_archs("7.5"))


def test_what_it_could_not_sign_is_refused_before_any_work(environment, tmp_path):
    generate_keys(tmp_path / "site")
    wanted = request("cpu_adam", "8.0", [3], "cuda")
    with pytest.raises(UntrustedError):
        make_plan(environment, settings(cache=tmp_path / "cache", trusted_keys=tmp_path / "site.pub"), wanted, wanted)


def test_it_stops_rather_than_upgrade_a_package(plan, environment):
    (environment.path[0] / "click-7.1.2.dist-info").mkdir()
    with pytest.raises(DsprebuildError, match="click"):
        plan(request("cpu_adam", "8.0"))


def test_a_sites_hook_is_never_replaced_since_it_holds_the_keys(plan, install, environment):
    install(arch="8.0")
    (environment.path[0] / "dsprebuild-0.1.0+site.1.ops.dist-info").mkdir()
    assert not plan(has_hook=True).installs_hook


def test_named_ops_take_the_place_of_the_default_set_but_not_of_the_logs(plan):
    assert plan(request("cpu_adam"), request("fused_adam", "8.0")).to_build == ["cpu_adam", "fused_adam"]


def test_with_no_gpu_in_the_log_or_on_the_host_it_asks_for_the_arch(plan):
    with pytest.raises(UsageError, match="--arch"):
        plan(in_log=request("fused_adam"))


def test_a_gpu_that_this_torch_cannot_use_is_refused_before_any_work(plan):
    with pytest.raises(UsageError, match=r"12\.0"):
        plan(in_log=request("fused_adam", "12.0"))


def test_it_builds_only_what_the_cache_lacks(plan, cache, tmp_path):
    record = publish(cache, tmp_path, arch="8.0")
    made = plan(request("fused_adam cpu_adam", "8.0"))
    assert (made.to_build, made.to_take) == (["cpu_adam"], [record])


def test_a_miss_that_no_build_cures_stops_it(plan, cache, tmp_path):
    publish(cache, tmp_path, libraries=("libcufile.so.9",))
    with pytest.raises(MissError, match="libcufile"):
        plan(request("fused_adam", "8.0"))


def test_the_second_time_there_is_nothing_to_do(plan, install):
    install(arch="8.0")
    assert plan(in_log=request("fused_adam", "8.0"), has_hook=True).is_empty
    assert plan(has_hook=True).is_empty
    assert not plan(has_hook=False).is_empty


def test_for_an_older_node_it_replaces_a_build_that_fits_only_this_host(plan, install, cache, tmp_path):
    install(arch="8.0", symbols={"GLIBC": (2, 29)})
    assert plan(has_hook=True).to_build == ["fused_adam"]
    portable = publish(cache, tmp_path, arch="8.0")
    assert plan(has_hook=True).to_take == [portable]


@pytest.mark.parametrize(("release", "is_older"), [("0.1.0+h0123", True), ("0.1.0", True), ("99.0", False)])
def test_an_older_hook_is_upgraded(plan, install, environment, release, is_older):
    install(arch="8.0")
    (record := environment.path[0] / f"dsprebuild-{release}.dist-info").mkdir()
    (record / "INSTALLER").write_text("pip")
    made = plan(has_hook=True)
    assert made.installs_hook == is_older != made.is_empty
    assert dict(describe(made)).keys() & {"Install", "Upgrade"} == ({"Upgrade"} if is_older else set())


def test_a_damaged_index_of_an_op_that_it_does_not_plan_leaves_that_wheel_alone(plan, install, cache):
    install(arch="8.0")
    other = install("cpu_adam", accelerator="cpu", cpu=3).artifact
    cache.storage.write(layout.op_index(other.stack.key, other.op), b"damaged")
    assert plan(in_log=request("fused_adam", "8.0"), has_hook=True).is_empty


def test_the_plan_names_the_op_that_nvme_offload_loads_first(environment, tmp_path):
    (file := tmp_path / "ds.json").write_text('{"zero_optimization": {"offload_param": {"device": "nvme"}}}')
    assert ops_in_config(environment, str(file)) == {"async_io", "pin_memory"}


def test_a_second_configuration_is_not_taken_for_a_log():
    result = CliRunner().invoke(dsprebuild, ["fix", "--from-config", __file__, __file__])
    assert result.exit_code == 2 and __file__ in result.output


def test_an_op_that_was_never_installed_brings_the_whole_default_set(plan, install):
    install(arch="8.0")
    assert plan(in_log=request("cpu_adam"), has_hook=True).to_build_later == ["async_io", "cpu_adam", "pin_memory"]


def test_after_an_upgrade_it_rebuilds_the_earlier_ops_and_hardware_and_removes_the_old_wheels(plan, install):
    old = [install(arch="7.5;9.0", stack=OLD_TORCH), install("cpu_adam", cpu=2, stack=OLD_TORCH)]
    made = plan(has_hook=True)
    assert made.to_build == ["cpu_adam", "fused_adam"]
    assert (made.request.archs, made.request.cpu_levels) == (list(parse_archs("7.5;9.0")), [2])
    assert made.to_remove == sorted(v1.project_name(record.artifact.signed) for record in old)


def test_an_earlier_arch_that_the_new_cuda_dropped_is_left_out_aloud(plan, install, capsys):
    install(arch="7.0;8.0")
    assert plan(cuda="13.0").request.archs == list(parse_archs("8.0"))
    assert "7.0" in capsys.readouterr().err


def test_an_environment_that_used_the_cache_gets_the_hardware_of_its_last_release(plan, cache, tmp_path):
    publish(cache, tmp_path, "quantizer", arch="9.0", stack=OLD_TORCH)
    made = plan(has_hook=True)
    assert (made.to_build, made.request.archs) == ([*TRAINING, "quantizer"], list(parse_archs("9.0")))


def test_earlier_hardware_does_not_hide_this_hosts(plan, cache, tmp_path, monkeypatch):
    publish(cache, tmp_path, arch="7.0", stack=OLD_TORCH)
    publish(cache, tmp_path, "cpu_adam", cpu=4, stack=OLD_TORCH)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    made = plan(has_hook=True).request
    assert made.archs == list(parse_archs("7.0;9.0")) and {3, 4} <= set(made.cpu_levels)


def test_after_a_move_from_a_cpu_torch_it_builds_for_gpus(plan, install):
    install("cpu_adam", cpu=3, accelerator="cpu", stack=STACK._replace(torch="2.5.1+cpu", cuda=""))
    with pytest.raises(UsageError, match="--arch"):
        plan(has_hook=True)


def test_a_gpu_jobs_log_for_a_cpu_torch_brings_a_warning(environment, capsys):
    cpu_only = with_stack(environment, STACK._replace(cuda=""))
    assert choose_accelerator(cpu_only, request("fused_adam", "8.6"), Earlier()) == "cpu"
    assert "CUDA" in capsys.readouterr().err


@pytest.fixture
def in_log(environment, monkeypatch):
    """A log's environment, which may be read. Running its Python fails the test."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("dsprebuild.fix.wanted.environment_at", lambda *_, **__: environment)
    monkeypatch.setattr(finding, "_probe", lambda *_, **__: pytest.fail("A Python from a log was run."))
    return environment.prefix


def test_the_logs_environment_is_taken_only_if_it_is_ours(in_log, monkeypatch):
    assert environment_to_fix(None, in_log).prefix == in_log
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    monkeypatch.setattr(type(in_log), "stat", lambda path: os.stat_result((0,) * 4 + (12345,) + (0,) * 5))
    with pytest.raises(UsageError, match=re.escape(str(in_log))):
        environment_to_fix(None, in_log)


@pytest.mark.parametrize("folder", [".", "bin"])
def test_a_logs_environment_that_anyone_may_write_to_is_not_taken(in_log, folder):
    (in_log / folder).mkdir(exist_ok=True)
    (in_log / folder).chmod(0o1777)
    with pytest.raises(UsageError, match=re.escape(str(in_log))):
        environment_to_fix(None, in_log)


@pytest.mark.parametrize(("answer", "status"), [("n\n", 1), ("", 2)])
def test_nothing_runs_or_changes_until_the_user_agrees(in_log, tmp_path, answer, status):
    traceback = f'File "{in_log}/lib/python3.11/site-packages/deepspeed/ops/op_builder/builder.py", line 5'
    (log := tmp_path / "job.out").write_text(f"{traceback}\nfatal error: Python.h: No such file or directory\n")
    command = ["fix", "--log", str(log), "--arch", "A100", "--toolchain", "managed"]
    asked = CliRunner().invoke(dsprebuild, command, input=answer)
    assert f"{in_log}/bin/python" in asked.stdout and asked.exception.exit_status == status
    assert CliRunner().invoke(dsprebuild, [*command, "--dry-run"]).exit_code == 0
    assert not (tmp_path / "cache").exists() and not (in_log / "etc").exists()


@pytest.mark.parametrize("text", ["loss 0.3\n", "torch.OutOfMemoryError: CUDA out of memory. $(touch planted)\n"])
def test_a_failure_that_ops_do_not_cure_changes_nothing(tmp_path, text):
    (log := tmp_path / "job.out").write_text(text)
    error = CliRunner().invoke(dsprebuild, ["fix", "--log", str(log), "--yes"]).exception
    assert type(error) is DsprebuildError
    assert list(tmp_path.iterdir()) == [log]


def test_a_revoked_wheel_is_built_again_and_removed(plan, install):
    record = install(arch="7.5;8.0")
    assert CliRunner().invoke(dsprebuild, ["revoke", record.artifact.id]).exit_code == 0
    made = plan(request("fused_adam", "8.0"), has_hook=True)
    assert (made.to_build, made.to_remove) == (["fused_adam"], [record.wheel.project])


def test_after_an_upgrade_the_old_wheel_of_another_provider_is_removed_too(plan, install, environment):
    old = install("triton_helper", stack=OLD_TORCH._replace(provider="triton"))
    made = plan(request("cpu_adam", "8.0"), roots=with_triton(environment, environment.path[0] / "triton").roots)
    assert made.to_remove == [old.wheel.project]


def test_an_op_with_one_build_for_all_hardware_is_not_planned_twice(plan, environment):
    (helper := environment.path[0] / "triton/backends/nvidia/driver.c").parent.mkdir(parents=True)
    helper.touch()
    made = plan(request("triton_helper", "8.0"), roots=with_triton(environment, helper.parents[2]).roots)
    assert (made.to_build, made.to_build_later) == (["triton_helper"], [])
    roots = {name: root for name, root in made.environment.roots.items() if name != "deepspeed"}
    assert plan(request(archs="8.0"), roots=roots).to_build == ["triton_helper"]


def test_a_miss_for_an_old_glibc_gets_the_toolchain_that_it_asked_for(environment):
    given, in_log = request(archs="8.0", accelerator="cuda"), request("fused_adam")._replace(toolchain="managed")
    assert wanted_build(environment, given, in_log, Earlier()).toolchain == "managed"
    assert wanted_build(environment, given._replace(toolchain="system"), in_log, Earlier()).toolchain == "system"


def test_the_plan_warns_of_ops_that_deepspeed_would_load_instead_of_ours(plan, environment):
    record = environment.roots["deepspeed"] / "git_version_info_installed.py"
    record.write_text("version='0.15.4'\ninstalled_ops={'cpu_adam': False, 'fused_adam': True}\n")
    assert "fused_adam" in dict(describe(plan(request("fused_adam", "8.0"))))["Warning"]


def test_an_active_environment_without_deepspeed_gives_way_to_the_logs(in_log, environment, monkeypatch):
    def probe(python):
        assert python == "/opt/conda"
        return environment._replace(prefix=Path(python), roots={"extension": environment.torch})

    monkeypatch.setenv("CONDA_PREFIX", "/opt/conda")
    monkeypatch.setattr(finding, "_probe", probe)
    assert environment_to_fix(None, in_log).prefix == in_log


@pytest.mark.parametrize(("flags", "answer", "is_used"), [(["--yes"], "", False), ([], "\n", False), ([], "y\n", True)])
def test_a_cache_that_only_the_log_names_is_used_only_if_the_user_says_so(
    in_log, tmp_path, monkeypatch, flags, answer, is_used
):
    def carry_out(plan, _):
        raise SystemExit(plan.settings.cache)

    monkeypatch.setattr("dsprebuild.cli.fix._carry_out", carry_out)
    traceback = f'File "{in_log}/lib/python3.11/site-packages/deepspeed/ops/op_builder/builder.py", line 5'
    miss = f"dsprebuild.errors.MissError: No prebuilt cpu_adam fits this node.\n  cache: {tmp_path}/theirs"
    (log := tmp_path / "job.out").write_text(f"{traceback}\n{miss}\n")
    result = CliRunner().invoke(dsprebuild, ["fix", "--log", str(log), "--arch", "A100", *flags], input=f"{answer}y\n")
    assert str(result.exception) == str(tmp_path / ("theirs" if is_used else "cache"))
    assert f"{tmp_path}/theirs" in result.stdout


def test_several_logs_are_read_as_one_jobs(in_log, tmp_path):
    (out := tmp_path / "job.out").write_text(f'File "{in_log}/lib/python3.11/site-packages/deepspeed/a.py", line 5\n')
    (err := tmp_path / "job.err").write_text("Tesla V100\nfatal error: Python.h: No such file or directory\n")
    command = ["fix", "--log", str(out), "--log", str(err), "--toolchain", "managed", "--dry-run", "--json"]
    report = json.loads(CliRunner().invoke(dsprebuild, command).stdout)
    assert (report["python"], report["archs"]) == (f"{in_log}/bin/python", ["7.0"])
