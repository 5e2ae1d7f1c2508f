"""A pack takes part in all that an artifact does."""

import shlex
import shutil
from functools import partial

import pytest

from support import driver
from support.kernels import Cluster, with_triton
from support.processes import dsprebuild, dsprebuild_json, run
from support.server import serving


@pytest.fixture
def keys(tmp_path):
    dsprebuild("keygen", tmp_path / "site")
    return {"DSPREBUILD_SIGNING_KEY": tmp_path / "site", "DSPREBUILD_TRUSTED_KEYS": tmp_path / "site.pub"}


def packs_in(store):
    return [file.parent.name for file in store.glob("v3/*/*/*/kernels.zip")]


def test_a_signed_pack_goes_through_every_command(cluster, keys, tmp_path, monkeypatch, as_root):
    [pack] = cluster.record("run(1)", **keys)["published"]
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", str(keys["DSPREBUILD_TRUSTED_KEYS"]))
    python = ["--python", cluster.prefix]

    def hits(arch):
        report = dsprebuild_json("status", *python, variables=driver.gpus(tmp_path, *arch), status=None)
        return [each["artifact"]["id"] for each in report["ops"] if each["artifact"]]

    assert [hits(archs) for archs in ([80], [75, 80], [86])] == [[pack["id"]], [pack["id"]], []]
    assert [each["id"] for each in dsprebuild_json("list")["artifacts"]] == [pack["id"]]
    dsprebuild("verify")
    dsprebuild("verify", "--run", *python)

    (config := tmp_path / "site.toml").write_text(f'cache = "{tmp_path}/cache"\nsite_store = "{tmp_path}/prolog"\n')
    dsprebuild("slurm", "prolog", "--env", cluster.prefix, "--config", config, "--log", tmp_path / "log")
    dsprebuild("slurm", "task-prolog", *python, variables={"DSPREBUILD_STORE": tmp_path / "task"})
    dsprebuild("fetch", *python, variables=cluster.variables("node"))
    assert [packs_in(tmp_path / store) for store in ("prolog", "task", "node/store")] == [[pack["id"]]] * 3
    assert cluster.job("node", "run(1)", DSPREBUILD_CACHE=tmp_path / "unmounted")["compiled"] == []

    with serving(tmp_path / "copy", variables=(token := {"DSPREBUILD_TOKEN": "a-token-of-this-test"})) as url:
        dsprebuild("copy", tmp_path / "cache", url, variables=token)
        assert cluster.job("far", "run(1)", DSPREBUILD_CACHE=url)["compiled"] == []
    for place in (["--store", tmp_path / "task"], ["--cache", tmp_path / "copy"]):
        dsprebuild("gc", *place, "--older-than", "0s", "--delete")
    assert packs_in(tmp_path / "task") == list(tmp_path.glob("copy/v3/wheels/*/*.whl")) == []

    [other] = cluster.record("run(1)", TEST_GPU="90 NVIDIA H100", **keys)["published"]
    both = ["--arch", "8.0;9.0", *python]
    assert [each["artifact"]["id"] for each in dsprebuild_json("status", *both)["ops"]] == [pack["id"], other["id"]]
    _, pin = dsprebuild_json("pin", "--arch", "9.0", *python)["requirements"]
    assert other["id"] in pin

    dsprebuild("copy", tmp_path / "cache", tmp_path / "usb", "--bundle", *both, variables=keys)
    inside = Cluster(with_triton("3.1", tmp_path / "inside"), tmp_path)
    no_settings = {"DSPREBUILD_CACHE": None, "DSPREBUILD_TRUSTED_KEYS": None}
    run(inside.prefix / "bin/python", tmp_path / "usb/install.py", "--arch", "8.0", variables=no_settings)
    assert inside.job("offline", "run(1)", **no_settings)["compiled"] == []

    dsprebuild("revoke", pack["id"], other["id"])
    dsprebuild("fetch", *python, variables=cluster.variables("node"), status=None)
    [cubin] = tmp_path.glob("node/.triton/cache/*/add.cubin")
    served = cubin.stat().st_ino
    assert [len(cluster.job("node", "run(1)")["compiled"]) for _ in range(2)] == [1, 0]
    assert cubin.stat().st_ino != served  # Inductor reads that file by itself.

    assert len(cluster.record("run(1)", **keys)["published"]) == 1
    assert cluster.job("later", "run(1)")["compiled"] == []


def record_while_the_cache_fails(cluster, cache):
    """The cache is gone when the job ends. Once it is back, the error's command publishes the recording."""
    report = cluster.record("run(1)", f"os.rename('{cache}', '{cache}.away'); Path('{cache}').touch()", status=1)
    cache.unlink()
    cache.with_suffix(".away").rename(cache)
    _, verb, kept, target = shlex.split(report["error"].splitlines()[-1])
    dsprebuild(verb, kept, target)
    shutil.rmtree(kept)


def test_with_keys_set_a_job_compiles_in_place_of_an_unsigned_or_altered_pack(cluster, keys, tmp_path):
    trusting = {"DSPREBUILD_TRUSTED_KEYS": keys["DSPREBUILD_TRUSTED_KEYS"]}
    record_while_the_cache_fails(cluster, tmp_path / "cache")
    assert cluster.job("node", "run(1)")["compiled"] == []
    assert cluster.job("node", "run(1)", **trusting)["compiled"] == ["add"]

    dsprebuild("sign", "--untrusted", variables=keys)
    dsprebuild("fetch", "--python", cluster.prefix, variables=cluster.variables("signed") | trusting)
    [archive] = tmp_path.glob("signed/store/v3/*/*/*/kernels.zip")
    archive.write_bytes(archive.read_bytes() + b"altered")
    offline = trusting | {"DSPREBUILD_CACHE": tmp_path / "unmounted"}
    assert cluster.job("signed", "run(1)", **offline)["compiled"] == ["add"]


@pytest.mark.matrix
@pytest.mark.parametrize("cluster", ["3.6", "3.9"], indirect=True)
def test_a_revocation_also_reaches_the_graphs_that_inductor_has_cached_with_their_cubins(cluster):
    def key(**variables):
        return cluster.job("node", "describe_a_graph()", **variables)["graph"]

    [pack] = cluster.record("run(1)")["published"]
    fetch = partial(dsprebuild, "fetch", "--python", cluster.prefix, variables=cluster.variables("node"), status=None)
    fetch()
    assert (before := key()) == key(DSPREBUILD_DISABLE=1)
    dsprebuild("revoke", pack["id"])
    fetch()
    assert key() != before
