"""Today's code opens all that each release stored. Never change or remake the examples, and use their keys for no more.

A release wrote its `deployment/` in /srv/site, and `Site.restore` moves it:

- `cache/` is signed with `keys/site`. Its DeepSpeed ops are tiny modules for the stand-in environment `env`, whose
  `answer` is 42, or 13 in the revoked `fused_adam`. Before 0.3.0, dsprebuild's own wheel is a stand-in.
- `store/` was filled from that cache, and `env/` has the settings and the installed wheels.
- 0.1.0 also built one op for a real DeepSpeed.
- 0.2.0 also recorded the extension of `project/` in the lab's `cpu` and `cu124`, and built Triton's helper in `cu124`.
  Their installed wheels are in the folders of those names. Its cache also has an Arm op, a twin that `keys/second`
  signed, a report, a worker's claims, a note of a download and the mark of a killed publisher. `cpu_lion`,
  `cpu_adagrad` and the CPU's `fused_adam` have the labels and source files of DeepSpeed's wrong code.
  `bundle/` lacks the large wheels of its folder `bundle/`.
- 0.3.0 copied DeepSpeed's ops from that cache. `test_0_3_0.py` has what it added.

`slurm/` is tested in `released/test_slurm.py`, and the other folders of 0.1.0 in `released/test_format.py`.
"""

import json
import os
import shutil
import sys
import time

import pytest

import lab
from released.site import STORED, contents

EXTENSION = "extension_stored_2d327959f846c1789bd8"
PACK, PACKAGE = "kernels_sm80_631ff36b64ed29da", "package_stored_package"
ARTIFACTS = {
    "0.1.0": {
        "5e67eb861d14a113d98f": ("cpu_adam", "x86-64"),
        "34a3d72f2290a82eb9cb": ("fused_adam", "GPU 8.0"),
        "f853fc703deb1ed903e7": ("pin_memory", "any hardware"),
        "29aafdeca6b8a1f2b998": ("reflow_cpu_lion", "x86-64-v3"),
    },
    "0.2.0": {
        "9757fe20b6cfc7cc1796": ("cpu_adagrad", "x86-64"),
        "c5a5b5ab0236b431d782": ("cpu_adam", "x86-64"),
        "da5e479af53a9a8f43b6": ("cpu_adam", "neon"),
        "4da602c72cdd3ea8e2b7": ("cpu_lion", "x86-64"),
        "41ab3bb402b8e1e0d099": (EXTENSION, "any hardware"),
        "56ef83b6a4476a42cfaf": (EXTENSION, "any hardware"),
        "babe7dc76014a550571d": ("fused_adam", "GPU 8.0"),
        "8977d8c6cc5d94ef99a3": ("fused_adam", "x86-64"),
        "665c33a66912d82dd162": ("pin_memory", "any hardware"),
        "e0e8c841fb190f5e28fd": ("pin_memory", "any hardware"),
        "909dd2e5771b2a956c5d": ("quantizer", "GPU 8.0"),
        "af5b22345b6ac99c9329": ("triton_helper", "any hardware"),
    },
    "0.3.0": {
        "c5a5b5ab0236b431d782": ("cpu_adam", "x86-64"),
        "da5e479af53a9a8f43b6": ("cpu_adam", "neon"),
        "687cec0e136d88d21e6d": ("cpu_lion", "x86-64"),
        "b1d70c190b490ae35578": ("extension_stored_55755dd1e104252b9f94", "any hardware"),
        "babe7dc76014a550571d": ("fused_adam", "GPU 8.0"),
        "8977d8c6cc5d94ef99a3": ("fused_adam", "x86-64"),
        "a36c61a0dc67cc252a60": (PACK, "GPU 8.0"),
        "656185582a5a47da759e": (PACKAGE, "GPU 8.0"),
        "665c33a66912d82dd162": ("pin_memory", "any hardware"),
        "e0e8c841fb190f5e28fd": ("pin_memory", "any hardware"),
        "fd5cdbfbe3fc603b55b2": ("triton_helper", "any hardware"),
    },
}
REVOKED = {"0.1.0": "593d7f3c225e041f26c4", "0.2.0": "80ecbbc01ba86a4c66e4", "0.3.0": "80ecbbc01ba86a4c66e4"}
PLACES = ("cache", "store", "installed wheel")
of_0_2 = pytest.mark.parametrize("release", ["0.2.0"])

