"""Each `--json` report has the fields that docs/reference/json.md lists.

A section's fields are the first cells of its table. A sentence with "has" names more: in a row, those of the objects
in that row's fields, and outside the table, the section's own. A link in such a sentence adds another section's.
"""

import re

import lab
from dsprebuild.misses.inbox import open_inbox
from released.site import TRUSTED_KEY, age
from released.stand_in import add_slurm
from support import toy
from support.artifacts import open_cache
from support.misses import make_report

_PAGE = (lab.CHECKOUT / "docs/reference/json.md").read_text(encoding="utf-8")
SECTIONS = {
    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"): text
    for heading, text in re.findall(r"(?m)^##+ (.*)\n\n((?:[^#\n].*\n|\n)+)", _PAGE)
}
_FLEET = """
ops = "fused_adam"
environments.train.python = "env"
nodes.a100 = { arch = "A100", cpu = "x86-64-v3" }
nodes.blackwell = { arch = "12.0", cpu = "x86-64-v4" }
"""
_LOG = "RuntimeError: Unable to JIT load the cpu_adam op due to ninja not being installed.\nChildFailedError\n"


def _names(text):
    return re.findall(r"`(\w+)`", re.sub(r"\[.*?\]", "", text))


def _promise(text):
    return "".join(re.findall(r"(?:Each|Each value|It|report|miss) has (.*?)(?:\. |\.$|:$)", text, re.M)[:1])


def _rows(section):
    return re.findall(r"(?m)^\| (`.*?) \| (.*) \|$", SECTIONS[section])


def _check_section(section, found, checked):
    checked.add(section)
    _check_promise(_promise(SECTIONS[section].partition("|")[0]), found, checked)
    for fields, meaning in _rows(section):
        for name in _names(fields):
            assert name in found, f"{section}: {name}"
            for each in _objects(found[name], meaning) if _promise(meaning) else ():
                _check_promise(_promise(meaning), each, checked)


def _objects(value, meaning):
    if "Each value has" in meaning:
        return value.values()
    return value if isinstance(value, list) else filter(None, [value])


def _check_promise(promise, found, checked):
    checked.add(promise)
    assert set(_names(promise)) <= set(found), promise
    for section in re.findall(r"\]\(#([\w-]+)\)", promise):
        _check_section(section, found, checked)


def _with_stand_ins(site):
    """Yield a section, the exit status to expect, and a command's report."""
    env, fleet = ["--python", site.python], ["--fleet", site.write("fleet.toml", _FLEET)]
    fused_adam = [*env, "--ops", "fused_adam", "--arch", "8.0"]
    add_slurm(site)
    age(site.cache)
    yield "fix", 0, site.report("fix", *fused_adam, "--dry-run")
    yield "build", 0, site.report("build", *fused_adam, "--dry-run")
    yield (
        "build---record",
        1,
        site.report("build", *env, "--arch", "8.0", "--toolchain", "system", "--record", "--", "false"),
    )
    yield "build---fleet", 1, site.report("build", *fleet, "--dry-run")
    yield "a-build-that-stops-early", 2, site.report("build", *env, "--arch", "12.0")
    yield "status-and-fetch", 0, site.report("status", *fused_adam)
    yield "status-and-fetch", 1, site.report("fetch", *env, "--ops", "cpu_adam,quantizer")
    yield "status---fleet", 1, site.report("status", *fleet)
    yield "pin", 0, site.report("pin", *env)
    yield "doctor", 0, site.report("doctor", *env)
    yield "doctor---log", 0, site.report("doctor", "--log", "-", input=_LOG)
    yield "doctor---log", 0, site.report("doctor", "--log", "-", input=f"DeepSpeed 0.9.1, torch 2.5.1\n{_LOG}")
    yield "list", 0, site.report("list")
    yield "verify", 1, site.report("verify", DSPREBUILD_TRUSTED_KEYS=TRUSTED_KEY)
    yield "verify---run", 1, site.report("verify", "--run", *env, "--ops", "quantizer")
    yield "copy", 0, site.report("copy", site.cache, "mirror")
    yield "revoke", 0, site.report("revoke", "002c8138", "--cache", "mirror")
    yield "gc", 0, site.report("gc")
    yield "gc", 0, site.report("gc", "--this-node")
    yield "keygen", 0, site.report("keygen", "key")
    yield "sign", 0, site.report("sign", "--signing-key", "key", "--dry-run")
    open_inbox(open_cache(site.cache).storage).add(make_report(version="0.16.0"))  # The worker passes this over.
    # The stand-in DeepSpeed cannot be built, so the op that `fetch` missed fails.
    yield "worker---once", 1, site.report("worker", "--once", "--only-missed", *env, "--toolchain", "system")
    yield "misses", 0, site.report("misses")
    yield "slurm-probe", 0, site.report("slurm", "probe", *env)


def _with_a_compiler(site, cpu_base):
    prefix = toy.plant(lab.clone(cpu_base, site.folder / "real", copy=["deepspeed"]))
    site.variables |= {"DS_ACCELERATOR": "cpu", "DSPREBUILD_CACHE": site.folder / "mirror"}
    env = ["--python", prefix, "--toolchain", "system"]
    yield "status-and-fetch", 1, site.report("fetch", "--python", prefix, "--ops", toy.OP)
    yield "worker---once", 0, site.report("worker", "--once", "--only-missed", *env)
    with toy.source(prefix).open("a") as source:
        source.write("#if __AVX512F__\n#error This op has no AVX-512 code.\n#endif\n")
    yield "build", 1, site.report("build", *env, "--ops", f"{toy.OP},deepspeed_ccl_comm", "--cpu", "v3,v4")
    yield "gc", 0, site.report("gc", "--build-dir")


def test_each_report_has_the_documented_fields(site, cpu_base):
    checked = set()
    for section, status, report in [*_with_stand_ins(site), *_with_a_compiler(site, cpu_base)]:
        assert report["exit"] == status, (section, report)
        _check_section(section, report["json"], checked)
    # An empty list would prove nothing about its items.
    promises = {_promise(meaning) for section in SECTIONS for _, meaning in _rows(section)}
    assert {*SECTIONS, *promises} - checked == set()
