"""Workers and waiting ranks, with a stand-in for the compiler. tests/worker/test_journeys.py has the real one."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dsprebuild.cache.publisher import Publisher
from dsprebuild.cache.storage.directory import DirectoryStorage, make_misses_folder
from dsprebuild.errors import BuildError, MissError, UsageError
from dsprebuild.misses import progress, wait
from dsprebuild.misses.claims import BUILDING, DONE, FAILED, Claim, Claimant, Claims
from dsprebuild.misses.inbox import open_inbox
from dsprebuild.misses.progress import attempts_at, next_attempt, progress_of, why_passed_over
from dsprebuild.model.cpu import level_name, parse_levels
from dsprebuild.resolver.resolver import Resolver
from dsprebuild.settings.keys import generate_keys
from dsprebuild.settings.values import node_name
from dsprebuild.worker import environments, queue, worker
from dsprebuild.worker.environments import Environments
from dsprebuild.worker.worker import BuildOptions
from dsprebuild_server.paths import Kind, kind_of
from support.artifacts import STACK, listed_in, publish, settings, with_stack
from support.misses import make_report
from support.processes import dsprebuild, dsprebuild_json


def ops_of(requests):
    return [",".join(request.ops.names) for request in requests]


def test_the_most_wanted_is_built_first_and_nothing_twice(site):
    for op, times in {"cpu_adam": 1, "fused_adam": 30, "quantizer": 2}.items():
        site.report(op, times=times)
    assert [result.error for result in site.drain()] == [""] * 3
    assert site.drain() == []
    assert ops_of(site.builds) == ["fused_adam", "quantizer", "cpu_adam"]
    assert site.builds[0].arguments() == [
        "build",
        "--ops",
        "fused_adam",
        "--arch",
        "8.0",
        "--cpu",
        "x86-64-v3",
        "--accelerator",
        "cuda",
    ]


@pytest.mark.parametrize(
    ("only_missed", "built"), [(False, ["fused_adam", "async_io,cpu_adam,pin_memory"]), (True, ["fused_adam"])]
)
def test_a_jobs_first_miss_brings_the_training_set(site, only_missed, built):
    site.report(is_first=True)
    site.drain(only_missed=only_missed)
    assert ops_of(site.builds) == built


def test_a_node_reports_as_first_only_a_miss_that_hides_others(site):
    def is_first():
        with pytest.raises(MissError):
            site.wait(build_wait=0.001)
        [report] = open_inbox(site.cache.storage).reports()
        for file in [*site.folder.glob("cache/misses/*"), *site.folder.rglob(".reported.json")]:
            file.unlink()
        return report.is_first

    assert is_first()
    publish(site.cache, site.folder, arch="9.0", version="0.14.0")
    assert is_first()
    publish(site.cache, site.folder, arch="9.0")
    assert not is_first()


@pytest.mark.parametrize(
    "fields",
    [
        {"stack": STACK._replace(torch="2.6.0")},
        {"stack": STACK._replace(machine="aarch64")},
        {"stack": STACK._replace(provider="extension")},
        {"version": "0.16.0"},
        {"op": "all"},
        {"op": "no_such_op"},
        {"accelerator": "rocm"},
        {"cpu": "native -fplugin=/tmp/x.so"},
        {"cpu": "v3,v4"},
        {"cpu": "sve"},
        {"gpus": ("8.0 --pre-include /tmp/x",)},
        {"gpus": ("9.0a",)},
        {"gpus": ("12.0",)},
        {"is_curable": False},
    ],
    ids=repr,
)
def test_a_report_that_names_anything_unknown_builds_nothing_and_gets_a_reason(site, fields):
    report = site.report(**{"is_first": True} | fields)
    running = site.worker()
    assert list(running.drain()) == site.builds == []
    [(_, reason)] = running.queue.passed_over.values()
    assert why_passed_over(site.cache.storage, report).reason == reason
    assert len(list(site.folder.glob("cache/builds/*/*"))) == 1


def test_a_miss_on_another_machine_type_is_built_in_its_environment(site):
    arm = STACK._replace(machine="aarch64")
    site.environment = with_stack(site.environment, arm)
    report = site.report(stack=arm, cpu=level_name(*parse_levels("sve")))
    assert [result.error for result in site.drain()] == [""]
    assert site.builds[0].cpu_levels == list(parse_levels("sve")) and progress_of(site.cache, report).artifacts


def test_valid_reports_cannot_fill_the_cache_with_builds(site, monkeypatch):
    monkeypatch.setattr(queue, "MAX_BUILDS_OF_AN_OP", 2)
    monkeypatch.setattr(queue, "_SWEEP_SECONDS", 3600)
    for gpu in ("5.0", "6.0", "7.0", "8.0", "9.0"):
        site.report(gpus=(gpu,))
    assert len(site.drain()) == 2


def test_an_environment_that_is_upgraded_under_a_running_worker_is_served(site):
    running, upgraded = site.worker(), STACK._replace(torch="2.6.0+cu124")
    assert list(running.drain()) == []
    site.environment = with_stack(site.environment, upgraded)
    report = site.report(stack=upgraded)
    assert len(list(running.drain())) == 1 and progress_of(site.cache, report).artifacts


def test_a_revoked_op_is_built_again_only_after_a_new_miss(site):
    site.report(last=time.time() - 5)
    site.drain()
    Publisher(site.cache).revoke(listed_in(site.cache)[0])
    assert site.drain() == []
    site.report()
    site.broken.add("fused_adam")
    assert len(site.drain()) == 1


def test_several_workers_build_one_binary_once(site):
    for cpu in ("x86-64-v2", "x86-64-v3", "x86-64-v4"):  # The op has no CPU level, so one binary serves all.
        site.report(cpu=cpu)
    site.report("cpu_adam")
    with ThreadPoolExecutor(4) as workers:
        list(workers.map(lambda _: site.drain(), range(4)))
    assert sorted(ops_of(site.builds)) == ["cpu_adam", "fused_adam"]


def test_a_killed_worker_blocks_nothing(site):
    report, killed = site.report(), Claimant("a killed worker", "", 0)
    Claims(site.cache.storage, f"{report.op}-{report.release}").take(1, killed, 0.1)
    attempts_at(site.cache.storage, report).take(1, killed, 0.1)
    assert [result.error for result in site.drain()] == [""]


def test_a_failed_build_rests_and_is_then_tried_again(site, monkeypatch):
    report = site.report()
    site.broken.add("fused_adam")
    [result] = site.drain()
    failure = progress_of(site.cache, report).failure
    assert "op.cpp:1: error: no" in failure.error == result.error and failure.log == str(site.folder / "build.log")
    site.broken.clear()
    assert site.drain() == []
    monkeypatch.setattr(progress, "_FIRST_PAUSE_SECONDS", 0)
    assert [result.error for result in site.drain()] == [""]


@pytest.mark.parametrize(
    ("states", "pause"),
    [
        ([], 0),
        ([FAILED], 60),
        ([FAILED] * 3, 240),
        ([FAILED] * 50, 61440),
        ([FAILED, FAILED, DONE, FAILED], 60),
        ([BUILDING] * 2, 0),
        ([BUILDING] * 4, 120),
    ],
)
def test_the_pause_doubles_with_each_failure_and_with_repeated_deaths(states, pause):
    assert next_attempt([Claim(state) for state in states]) == pause


def test_the_cluster_gets_different_ops_in_one_array(site, monkeypatch):
    arrays = []
    monkeypatch.setattr(
        worker, "run_jobs", lambda jobs, *more, **flags: arrays.append(jobs) or site.run_jobs(jobs, *more, **flags)
    )
    site.report(times=3), site.report("cpu_adam", times=2), site.report(gpus=("9.0",))
    site.drain(options=BuildOptions(sbatch={}))
    assert [ops_of(job.request for job in jobs) for jobs in arrays] == [["fused_adam,cpu_adam"], ["fused_adam"]]


def test_a_waiting_rank_gets_the_op_from_a_worker_upstream(site, capsys):
    with ThreadPoolExecutor() as pool:
        make_misses_folder(site.cache.storage)
        rank = pool.submit(site.wait, cache=site.folder / "mine", upstream=site.cache)
        site.until_reported()
        site.drain(only_missed=True)
        assert rank.result().artifact.op == "fused_adam"
    assert "1800 s" in capsys.readouterr().err


def test_a_waiting_rank_explains_its_miss_only_when_the_index_has_changed(site, monkeypatch):
    def queued(*_):
        polls.append(len(explained))
        if len(polls) == 4:
            publish(site.cache, site.folder, arch="8.0")

    polls, explained, explain = [], [], Resolver._miss
    monkeypatch.setattr(Resolver, "_miss", lambda *given: explained.append(1) or explain(*given))
    monkeypatch.setattr("dsprebuild.misses.wait.last_queued", queued)
    assert site.wait().artifact.op == "fused_adam"
    assert polls[1] == polls[3]


def test_a_rank_stops_waiting_when_the_build_fails_and_a_later_one_at_once(site):
    site.broken.add("fused_adam")
    with ThreadPoolExecutor() as pool:
        rank = pool.submit(site.wait)
        site.until_reported()
        site.drain(only_missed=True)
        for result in (rank.result, site.wait):
            with pytest.raises(BuildError, match=r"(?s)op.cpp:1: error: no.*build\.log"):
                result()


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ({"report_misses": False}, "report_misses is off"),
        ({"build_wait": 0.01}, "within 0.01 s"),
        ({}, "No worker for this environment has answered"),
    ],
)
def test_a_rank_that_no_worker_serves_gets_the_miss_and_why(site, monkeypatch, flags, why):
    monkeypatch.setattr("dsprebuild.misses.wait.TIMEOUTS_OF_SILENCE", 0.005 if not flags else 3)
    with pytest.raises(MissError, match=rf"(?s) fix --missed .*{why}"):
        site.wait(**flags)


def test_a_waiting_rank_reads_three_files_at_each_poll(site, monkeypatch):
    def pause(_):
        polls.append([])
        if len(polls) == 4:
            raise TimeoutError

    polls, read = [[]], DirectoryStorage.read
    monkeypatch.setattr(DirectoryStorage, "read", lambda *given: polls[-1].append(given[1]) or read(*given))
    monkeypatch.setattr(wait, "time", SimpleNamespace(sleep=pause, monotonic=time.monotonic, time=time.time))
    publish(site.cache, site.folder, arch="9.0")
    with pytest.raises(TimeoutError):
        site.wait()
    assert list(map(len, polls[1:3])) == [3, 3]


def test_a_rank_that_is_passed_over_learns_why_and_so_does_misses(site):
    other = with_stack(site.environment, STACK._replace(torch="2.6.0"))
    with pytest.raises(MissError):
        site.wait(environment=other, build_wait=0.001)
    site.drain()
    [missed] = dsprebuild_json("misses")["misses"]
    assert (missed["state"], missed["passed_over"]["worker"]) == ("missing", f"the worker on {node_name()}")
    assert "without --allow" in (reason := missed["passed_over"]["reason"]) and reason in dsprebuild("misses").stdout
    with pytest.raises(MissError) as raised:
        site.wait(environment=other, timeout=1)
    assert str(raised.value).endswith(reason)


def test_a_rank_goes_on_waiting_for_one_worker_although_another_passes_it_over(site, monkeypatch):
    def pause(_):
        """Each poll comes 25 s after the last. The rank's timeout is 60 s."""
        clock.now += 25
        [report] = open_inbox(site.cache.storage).reports()
        site.worker().queue.tasks()
        progress.announce_reasons(site.cache.storage, {report.key: progress.Reason("another", "No.")}, [report.key])
        if clock.now > 500:
            site.drain(only_missed=True)

    clock = SimpleNamespace(now=0, sleep=pause, monotonic=lambda: clock.now, time=time.time)
    monkeypatch.setattr(wait, "time", clock)
    assert site.wait().artifact.op == "fused_adam"


