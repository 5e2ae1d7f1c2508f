"""Today's code opens what 0.3.0 was the first to store. `test_deployments.py` has the rules for the examples.

In the lab's `cu124`, it recorded the extension and the kernel of `project/`, and `fix` built and installed `package/`.
`cu124/` has what `fix` left there, and `home/` Triton's cache. The cache also has two revisions of the site's wheel,
a `cpu_lion` with the labels of its mends, and a report that a worker with `allow.toml` has passed over. `bundle/`
carries the package, and lacks the large wheels of its folder `bundle/`.
"""

import json
import shutil
import time
import zipfile
from pathlib import Path

import pytest

import lab
from support import driver, kernels

SITE_WHEEL = "dsprebuild-0.3.0+site.2.site.cache-py3-none-any.whl"


@pytest.fixture
def release():
    return "0.3.0"


@pytest.fixture
def python(site, own_wheel):
    """That of `cu124`, whose hook is today's."""
    return (
        lab.install(lab.clone(lab.environment("cu124"), site.folder / "cu124", without=["deepspeed"]), own_wheel)
        / "bin/python"
    )


def test_a_job_loads_the_mended_op(site):
    job = site.job("from deepspeed.ops.op_builder import CPULionBuilder; print(CPULionBuilder().load().answer)")
    assert job.stdout == "42\n", job.stderr


def test_an_empty_node_gets_the_extension_and_the_kernel(site, python):
    [cubin] = site.folder.glob("home/.triton/cache/*/fill.cubin")
    recorded = cubin.read_bytes()
    for folder in (site.store, site.folder / "home"):
        shutil.rmtree(folder)
    shutil.copy(Path(kernels.__file__).with_name("triton_driver.py"), site.folder / "project")

    job = site.execute(python, "project/job.py")
    assert job.stdout.startswith(f"42 {site.store}/"), job.stderr
    job = site.execute(python, "project/kernel.py", TRITON_DEFAULT_FP_FUSION=1)
    assert [told["compiled"] for told in kernels.all_told(job.stdout)] == [[]], job.stderr
    assert cubin.read_bytes() == recorded


def test_a_node_needs_no_cache_for_what_it_has(site, python):
    gpus = driver.gpus(site.folder, 80)
    report = site.json("status", "--python", python, "--cache", "nowhere", **gpus)
    found = {each["op"].partition("_")[0]: each["source"] for each in report["ops"]}
    assert found == {"extension": "store", "kernels": "store", "package": "installed wheel"}


def test_the_package_fits_is_found_by_its_source_and_is_undone(site, python):
    [answer] = site.json("status", "--python", python, "--package", "./package", "--arch", "8.0")["ops"]
    assert (answer["op"], answer["hit"]) == ("package_stored_package", True)
    assert site.json("status", "--fleet", "packages.toml")["gaps"] == []
    site.json("fix", "--python", python, "--undo", "--yes")
    assert list(python.parents[1].glob("lib/*/site-packages/stored*")) == []


def test_the_settings_of_fix(site, python):
    unset = {name: None for name in site.variables if name.startswith("DSPREBUILD_")}
    settings = site.report("doctor", "--python", python, **unset)["json"]["settings"]
    expected = [site.cache, site.folder / "cu124/etc/dsprebuild/fix.pub"]
    assert [Path(settings[name]["value"]) for name in ("cache", "trusted_keys")] == expected


def test_a_new_wheel_of_the_sites_keeps_its_settings(site):
    pin = site.run("pin", "--site", DSPREBUILD_SIGNING_KEY="keys/site", DSPREBUILD_ON_MISS="jit")
    [old], [new] = (site.cache.glob(f"wheels/*/{name}") for name in (SITE_WHEEL, "dsprebuild-*+site.3.*.whl"))
    assert pin.stdout.strip() == f"dsprebuild=={new.name.split('-')[1]}"
    settings = [zipfile.Path(wheel, "dsprebuild_site.toml").read_text() for wheel in (old, new)]
    assert settings[0].replace("/srv/site", str(site.folder)) == settings[1]


def test_an_installed_wheel_of_the_sites_sets_the_environment_up(site):
    shutil.rmtree(site.environment / "etc")
    with zipfile.ZipFile(next(site.cache.glob(f"wheels/*/{SITE_WHEEL}"))) as wheel:
        wheel.extractall(lab.site_packages(site.environment), ["dsprebuild_site.toml", "dsprebuild_site.pub"])
    unset = {name: None for name in site.variables if name.startswith("DSPREBUILD_")}
    settings = site.report("doctor", "--python", site.python, **unset)["json"]["settings"]
    assert [settings[name]["value"] for name in ("cache", "on_miss")] == ["/srv/site/cache", "wait"]
    assert Path(settings["trusted_keys"]["value"]).name == "dsprebuild_site.pub"


def test_a_report_and_the_file_of_allowed_versions(site):
    [file] = site.cache.glob("misses/*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"last": time.time()}))  # A report expires.
    site.run("worker", "--allow", "allow.toml", "--once")
    [miss] = site.json("misses")["misses"]
    assert (miss["op"], miss["host"]) == ("async_io", "gpu01") and ">=2.8" in miss["passed_over"]["reason"]


def test_the_bundle_is_a_cache(site):
    [package] = site.json("list", "--ops", "package_stored_package")["artifacts"]
    assert site.json("copy", "bundle", "inside")["copied"] == [package["id"]]
