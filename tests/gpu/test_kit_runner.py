"""The offline GPU kit's runner, and the guard that hides compilers. These need no GPU."""

import json
import os
import shutil
import sys
import time

import pytest
from gpu_kit.checks import table
from gpu_kit.runner import ALONE, Check, Runner, chosen, expect
from gpu_kit.workspace import SOURCE

from support.processes import run


def passing(attempt):
    attempt.ran.append("It did its work.")


def failing(attempt):
    attempt.run("sh", "-c", "echo the reason >&2; exit 3")


def hanging(attempt):
    attempt.run("sleep", "600")


@pytest.fixture
def run_checks(tmp_path):
    def run_checks(*checks, deadline=600, cores=4):
        file = tmp_path / "report.json"
        passed = Runner(checks, logs=tmp_path, report=file, heading={}, cores=cores, deadline=deadline).run()
        report = json.loads(file.read_text())
        assert report["passed"] == passed
        return report

    return run_checks


def statuses(report):
    return {name: result["status"] for name, result in report["checks"].items()}


def test_a_failure_stops_only_the_checks_that_need_it(run_checks, capsys):
    report = run_checks(
        Check("bad", failing),
        Check("child", passing, ("bad",)),
        Check("grandchild", passing, ("child",)),
        Check("buggy", lambda attempt: 1 / 0),
        Check("good", passing),
        cores=1,
    )
    expected = {"bad": "failed", "child": "not run", "grandchild": "not run", "buggy": "failed", "good": "passed"}
    assert statuses(report) == expected
    assert not report["passed"]
    assert "exited with 3" in report["checks"]["bad"]["problem"]
    assert report["checks"]["bad"]["log"].endswith("\nthe reason\n")
    assert "ZeroDivisionError" in report["checks"]["buggy"]["problem"]
    assert "good: passed\n        It did its work." in capsys.readouterr().out


def test_a_name_brings_all_that_it_needs_and_nothing_else():
    checks = table(is_rehearsal=False)
    names = [check.name for check in chosen(checks, ["compare-fused_lion"])]
    assert names == ["environment", "build-fused_lion", "jit-fused_lion", "compare-fused_lion"]
    assert chosen(checks, []) == checks


@pytest.mark.parametrize("is_rehearsal", [False, True])
def test_every_check_needs_only_earlier_ones(is_rehearsal):
    earlier = set()
    for check in table(is_rehearsal=is_rehearsal):
        assert check.name not in earlier and earlier.issuperset(check.needs)
        earlier.add(check.name)


def test_a_check_is_stopped_at_its_limit_and_the_next_one_runs(run_checks):
    report = run_checks(Check("slow", hanging, seconds=0.01), Check("next", passing), cores=1)
    assert statuses(report) == {"slow": "stopped", "next": "passed"}


def test_the_deadline_stops_a_running_check_and_starts_no_other(run_checks):
    report = run_checks(Check("slow", hanging, seconds=600), Check("late", passing), cores=1, deadline=0.2)
    assert statuses(report)["slow"] in ("stopped", "not run")  # the latter if this machine stalled at the start
    assert statuses(report)["late"] == "not run" and "deadline" in report["checks"]["late"]["problem"]


def test_the_report_is_complete_while_a_check_runs_and_one_that_measures_runs_alone(run_checks, tmp_path):
    def look(attempt):
        time.sleep(0.01)
        attempt.facts["seen"] = statuses(json.loads((tmp_path / "report.json").read_text()))

    report = run_checks(Check("first", passing), Check("timed", look, cores=ALONE), Check("last", passing, ("timed",)))
    assert report["checks"]["timed"]["facts"]["seen"] == {"first": "passed", "timed": "running", "last": "waiting"}
    assert report["passed"]


def test_the_report_says_that_gpu_code_ran_only_if_a_check_says_so(run_checks):
    def wrong_on_a_gpu(attempt):
        attempt.gpu_code_ran = True
        expect(False, "The result was wrong.")

    assert not run_checks(Check("good", passing))["gpu_code_ran"]
    assert run_checks(Check("good", passing), Check("wrong", wrong_on_a_gpu))["gpu_code_ran"]


@pytest.mark.parametrize("start", ["subprocess.run([{!r}])", "subprocess.run({!r}, shell=True)", "os.system({!r})"])
def test_a_hidden_compiler_cannot_be_started_by_its_full_path(tmp_path, start):
    listing = tmp_path / "programs"
    hidden = {"PATH": os.devnull, "PYTHONPATH": SOURCE / "hiding", "KIT_PROGRAMS": listing}
    program = f"import os, subprocess; {start.format(shutil.which('g++'))}"
    assert "The compilers are hidden" in run(sys.executable, "-c", program, variables=hidden, status=1).stderr
    assert listing.read_text() == "g++ (refused)\n"
