"""Nodes that run 0.1.0 load what `sign` has signed."""

import pytest

import lab
from released.site import Site
from support.scripts import BUILDERS_ONLY


def test_the_first_release_takes_the_twins_with_only_the_new_key_trusted(site, first, tmp_path):
    older = Site(first, tmp_path / "older")
    older.variables["DSPREBUILD_CACHE"] = site.cache
    fetch = ["fetch", "--python", older.python, "--ops", "async_io"]
    older.json(*fetch)
    trusted = {"DSPREBUILD_TRUSTED_KEYS": site.json("keygen", "new")["public_key"]}
    assert older.report(*fetch, **trusted)["exit"] == 1

    twins = {each["id"] for each in site.json("sign", "--signing-key", "new", "--ops", "async_io")["signed"]}
    assert {each["artifact"]["id"] for each in older.json(*fetch, **trusted)["ops"]} == twins
    pins = older.json("pin", "--python", older.python, "--ops", "async_io", **trusted)["requirements"]
    assert {pin.partition("==1+h")[2] for pin in pins[1:]} == twins
    report = older.json("verify")
    assert (report["problems"], report["notes"]) == ([], [])


@pytest.mark.matrix
def test_the_first_releases_hook_loads_a_real_twin(site, first, cpu_base, cpu_cache, tmp_path):
    site.variables |= {"DSPREBUILD_CACHE": tmp_path / "real", "DS_ACCELERATOR": "cpu"}
    site.json("copy", cpu_cache, tmp_path / "real", "--ops", "cpu_adam")
    site.environment = lab.install(lab.clone(cpu_base, tmp_path / "env"), first.wheel)
    trusted = {"DSPREBUILD_TRUSTED_KEYS": site.json("keygen", "new")["public_key"]}
    [twin] = site.json("sign", "--signing-key", "new")["signed"]
    load = "from deepspeed.ops.op_builder import CPUAdamBuilder; print(CPUAdamBuilder().load().__file__)"
    job = site.job(BUILDERS_ONLY + load, **trusted)
    assert job.stdout.strip().endswith(f"/{twin['id']}/cpu_adam.so"), job.stderr