_LOAD = """
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder, PinMemoryBuilder
print(*(builder().load().answer for builder in (CPUAdamBuilder, FusedAdamBuilder, PinMemoryBuilder)))
"""


def assert_whole(site, release, *flags):
    listing, report = site.json("list", *flags), site.json("verify", *flags)
    assert {each["id"]: (each["op"], each["hardware"]) for each in listing["artifacts"]} == ARTIFACTS[release]
    assert {each["trusted"] for each in listing["artifacts"]} == {True}
    assert (listing["revoked"], listing["unreadable"]) == ([REVOKED[release]], [])
    assert (report["artifacts"], report["problems"], report["signatures_checked"]) == (
        len(ARTIFACTS[release]),
        [],
        True,
    )


def keep_only(site, place):
    folders = {"cache": [site.cache], "store": [site.store]}
    folders["installed wheel"] = list(site.folder.glob("*/lib/*/site-packages/dsprebuild*_ops"))
    for folder in (folder for name in PLACES if name != place for folder in folders[name]):
        shutil.rmtree(folder)


def test_the_cache_is_listed_and_verified_and_stays_as_it_was(site, release):
    before = contents(site.cache)
    assert_whole(site, release)
    assert contents(site.cache) == before


def test_a_copy_has_everything(site, release):
    report = site.json("copy", site.cache, "copy")
    assert (report["copied"], report["revoked"]) == (sorted(ARTIFACTS[release]), [REVOKED[release]])
    assert_whole(site, release, "--cache", "copy")


def test_the_server_serves_everything(site, release):
    with site.serving() as url:
        assert_whole(site, release, "--cache", url)


def test_a_repair_brings_back_what_is_derived(site, release):
    for folder in [*site.cache.glob("**/index"), site.cache / "simple"]:
        shutil.rmtree(folder)
    site.json("verify", "--repair")
    assert_whole(site, release)


@pytest.mark.parametrize(
    ("release", "ops"), [("0.1.0", ["pin_memory"]), ("0.2.0", ["cpu_lion", EXTENSION]), ("0.3.0", [PACK, PACKAGE])]
)
def test_a_new_key_signs_what_the_old_one_signed(site, release, ops):
    new, chosen = site.json("keygen", "new")["public_key"], ["--ops", ",".join(ops)]
    signed = site.json("sign", "--signing-key", "new", *chosen)["signed"]
    assert {each["from"] for each in signed} == {id for id, (op, _) in ARTIFACTS[release].items() if op in ops}
    listing = site.json("list", DSPREBUILD_TRUSTED_KEYS=new)
    assert {each["id"] for each in listing["artifacts"] if each["trusted"]} == {each["id"] for each in signed}
    assert site.json("verify")["problems"] == []


def test_the_stored_key_has_signed_everything(site):
    report = site.json("sign", "--signing-key", "keys/site", "--dry-run")
    assert (report["signed"], report["problems"]) == ([], []) and report["present"]


def test_gc_keeps_every_artifact_until_a_limit_takes_it(site, release):
    site.json("gc", "--delete")
    assert_whole(site, release)
    assert not list(site.cache.glob(f"wheels/*/*{REVOKED[release]}*")) and not contents(site.cache / "pending")
    site.json("gc", "--older-than", "1d", "--delete")
    assert site.json("list") == {"artifacts": [], "revoked": [REVOKED[release]], "unreadable": []}


@of_0_2
def test_gc_keeps_what_the_server_noted_as_used(site):
    next(site.cache.glob("used/*.json")).touch()
    site.json("gc", "--older-than", "1d", "--keep-used", "1d", "--delete")
    assert [each["id"] for each in site.json("list")["artifacts"]] == ["c5a5b5ab0236b431d782"]


def test_gc_knows_every_artifact_of_the_store(site):
    stored = {manifest.parent.name for manifest in site.store.rglob("manifest.json")}
    [place] = site.json("gc", "--store", site.store, "--delete")["places"]
    assert stored and {each["id"] for each in place["kept"]} == stored
    site.json("gc", "--store", site.store, "--max-size", "1", "--delete")
    assert not list(site.store.rglob("manifest.json"))


@pytest.mark.parametrize("place", PLACES)
def test_a_job_loads_the_ops(site, place):
    keep_only(site, place)
    report = site.json("status", "--python", site.python, "--ops", "cpu_adam,fused_adam,pin_memory")
    assert [each["source"] for each in report["ops"]] == [place] * 3
    job = site.job(_LOAD)
    assert job.stdout == "42 42 42\n", job.stderr


