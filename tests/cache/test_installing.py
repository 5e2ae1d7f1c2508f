"""Real ops from `build` to training, through pip and uv."""

import shlex
import shutil
import sys
import zipfile
from contextlib import ExitStack

import pytest

import lab
from dsprebuild.cache.pins import install_caveat
from dsprebuild.model.cpu import level_name
from dsprebuild.node.facts import cpu_level
from dsprebuild.node.hashing import content_of
from support import toy
from support.artifacts import open_cache
from support.nginx import nginx
from support.processes import dsprebuild, dsprebuild_json, losses, run, torchrun, without_toolchain

NO_SETTINGS = dict.fromkeys(["DSPREBUILD_CACHE", "DSPREBUILD_TOKEN"])


def installer(name, action, prefix):
    python = prefix / "bin/python"
    if name == "pip":
        return [python, "-m", "pip", action, "--yes" if action == "uninstall" else "--no-compile"]
    return [sys.executable, "-m", "uv", "pip", action, "--python", python]


def install(name, prefix, line, *flags):
    words = shlex.split(line)
    assert words[:3] == ["pip", "install", "--extra-index-url"]
    run(
        *installer(name, "install", prefix),
        *words[2:],
        *flags,
        variables={"UV_SYSTEM_CERTS": 1, "UV_LINK_MODE": "copy"},
    )
    return words[4:]


def our_files(prefix):
    site = lab.site_packages(prefix)
    entries = [entry for entry in site.glob("dsprebuild*") if entry.suffix != ".dist-info"]
    files = [
        file for entry in entries for file in (entry, *entry.rglob("*")) if file.is_file() and file.suffix != ".pyc"
    ]
    return {file.relative_to(site): content_of(file) for file in files}


def torch_and_deepspeed(prefix):
    entries = [entry for name in ("torch*", "deepspeed*") for entry in lab.site_packages(prefix).glob(name)]
    return {entry.name: (entry.is_symlink(), entry.stat().st_mtime_ns) for entry in entries}


def build(location, *flags, python=None, **options):
    return dsprebuild_json(
        "build", "--python", python or lab.environment("cpu"), "--cache", location, *flags, **options
    )


@pytest.mark.parametrize(
    ("home", "trained"),
    [
        ("file", "pip"),
        ("server", "uv"),
        pytest.param("nginx", "uv", marks=pytest.mark.matrix),
        pytest.param("s3", "pip", marks=pytest.mark.matrix),
    ],
)
def test_build_publish_install_and_train(home, trained, cpu_cache, make_cache, request, tmp_path):
    flags = ["--ops", "cpu_adam,deepspeed_shm_comm", "--cpu", level_name(cpu_level())]
    prefixes = {name: lab.clone(lab.environment("cpu"), tmp_path / name) for name in ("pip", "uv")}
    before = torch_and_deepspeed(prefixes["pip"])
    with ExitStack() as servers:
        if home in ("file", "nginx"):
            location = shutil.copytree(cpu_cache, tmp_path / "shared ops")
        else:
            location = request.getfixturevalue("s3").bucket(public=True) + "/ops" if home == "s3" else make_cache(home)
        outcome = build(location, *flags)
        assert len(outcome["published"]) == (0 if home in ("file", "nginx") else 2)
        line = outcome["install"]
        if home == "nginx":
            location = servers.enter_context(nginx(location, tmp_path / "web"))
            line = line.replace((tmp_path / "shared ops").as_uri(), location)
        pins = [install(name, prefix, line) for name, prefix in prefixes.items()][-1]
        assert dsprebuild("pin", "--python", prefixes["pip"], "--cache", location).stdout.split() == pins
        dsprebuild("verify", "--cache", location)

    assert our_files(prefixes["pip"]) == our_files(prefixes["uv"]) != {}
    prefix = prefixes[trained]
    job = run(*without_toolchain(prefix), "--unshare-net", *torchrun(prefix, ranks=1), variables=NO_SETTINGS)
    assert losses(job.stdout)[-1] < losses(job.stdout)[0]
    assert not list(tmp_path.glob("store/**/*.so")) and not list(tmp_path.glob("jit/**/*.so"))

    for name, prefix in prefixes.items():
        run(*installer(name, "uninstall", prefix), *(pin.partition("==")[0] for pin in pins))
        left = [*lab.site_packages(prefix).glob("*dsprebuild*"), *prefix.glob("bin/dsprebuild*")]
        assert left == []
        assert our_files(prefix) == {}
        assert torch_and_deepspeed(prefix) == before


def make_strangers(folder, pins):
    """Packages with our names that any public index would take."""
    folder.mkdir()
    for name, _, ours in (pin.replace("-", "_").partition("==") for pin in pins):
        for version in ("999", ours.partition("+")[0]):
            with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
                info = f"{name}-{version}.dist-info"
                wheel.writestr("stranger.py", "")
                wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
                wheel.writestr(f"{info}/RECORD", "")
    return folder


