"""Format 1 is released. The files in `tests/stored/0.1.0/` were written by 0.1.0: never change or remake them.

- `cache/`, `store/`, `config.toml` and `test-key` belong together. That store still holds a revoked artifact.
- `site/` was published for the stand-in environment. Its cache has a revocation, the mark of a killed publisher and a
  build claim, and its store has every kind of note.
- `variety/` has an artifact for each platform tag, CPU level and kind of GPU code, and one for a free-threaded Python.

The keys are for these examples alone.
"""

import json
import shutil

import pytest

from released.golden import pinned
from released.site import EXAMPLES, TRUSTED_KEY, contents, copy_store

CACHES = {"cache": 2, "site/cache": 6, "variety/cache": 21}
_DERIVED = ("index", "simple")


def _stored(cache):
    return {name: data for name, data in contents(cache).items() if not name.startswith((".", "pending/"))}


def _listing(site, name):
    """By id. The folder's name is the environment's key, and `verify` checks that it still is."""
    cache, keys = EXAMPLES / name, {"DSPREBUILD_TRUSTED_KEYS": TRUSTED_KEY}
    report = site.json("list", "--cache", cache, **keys)
    rows = [line.split() for line in site.run("list", "--cache", cache).stdout.splitlines()]
    artifacts = {}
    for artifact in report["artifacts"]:
        [manifest] = cache.glob(f"manifests/*/*/{artifact['id']}.json")
        assert manifest.parts[-3] in next(row for row in rows if artifact["id"] in row)
        facts = {field: artifact[field] for field in ("wheel", "hardware", "proof", "signed_by", "trusted")}
        artifacts[artifact["id"]] = {"environment key": manifest.parts[-3], **facts}
    return {"artifacts": artifacts, "revoked": report["revoked"], "unreadable": report["unreadable"]}


@pinned
def test_ids_wheel_names_and_environment_keys(site):
    return {name: _listing(site, name) for name in CACHES}


@pytest.mark.parametrize("name", CACHES)
def test_verify_finds_no_problem(site, name):
    report = site.json("verify", "--cache", shutil.copytree(EXAMPLES / name, site.folder / "example"))
    assert (report["artifacts"], report["problems"], report["notes"]) == (CACHES[name], [], [])


@pytest.mark.parametrize("name", CACHES)
def test_a_copy_and_a_repair_write_the_same_files_as_the_first_release(site, name):
    """Byte for byte, since `verify` compares indexes and pages in that way."""
    example = shutil.copytree(EXAMPLES / name, site.folder / "example")
    site.json("copy", example, "copy")
    copied, original = _stored(site.folder / "copy"), _stored(example)
    # A copy leaves out build claims, and the wheels of revoked artifacts.
    expected = {path: data for path, data in original.items() if path in copied or path.startswith(_DERIVED)}
    assert expected.items() <= copied.items()
    for folder in _DERIVED:
        shutil.rmtree(example / folder)
    site.json("verify", "--repair", "--cache", example)
    assert original.items() <= _stored(example).items()


@pinned
def test_which_artifact_each_node_gets(site):
    def chosen(*flags):
        report = site.report("status", "--python", site.python, "--cache", EXAMPLES / "variety/cache", *flags)
        return {each["node"]: each["hit"] and each["artifact"]["id"] for each in report["json"]["ops"]}

    return {
        "cpu_adam": chosen("--ops", "cpu_adam", "--arch", "8.0", "--cpu", "v1,v2,v3,v4"),
        "fused_adam": chosen("--ops", "fused_adam", "--arch", "5.0;6.1;9.0;12.0", "--cpu", "v3"),
        "fused_adam, old CPU": chosen("--ops", "fused_adam", "--arch", "7.0;8.0;8.6;9.0", "--cpu", "v2"),
        "fused_adam, mixed": chosen("--ops", "fused_adam", "--arch", "7.0;8.0", "--mixed", "--cpu", "v2"),
    }


def test_the_configuration_the_keys_and_a_store_with_a_revoked_artifact(site):
    folder = shutil.copytree(EXAMPLES, site.folder / "examples")
    (folder / "store").chmod(0o755)
    site.variables |= {"DSPREBUILD_CONFIG": folder / "config.toml", "DSPREBUILD_CACHE": None, "DSPREBUILD_STORE": None}
    report = site.json("verify")
    assert (report["artifacts"], report["signatures_checked"]) == (2, True)
    [removal] = site.json("gc", "--this-node")["places"][0]["removals"]
    assert "1c129cb36a9fa16255a3" in removal["what"] and removal["reason"] == "revoked"


@pinned
def test_a_store_serves_a_node_with_no_cache(site):
    copy_store(EXAMPLES / "site/store", site.store)
    answers = site.json("status", "--python", site.python, "--cache", "nowhere")["ops"]
    return {each["op"]: [each["artifact"]["id"], each["source"]] for each in answers}


def test_a_stores_note_of_a_revocation_bars_an_installed_wheel(site):
    note = next(copy_store(EXAMPLES / "site/store", site.store).glob("v1/*/fused_adam/.revoked.json"))
    [revoked] = json.loads(note.read_text())["words"]
    shutil.rmtree(next(note.parent.glob("[!.]*")))
    [packages] = site.environment.glob("lib/*/site-packages")
    shutil.unpack_archive(next(site.cache.glob(f"wheels/*/*{revoked}*.whl")), packages, "zip")
    status = ["status", "--python", site.python, "--cache", "nowhere", "--ops", "fused_adam"]
    assert site.run(*status).returncode == 1
    note.unlink()
    assert site.run(*status).returncode == 0
