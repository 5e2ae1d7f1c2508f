"""What needs the real torch, DeepSpeed and g++, with an op that compiles in a second. Golden files are never remade."""

import json

import lab
from released.golden import at_least, audit_events, masked, pinned
from released.site import EXAMPLES, TRUSTED_KEY
from support import toy
from support.scripts import BUILDERS_ONLY

_BUILD = ["build", "--ops", toy.OP, "--cpu", "v3", "--accelerator", "cpu", "--toolchain", "system"]
_FLEET = f"""
ops = "{toy.OP}"
environments.toy.python = "env/bin/python"
nodes.avx2.cpu = "x86-64-v3"
nodes.avx512.cpu = "x86-64-v4"
"""


def _use_the_real_environment(site):
    prefix = lab.clone(lab.environment("cpu"), site.folder / "env", copy=["deepspeed"])
    site.environment = toy.plant(lab.install(prefix, lab.build_wheel(site.folder / "dist")))
    site.variables |= {"DSPREBUILD_SIGNING_KEY": EXAMPLES / "test-key", "DSPREBUILD_TRUSTED_KEYS": TRUSTED_KEY}
    site.variables["DS_ACCELERATOR"] = "cpu"


def _load(site, **variables):
    process = site.job(f"{BUILDERS_ONLY}{toy.LOAD}; print(op.answer)", **variables)
    assert process.stdout.splitlines()[-1:] == ["42"], process.stderr


def _steady(report):
    """Without what depends on this machine's compiler and torch. Other tests pin all fields of an artifact."""
    if isinstance(report, list):
        return [_steady(item) for item in report]
    if not isinstance(report, dict):
        return report
    if "signed_by" in report:
        return {"fields": at_least(report)} | {key: report[key] for key in ("op", "checks", "signed_by")}
    return masked({key: _steady(item) for key, item in report.items()}, "reason", "error", "log", "install", "node")


@pinned
def test_reports(site):
    _use_the_real_environment(site)
    site.variables["DSPREBUILD_CACHE"] = site.folder / "built"
    with toy.source(site.environment).open("a") as source:
        source.write("#if __AVX512F__\n#error This op has no AVX-512 code.\n#endif\n")
    build = [*_BUILD, "--python", site.python]
    reports = {
        "a dry run of a fleet": site.report("build", "--fleet", site.write("fleet.toml", _FLEET), "--dry-run"),
        "published, failed and refused": site.report(*build, "--cpu", "v4", "--ops", "deepspeed_ccl_comm"),
        "cached": site.report(*build),
        "verify --run": site.report("verify", "--run", "--python", site.python, "--ops", f"{toy.OP},cpu_adam"),
    }
    pins = site.json("pin", "--python", site.python)
    install = ["pip", "install", "--extra-index-url", pins["index_url"], *pins["requirements"]]
    assert reports["cached"]["json"]["install"].split() == install

    _load(site, DSPREBUILD_AUDIT_LOG="audit.jsonl")
    [event] = audit_events(site.folder / "audit.jsonl")
    [manifest] = site.store.glob("v1/*/*/*/manifest.json")
    [(binary, content)] = json.loads(manifest.read_text())["manifest"]["files"].items()
    assert (event["artifact"], event["sha256"]) == (manifest.parent.name, content["sha256"])
    assert event["file"] == str(manifest.with_name(binary))
    return _steady(reports) | {"audit log": masked(event, "artifact", "sha256", "file")}