def test_a_reason_stays_until_a_worker_takes_the_miss(site):
    upgraded, listed = STACK._replace(torch="2.6.0+cu124"), site.environment
    report = site.report(stack=upgraded)
    site.drain()
    progress.announce_reasons(site.cache.storage, {report.key[0] * 20: None}, [report.key])
    assert why_passed_over(site.cache.storage, report)
    site.environment = with_stack(listed, upgraded)
    site.drain()
    assert why_passed_over(site.cache.storage, report) is None


def test_a_flood_of_reasons_takes_16_files_that_a_server_accepts(site):
    reports = [make_report(version=f"1.{number}") for number in range(1000)]
    reasons = {report.key: progress.Reason("a worker", "long " * 1000) for report in reports}
    progress.announce_reasons(site.cache.storage, reasons, reasons)
    files = [str(file.relative_to(site.folder / "cache")) for file in site.folder.glob("cache/builds/*/*")]
    assert [kind_of(file) for file in files] == [Kind.BUILD] * 16
    assert max((site.folder / "cache" / file).stat().st_size for file in files) <= 16 * 2**10
    assert all(why_passed_over(site.cache.storage, report) for report in reports[:100])


def test_a_busy_worker_tells_the_ranks_whose_turn_has_not_come(site):
    site.gate.clear()
    site.report("cpu_adam")
    with ThreadPoolExecutor() as pool:
        draining = pool.submit(site.drain)
        while not site.builds:
            time.sleep(0.01)
        report, times = site.report(), set()
        while len(times - {None}) < 2:
            times.add(progress.last_queued(site.cache.storage, report))
        site.gate.set()
        assert len(draining.result()) == 2


