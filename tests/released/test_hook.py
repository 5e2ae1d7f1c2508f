"""What jobs saw of 0.1.0: its exceptions, its hook, a miss and the audit log. The golden files are never remade."""

import json
import pickle
import re
import shlex
from functools import partial

import pytest

from dsprebuild import errors
from released.golden import at_least, audit_events, pinned, placed, recorded
from released.site import TRUSTED_KEY

_KINDS = "Dsprebuild Build Corrupt Disk Forbidden Miss NewerFormat Unreachable Untrusted Usage"
_ERRORS = [f"{kind}Error" for kind in _KINDS.split()]


def load(site, builder, **variables):
    return site.job(f"from deepspeed.ops.op_builder import {builder}; print({builder}().load())", **variables)


@pytest.mark.parametrize("name", _ERRORS)
def test_a_documented_exception_keeps_its_name_and_bases_and_can_be_pickled(name):
    error = pickle.loads(pickle.dumps(getattr(errors, name)("A cause. A fix.")))
    assert (type(error).__module__, type(error).__name__, str(error)) == ("dsprebuild.errors", name, "A cause. A fix.")
    assert isinstance(error, errors.DsprebuildError) and isinstance(error, RuntimeError)


def _flags(words):
    """Each flag with the word after it. The CPU level is this machine's."""
    pairs = zip(words, [*words[1:], ""], strict=True)
    return {flag: "<level>" if flag == "--cpu" else value for flag, value in pairs if flag.startswith("--")}


@pinned
def test_a_miss(site):
    code = """
import json, pickle
from deepspeed.ops.op_builder import QuantizerBuilder
from dsprebuild.errors import MissError
try:
    QuantizerBuilder().load()
except MissError as error:
    miss = pickle.loads(pickle.dumps(error))
    print(json.dumps([str(miss), miss.cause, miss.fix]))
"""
    message, cause, cure = json.loads(site.job(code).stdout)
    assert cause and cause in message and cure and cure in message
    [command] = [shlex.split(line) for line in cure.splitlines() if " fix " in line]
    flags = _flags(command)
    return {
        "first line": message.splitlines()[0],
        "labels": at_least(re.findall(r"(?m)^  (\w+): ", message)),
        "command": flags,
    }


@pinned
def test_when_deepspeed_may_compile(site):
    cases = {"DSPREBUILD_ON_MISS": "jit", "DSPREBUILD_DISABLE": "1"}
    return {name: load(site, "QuantizerBuilder", **{name: value}).stdout for name, value in cases.items()}


def test_install_starts_the_hook_where_the_pth_file_does_not_run(site):
    code = """
import sys
from dsprebuild.hook import install
before = len(sys.meta_path)
print(install(), install(), len(sys.meta_path) - before)
from deepspeed.ops.op_builder import QuantizerBuilder
QuantizerBuilder().load()
"""
    [packages] = site.environment.glob("lib/*/site-packages")
    process = site.execute(site.python, "-S", "-c", code, PYTHONPATH=packages)
    assert process.stdout == "None None 1\n"
    assert "MissError: No prebuilt quantizer" in process.stderr


@pinned
def test_the_audit_log(site):
    """A load that succeeds is in `jobs/test_hook.py`."""
    log = site.variables["DSPREBUILD_AUDIT_LOG"] = site.folder / "audit/log.jsonl"
    load(site, "QuantizerBuilder", RANK=3, SLURM_JOB_ID=42)
    load(site, "AsyncIOBuilder", DSPREBUILD_TRUSTED_KEYS=TRUSTED_KEY)
    return audit_events(log)


def logs_of_failed_jobs(site):
    site.write("newer/dsprebuild.json", '{"format": 99}')
    site.write("a-file", "")
    next(site.cache.glob("wheels/*/dsprebuild_pin_memory*.whl")).write_text("damaged")
    jobs = {
        "dsprebuild-miss": partial(load, site, "QuantizerBuilder"),
        "dsprebuild-usage": partial(load, site, "QuantizerBuilder", DSPREBUILD_ON_MISS="never"),
        "dsprebuild-forbidden": partial(load, site, "AsyncIOBuilder", DSPREBUILD_STORE="a-file"),
        "dsprebuild-corrupt": partial(load, site, "PinMemoryBuilder"),
        "dsprebuild-untrusted": partial(load, site, "AsyncIOBuilder", DSPREBUILD_TRUSTED_KEYS=TRUSTED_KEY),
        "dsprebuild-newer-format": partial(load, site, "QuantizerBuilder", DSPREBUILD_CACHE="newer"),
    }
    logs = {rule: job().stderr for rule, job in jobs.items()}
    return {rule: log[log.index("dsprebuild.errors.") :] for rule, log in logs.items()}


def _assert_recognised(site, logs):
    reports = {rule: site.json("doctor", "--log", "-", input=log) for rule, log in logs.items()}
    assert [[cause["rule"] for cause in each["causes"]] for each in reports.values()] == [[rule] for rule in logs]
    miss = reports["dsprebuild-miss"]
    assert "quantizer" in miss["ops"] and miss["archs"] == ["8.0"]
    assert "--accelerator cuda" in miss["command"] and "--cpu x86-64" in miss["command"]


def test_doctor_recognises_the_errors_of_jobs_on_the_first_release(site):
    logs = {rule: placed(log, site) for rule, log in recorded(logs_of_failed_jobs).items()}
    others = {
        "unreachable": "Unreachable",
        "disk": "Disk",
        "build": "Build",
        "error": "Dsprebuild",
        "other-miss": "Miss",
    }
    logs |= {f"dsprebuild-{rule}": f"dsprebuild.errors.{name}Error: Any words.\n" for rule, name in others.items()}
    _assert_recognised(site, logs)


def test_doctor_recognises_todays_errors(site):
    _assert_recognised(site, logs_of_failed_jobs(site))
