"""Cause and effect, the command, the report, and the rule table's own consistency."""

import io
import json
import re
import string
from pathlib import Path

import pytest

from dsprebuild import errors
from dsprebuild.doctor.log.diagnosis import Diagnosis, diagnose
from dsprebuild.doctor.log.pattern import FIELDS
from dsprebuild.doctor.log.report import render, to_json
from dsprebuild.doctor.log.rule import STALLED_LOAD, UNFINISHED_LOAD, Role, Rule
from dsprebuild.doctor.log.rules import RULES

ROOT = Path(__file__).parents[2]
NO_HEADER = "a.cpp:1:10: fatal error: Python.h: No such file or directory"


def of(*lines: str) -> Diagnosis:
    return diagnose(io.BytesIO("\n".join(lines).encode()))


def test_the_report_puts_the_cause_and_the_command_before_its_effects() -> None:
    log = (ROOT / "tests/doctor/logs/no-cuda-headers.log").read_text()
    report = render(of(log))
    parts = ["Root cause: The CUDA header cusolverDn.h", "line 4: ", "dsprebuild fix --log FILE"]
    parts += ["follow", "line 1: ImportError", "CPATH"]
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
    assert diagnosis.request.command() == "dsprebuild build --ops fused_adam,reflow_cpu_adam --arch '8.0;10.0'"


def test_another_projects_extension_is_recorded() -> None:
    diagnosis = of(NO_HEADER, "RuntimeError: Error building extension 'my_kernels'")
    assert [cause.rule for cause in diagnosis.causes] == ["no-python-headers"]
    assert diagnosis.request and diagnosis.request.record and not diagnosis.request.ops.names


@pytest.mark.parametrize(
    ("suggested", "kept"),
    [
        ("--arch '8.0;9.0a;12.0+PTX'", "--arch '8.0;9.0a;12.0+PTX'"),
        ("--cpu x86-64-v2 --accelerator cpu", "--cpu x86-64-v2 --accelerator cpu"),
        ("--arch '7.0;8.0' --mixed --toolchain managed", "--arch '7.0;8.0' --mixed --toolchain managed"),
        ("--arch '8.0'; echo $(oops)", "--arch '8.0'"),
    ],
)
def test_only_valid_words_of_a_miss_reach_the_command(suggested: str, kept: str) -> None:
    diagnosis = of("No prebuilt new_op fits this node.", f"dsprebuild build --ops new_op {suggested}")
    assert diagnosis.request.command() == f"dsprebuild build --ops new_op {kept}"


def test_a_miss_that_no_build_cures_gets_no_command() -> None:
    diagnosis = of("No prebuilt gds fits this node.", "Install that library on this node, or add its folder")
    assert [cause.rule for cause in diagnosis.causes] == ["dsprebuild-miss"]
    assert diagnosis.request is None


BUILD_FAILED = "RuntimeError: Error building extension 'cpu_adam'"
LOADED = "Loading extension module fused_adam...\nTime to load fused_adam op: 0.4 seconds"


@pytest.mark.parametrize(
    ("log", "rule"),
    [
        ("dsprebuild: No prebuilt cpu_adam fits this node (x86-64-v4): the cache has none.", "dsprebuild-miss"),
        ("No such file or directory: ':/usr/local/cuda/bin/nvcc'", "no-nvcc"),
        ("No such file or directory: '/opt/cuda-11:/opt/cuda-12/bin/nvcc'", "no-nvcc"),
        ("Permission denied: '/usr/local/cuda/bin/nvcc'", "no-nvcc"),
        ("/bin/sh: line 1: nvcc: command not found", "no-nvcc"),
        ("sh: 1: cicc: not found", "no-nvcc"),
        ("No such file or directory: 'c++'", "no-compiler"),
        ("/bin/sh: 1: c++: Permission denied", "no-compiler"),
        ("/bin/sh: line 1: /opt/rh/bin/g++: Permission denied", "no-compiler"),
        ("PermissionError: [Errno 13] Permission denied: 'c++'", "no-compiler"),
        ("PermissionError: [Errno 13] Permission denied: '/usr/bin/g++'", "no-compiler"),
        ("sh: /opt/cuda/bin/nvcc: Permission denied", "no-nvcc"),
        (" [WARNING]  Filtered compute capabilities ['12.0+PTX']", "misread-arch"),
        ("version `GLIBCXX_3.4.30' not found (required by /runs/10:30/cpu_adam/cpu_adam.so)", "old-libstdcxx"),
        (f"ld: cannot find -lgomp\n{BUILD_FAILED}", "compiler-error"),
        (f"ld: cannot find -laio\n{BUILD_FAILED}", "build-failed"),
        (f"cc1plus: error: bad value 'znver4' for '-march=' switch\n{BUILD_FAILED}", "compiler-error"),
        (f"/tmp/cc1.s:12: Error: no such instruction: vmovw\n{BUILD_FAILED}", "compiler-error"),
        ("No such file or directory: '/jit/fused_adam/lock'", "shared-folder"),
        ("failed (exitcode: -4) local_rank: 0", "illegal-instruction"),
        (
            "as PyTorch extensions root...\nTraceback (most recent call last):\nKeyboardInterrupt",
            "silent-after-jit-start",
        ),
        (f"{LOADED}\nImportError: libGL.so.1: cannot open shared object file", None),
        ("CUDA out of memory.\nException ignored in <function matmul_ext_update_autotune_table>", None),
    ],
)
def test_other_wordings(log: str, rule: str | None) -> None:
    assert [cause.rule for cause in of(log).causes] == ([rule] if rule else [])


def test_the_op_of_an_inference_job_is_seen_in_its_traceback() -> None:
    diagnosis = of(
        'File "deepspeed/ops/transformer/inference/op_binding/base.py", line 9, in f',
        "No such file or directory: 'ninja'",
    )
    assert diagnosis.request.command() == "dsprebuild build --ops transformer_inference"


def test_a_build_on_a_miss_keeps_the_compilers_error() -> None:
    error = "Error: cpu_adam (x86-64-v4) was not built: a.h:1:10: fatal error: b.h: No such file"
    assert of("dsprebuild.errors.BuildError: The build failed:", error).causes[0].rest == (error,)


@pytest.mark.parametrize(
    "error", [each for each in vars(errors).values() if errors.DsprebuildError in getattr(each, "__mro__", ())]
)
def test_our_own_errors_are_quoted_with_their_facts(error: type[Exception]) -> None:
    diagnosis = of(
        f"[rank0]: dsprebuild.errors.{error.__name__}: It broke.",
        "[rank1]: Traceback (most recent call last):",
        "[rank0]: why: none",
        "[rank0]: Anything else.",
        "[rank0]: AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'",
    )
    assert diagnosis.causes[0].rest == ("why: none",)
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
    assert {name.partition(":")[0] for name in rule.needs + rule.unless + rule.hides} <= {
        *names,
        UNFINISHED_LOAD,
        STALLED_LOAD,
    }
    used = {name for _, name, _, _ in string.Formatter().parse(rule.summary + rule.fix) if name}
    for message in rule.messages:
        fields = "".join(FIELDS[name] for name in re.findall(r"\{(\w+)\}", message))
        assert used <= {*re.compile(fields).groupindex, "oldest_gpu"}


def test_the_manual_knows_every_cause() -> None:
    manual = (ROOT / "docs/reference/errors.md").read_text(encoding="utf-8")
    causes = [rule.name for rule in RULES if rule.role in (Role.CAUSE, Role.SUSPECT, Role.SYMPTOM)]
    assert [name for name in causes if f"`{name}`" not in manual] == []