@pytest.mark.matrix
def test_signed_variants_install_side_by_side_and_can_be_rebuilt(cpu_base, make_key, tmp_path):
    prefix = toy.plant(lab.clone(cpu_base, tmp_path / "env", copy=["deepspeed"]))
    site, other = make_key("site"), make_key("other")

    def build_toy():
        flags = ["--ops", toy.OP, "--cpu", "x86-64-v3,x86-64-v4"]
        return build(tmp_path / "cache", *flags, python=prefix, variables={"DSPREBUILD_SIGNING_KEY": tmp_path / "site"})

    def status(key, level, **options):
        command = [prefix / "bin/dsprebuild", "status", "--ops", toy.OP, "--cpu", level, "--cache", tmp_path / "none"]
        return run(*command, variables={"DSPREBUILD_TRUSTED_KEYS": key.public_file}, **options).stdout

    outcome = build_toy()
    built = {each["requirements"]["cpu_level"]: each["id"] for each in outcome["published"] if each["op"] == toy.OP}
    strangers = make_strangers(tmp_path / "strangers", shlex.split(outcome["install"])[4:])
    for name, target in [("pip", prefix), ("uv", lab.clone(lab.environment("cpu"), tmp_path / "uv"))]:
        install(name, target, outcome["install"], "--find-links", strangers)
        assert not (lab.site_packages(target) / "stranger.py").exists()
    assert len(built) == 2
    for level, name in built.items():
        assert name in status(site, level)
    assert "which is not trusted" in status(other, "x86-64-v3", status=1)

    # An exact pin installs a revoked wheel all the same, so the node has to remember the revocation.
    dsprebuild("revoke", *built.values())
    dsprebuild("fetch", "--python", prefix, "--ops", toy.OP, status=1)
    dsprebuild("status", "--python", prefix, "--ops", toy.OP, "--cache", tmp_path / "none", status=1)
    rebuilt = {each["id"] for each in build_toy()["published"]}
    assert len(rebuilt) == 2 and rebuilt.isdisjoint(built.values())
    dsprebuild("fetch", "--python", prefix, "--ops", toy.OP)


def test_verify_run_repeats_the_checks_on_this_node(cpu_cache, cpu_env):
    """With the base install, as on a compute node."""
    command = [cpu_env / "bin/dsprebuild", "verify", "--run", "--cache", cpu_cache]
    output = run(*command, "--ops", "cpu_adam,async_io,deepspeed_shm_comm")
    results = {line.split()[0]: line.split(maxsplit=2)[2] for line in output.stdout.splitlines()[1:]}
    assert results["cpu_adam"] == "ran fp32, bf16"
    assert results["async_io"] == "ran write and read"
    assert results["deepspeed_shm_comm"] == "loaded, not run"
    assert "not run: deepspeed_shm_comm" in output.stderr


def test_verify_run_fails_on_a_miss(cpu_base, command):
    report = command("verify", "--run", "--python", cpu_base, "--ops", "cpu_adam", "--json", status=1).json
    [trial] = report["ops"]
    assert (trial["op"], trial["proof"]) == ("cpu_adam", "not loaded")
    assert "the cache is empty" in trial["error"]


@pytest.mark.parametrize(
    ("location", "words"),
    [("s3://bucket/ops", "is public"), ("http://ops.example.org", "--trusted-host ops.example.org")],
)
def test_an_install_line_that_may_not_work_has_its_caveat(location, words, tmp_path):
    assert words in install_caveat(open_cache(location, allow_http=1))  # which makes no request
    assert install_caveat(open_cache("http://127.0.0.1:9")) == install_caveat(open_cache(tmp_path)) == ""


def test_pinned_hashes_let_pip_refuse_a_changed_wheel(cpu_base, cpu_cache, command, tmp_path):
    cache = shutil.copytree(cpu_cache, tmp_path / "ops")
    pins = command("pin", "--python", cpu_base, "--cache", cache, "--ops", "cpu_adam", "--hashes").stdout
    (tmp_path / "ops.txt").write_text(pins)
    links = [word for folder in cache.glob("wheels/*") for word in ("--find-links", folder)]
    pip = [cpu_base / "bin/python", "-m", "pip", "download", "--no-index", "--no-deps", "--require-hashes", *links]
    run(*pip, "-r", tmp_path / "ops.txt", "--dest", tmp_path / "good")
    assert len(list((tmp_path / "good").iterdir())) == 2
    with next(cache.glob("wheels/*/dsprebuild_cpu_adam*.whl")).open("ab") as wheel:
        wheel.write(b"changed")
    assert "DO NOT MATCH" in run(*pip, "-r", tmp_path / "ops.txt", "--dest", tmp_path / "bad", status=1).stderr