@of_0_2
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("builder", ["CPUAdagradBuilder", "CPULionBuilder"])
def test_a_job_never_loads_an_unmended_op(site, place, builder):
    keep_only(site, place)
    job = site.job(f"from deepspeed.ops.op_builder import {builder}; print({builder}().load())")
    assert (job.returncode, job.stdout) == (1, "") and "MissError" in job.stderr and "wrong steps" in job.stderr


@of_0_2
@pytest.mark.parametrize("place", PLACES)
def test_its_extension_fits_no_node(site, place):
    prefix = lab.clone(lab.environment("cu124"), site.folder / "cu124", without=["deepspeed", "triton"])
    keep_only(site, place)
    [answer] = json.loads(site.run("status", "--python", prefix, "--json").stdout)["ops"]
    assert (answer["op"].rpartition("_")[0], answer["artifact"]) == ("extension_stored", None)
    assert "41ab3bb402b8e1e0d099" in answer["reason"] and "0.2.0 recorded it" in answer["reason"]


@of_0_2
@pytest.mark.parametrize("place", PLACES)
def test_tritons_helper_fits(site, place):
    prefix = lab.clone(lab.environment("cu124"), site.folder / "cu124")
    keep_only(site, place)
    [answer] = site.json("status", "--python", prefix, "--ops", "triton_helper")["ops"]
    assert (answer["artifact"]["id"], answer["source"]) == ("af5b22345b6ac99c9329", place)


def test_the_stores_note_bars_the_revoked_wheel(site, release):
    [packages] = site.environment.glob("lib/*/site-packages")
    for folder in [packages / "dsprebuild_ops/fused_adam", *site.store.glob("v1/*/fused_adam/[!.]*")]:
        shutil.rmtree(folder)
    wheel = next(STORED.glob(f"*/deployment/cache/wheels/*/*{REVOKED[release]}*.whl"))  # 0.3.0 keeps no revoked wheel.
    shutil.unpack_archive(wheel, packages, "zip")
    status = ["status", "--python", site.python, "--cache", "nowhere", "--ops", "fused_adam"]
    assert site.run(*status).returncode == 1
    shutil.rmtree(site.store)
    assert site.run(*status).returncode == 0


def test_the_settings(site, release):
    expected = {"cache": site.cache, "store": site.store, "on_miss": "error"}
    expected |= {"trusted_keys": site.folder / "keys/site.pub"}
    expected |= {"0.2.0": {"builder_python": sys.executable}}.get(release, {})
    unset = {name: None for name in site.variables if name.startswith("DSPREBUILD_")}
    settings = site.report("doctor", "--python", site.python, **unset)["json"]["settings"]
    assert {name: settings[name]["value"] for name in expected} == {name: str(each) for name, each in expected.items()}


def test_the_fleet_file(site):
    report = site.report("status", "--fleet", "dsprebuild.toml")["json"]
    [cell] = report["cells"]
    assert (cell["environment"], cell["node"], report["gaps"]) == ("env", "sm80-v3", [])
    assert {"cpu_adam", "fused_adam", "pin_memory"} <= {each["op"] for each in cell["ops"] if each["hit"]}


@of_0_2
def test_a_report_and_the_claim_of_its_failed_build(site):
    [file] = site.cache.glob("misses/*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"last": time.time()}))  # A report expires.
    [miss] = site.json("misses")["misses"]
    assert (miss["op"], miss["host"], miss["count"], miss["state"]) == ("async_io", "gpu01", 1, "failed")
    assert miss["failure"]["worker"] == "the worker 6834 on gpu01"


@of_0_2
def test_the_bundle_is_a_cache_and_can_be_updated(site, release):
    bundled = ["8977d8c6cc5d94ef99a3", "babe7dc76014a550571d", "c5a5b5ab0236b431d782"]
    report = site.json("copy", "bundle", "inside")
    assert (report["copied"], report["revoked"]) == (bundled, [REVOKED[release]])
    site.variables |= {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    site.json("copy", site.cache, "bundle", "--bundle", "--python", site.python, "--ops", "cpu_adam,pin_memory")
    assert json.loads((site.folder / "bundle/bundle/bundle.json").read_text())["ops"] == ["cpu_adam", "pin_memory"]
    assert {*bundled, "e0e8c841fb190f5e28fd"} <= {
        each["id"] for each in site.json("list", "--cache", "bundle")["artifacts"]
    }
