"""Cause and effect, the command, the report, and the rule table's own consistency."""

import io
import json
import re
import string
from pathlib import Path

import pytest

from dsprebuild import errors
from dsprebuild.doctor.log import Diagnosis, diagnose, render, to_json
from dsprebuild.doctor.log.pattern import FIELDS
from dsprebuild.doctor.log.rule import Role, Rule
from dsprebuild.doctor.log.rules import RULES

ROOT = Path(__file__).parents[2]
NO_HEADER = "a.cpp:1:10: fatal error: Python.h: No such file or directory"


def of(*lines: str) -> Diagnosis:
    return diagnose(io.BytesIO("\n".join(lines).encode()))


def test_the_report_puts_the_cause_before_its_effects_and_the_fixes_last() -> None:
    log = (ROOT / "tests/doctor/logs/no-cuda-headers.log").read_text()
    report = render(of(log))
    parts = ["Root cause: The CUDA header cusolverDn.h", "line 4: ", "follow", "line 1: ImportError"]
    parts += ["dsprebuild build --ops fused_adam --arch '8.0'", "CPATH"]
    places = [report.index(part) for part in parts]
    assert places == sorted(places)


def test_json_holds_the_same() -> None:
    document = to_json(of("-gencode=arch=compute_80,code=sm_80", NO_HEADER, "FAILED: fused_lamb.so"))
    assert json.loads(json.dumps(document)) == document
    assert (document["ops"], document["archs"]) == (["fused_lamb"], ["8.0"])
    assert (document["causes"][0]["line"], document["causes"][0]["text"]) == (2, NO_HEADER)


@pytest.mark.parametrize("log", ["", "ValueError: bad batch\nexits with return code = 1"])
def test_it_says_when_it_knows_nothing(log: str) -> None:
    assert render(of(log)).startswith("Nothing")
    assert to_json(of(log))["causes"] == []


def test_a_symptom_alone_is_not_called_the_root_cause() -> None:
    diagnosis = of("ImportError: /x/cpu_adam.so: cannot open shared object file")
    assert not diagnosis.conclusive
    assert render(diagnosis).startswith("The root cause is not in this log.")


def test_a_remote_failure_points_at_the_environment() -> None:
    remote = "pdsh@head: node2: ssh exited with exit code 1"
    causes = of(remote, "node2: RuntimeError: Ninja is required to load C++ extensions").causes
    assert [cause.rule for cause in causes] == ["no-ninja", "remote-environment"]
    assert not of(remote).causes


def test_the_command_has_every_failed_op_and_every_arch() -> None:
    diagnosis = of(
        "arch=compute_100,code=sm_100 arch=compute_80,code=sm_80 arch=compute_11,code=sm_11",
        "Error building extension 'fused_adam'",
        "Error building extension 'reflow_cpu_adam'",
    )
    assert str(diagnosis.command) == "dsprebuild build --ops fused_adam,reflow_cpu_adam --arch '8.0;10.0'"


def test_another_projects_extension_gets_no_command() -> None:
    diagnosis = of(NO_HEADER, "RuntimeError: Error building extension 'my_kernels'")
    assert diagnosis.causes
    assert diagnosis.command is None


@pytest.mark.parametrize(
    ("suggested", "kept"),
    [
        ("--arch '8.0;9.0a;12.0+PTX'", "--arch '8.0;9.0a;12.0+PTX'"),
        ("--cpu x86-64-v2 --accelerator cpu", "--cpu x86-64-v2 --accelerator cpu"),
        ("--arch '8.0'; echo $(oops)", "--arch '8.0'"),
    ],
)
def test_only_valid_words_of_a_miss_reach_the_command(suggested: str, kept: str) -> None:
    diagnosis = of("No prebuilt new_op fits this node.", f"dsprebuild build --ops new_op {suggested}")
    assert str(diagnosis.command) == f"dsprebuild build --ops new_op {kept}"


@pytest.mark.parametrize("error", [errors.DsprebuildError, *errors.DsprebuildError.__subclasses__()])
def test_our_own_errors_are_quoted_whole(error: type[Exception]) -> None:
    diagnosis = of(
        f"[rank0]: dsprebuild.errors.{error.__name__}: It broke.",
        "[rank1]: Traceback (most recent call last):",
        "[rank0]: Do this next.",
        "[rank0]: AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'",
    )
    assert diagnosis.causes[0].rest == ("Do this next.",)
    assert [symptom.rule for symptom in diagnosis.symptoms] == ["no-optimizer"]


@pytest.mark.parametrize(
    "form",
    [
        "HF_TOKEN={}",
        "AWS_SECRET_ACCESS_KEY={}",
        '"password": "two {}"',
        "https://ada:{}@cache.example/x",
        "https://cache.example/x?X-Amz-Signature={}&a=1",
        "Authorization: Bearer {}",
        "['--hub_token', '{}']",
        "hf_{}",
        "TOKEN=" + "x" * 500 + "{}",
    ],
)
def test_credentials_are_not_printed(form: str) -> None:
    secret = "notreal0" * 3
    text = form.format(secret)
    diagnosis = of(f"{text} {NO_HEADER} {text}")
    assert "notreal" not in render(diagnosis) + json.dumps(to_json(diagnosis))
    assert NO_HEADER in diagnosis.causes[0].text


def test_control_characters_are_not_printed() -> None:
    assert of(f"\x1b]0;title\a\x08\x9b\u202e{NO_HEADER}\0").causes[0].text == NO_HEADER


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_rule_is_consistent(rule: Rule) -> None:
    names = [other.name for other in RULES]
    assert names.count(rule.name) == 1
    assert {name.partition(":")[0] for name in rule.needs + rule.unless + rule.hides} <= set(names)
    used = {name for _, name, _, _ in string.Formatter().parse(rule.summary + rule.fix) if name}
    for message in rule.messages:
        fields = "".join(FIELDS[name] for name in re.findall(r"\{(\w+)\}", message))
        assert used <= set(re.compile(fields).groupindex)


def test_the_manual_knows_every_cause() -> None:
    manual = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    causes = [rule.name for rule in RULES if rule.role in (Role.CAUSE, Role.SUSPECT, Role.SYMPTOM)]
    assert [name for name in causes if f"`{name}`" not in manual] == []