def test_environments_must_be_named_and_share_a_cache(site, monkeypatch):
    assert "--fleet" in dsprebuild("worker", "--once", status=2).stderr
    caches = iter(["/one", "/other"])
    monkeypatch.setattr(environments, "load_settings", lambda *_, **__: settings(cache=next(caches)))
    monkeypatch.setattr(environments, "find_environment", lambda python: site.environment._replace(python=python))
    with pytest.raises(UsageError, match="/one, /other"):
        Environments.given(["a", "b"], [], None, None)


def test_a_long_history_is_read_whole_unless_the_cache_answers_for_any_file(site, monkeypatch):
    claims = Claims(site.cache.storage, "op-key")
    for number in range(1, 26):
        claims.write(number, Claim(DONE))
    assert len(claims.history()) == 25
    monkeypatch.setattr(site.cache.storage, "read", lambda *_: b"<html>Welcome</html>")
    assert claims.history() == []


def test_a_report_never_makes_a_worker_run_a_packages_setup_py(site):
    report = site.report("package_flash_attn", stack=STACK._replace(provider="package"))
    assert (site.drain(), site.builds) == ([], [])
    assert why_passed_over(site.cache.storage, report)


def test_a_worker_that_could_sign_nothing_for_its_site_does_not_start(site, tmp_path):
    generate_keys(tmp_path / "key")
    shared = settings(cache=site.cache, trusted_keys=tmp_path / "key.pub")
    with pytest.raises(BuildError):
        worker.Worker(Environments({"python": shared}, shared), BuildOptions())
