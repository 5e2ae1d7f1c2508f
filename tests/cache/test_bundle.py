"""A bundle from `copy --bundle` to a job, with the network really absent."""

import json
import os
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import lab
from dsprebuild.bundle.label import Label
from dsprebuild.cache.publisher import Publisher
from dsprebuild.model.providers import kind_of
from dsprebuild.model.trust import signatures_on
from dsprebuild.node.finding import find_environment
from dsprebuild.node.hashing import content_of
from released.stand_in import make_environment
from support.artifacts import SOURCE, SOURCE_TEXT, listed_in, open_cache, publish
from support.processes import dsprebuild, losses, run, torchrun, without_toolchain

NO_SETTINGS = {"DSPREBUILD_CACHE": None}


def offline(*command, **options):
    """Run in a network namespace that has nothing but loopback."""
    return run("bwrap", "--dev-bind", "/", "/", "--unshare-net", *command, variables=NO_SETTINGS, **options)


def far_environment(prefix, version):
    """Stand-ins for torch, DeepSpeed and Triton in an environment that has nothing else, not even pip."""
    lab.uv("venv", "--python", lab.interpreter(version), prefix)
    (nothing := prefix / "nothing").mkdir()
    site = lab.site_packages(prefix)
    shutil.copytree(lab.site_packages(make_environment(prefix / "stand-in", nothing)), site, dirs_exist_ok=True)
    for name in ("__init__.py", "backends/nvidia/driver.c", "backends/nvidia/include/cuda.h", SOURCE):
        (site / "triton" / name).parent.mkdir(parents=True, exist_ok=True)
        (site / "triton" / name).write_bytes(SOURCE_TEXT if name == SOURCE else b"__version__ = '3.1.0'")
    for name in ("torch-2.5.1", "deepspeed-0.15.4", "triton-3.1.0"):
        (site / f"{name}.dist-info").mkdir()
        (site / f"{name}.dist-info/METADATA").write_text("Name: {}\nVersion: {}\n".format(*name.split("-")))
    return prefix


def publish_for(prefix, cache, op, **traits):
    environment = find_environment(str(prefix)).stack(kind_of(op).name)
    return publish(open_cache(cache), cache.parent / "made", op, stack=environment, **traits)


def ours_in(prefix):
    return sorted(entry.name.partition("-")[0] for entry in lab.site_packages(prefix).glob("dsprebuild*.dist-info"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a cache, and a bundle of it for Python 3.8."""
    folder = tmp_path_factory.mktemp("bundle")
    outside = far_environment(folder / "outside", "3.8")
    for op, traits in [("fused_adam", {"arch": "7.0"}), ("fused_adam", {"arch": "8.0"}), ("cpu_adam", {"cpu": 1})]:
        publish_for(outside, folder / "cache", op, **traits)
    publish_for(outside, folder / "cache", "triton_helper", version="3.1.0")
    output = dsprebuild("copy", folder / "cache", folder / "usb", "--bundle", "--python", outside)
    assert f"python {folder}/usb/install.py" in output.stdout
    assert "would fail: async_io" in output.stderr
    return folder


@pytest.fixture
def bundle(made, tmp_path):
    """Inside, the disk is mounted somewhere else."""
    return shutil.copytree(made / "usb", tmp_path / "my disk")


@pytest.fixture
def inside(tmp_path):
    return far_environment(tmp_path / "inside", "3.8")


def install(prefix, bundle, *flags, **options):
    process = offline(prefix / "bin/python", bundle / "install.py", *flags, **options)
    assert "Traceback" not in process.stderr
    return process


def test_a_real_job_trains_where_there_was_nothing_of_ours_and_no_network(cpu_base, cpu_cache, tmp_path):
    dsprebuild("copy", cpu_cache, tmp_path / "usb", "--bundle", "--python", cpu_base)
    prefix = lab.clone(cpu_base, tmp_path / "inside")
    install(prefix, tmp_path / "usb")
    shutil.rmtree(tmp_path / "usb")
    job = run(*without_toolchain(prefix), "--unshare-net", *torchrun(prefix, ranks=1), variables=NO_SETTINGS)
    assert losses(job.stdout)[-1] < losses(job.stdout)[0]
    assert not list(tmp_path.glob("jit/**/*.so"))


@pytest.mark.matrix
def test_an_old_python_with_no_pip_gets_the_ops_then_an_update_and_can_undo_it(bundle, inside, command):
    install(inside, bundle)
    status = [inside / "bin/dsprebuild", "status", "--arch", "7.0;8.0", "--json"]
    assert {each["source"] for each in json.loads(offline(*status).stdout)["ops"]} == {"installed wheel"}
    offline(inside / "bin/python", "-c", "import cryptography.hazmat.primitives.asymmetric.ed25519, tomli")
    assert len(ours_in(inside)) == 5 and not (lab.site_packages(inside) / "pip").exists()

    [volta] = [each for each in listed_in(open_cache(bundle)) if "sm70" in each.wheel.project]
    command("revoke", volta.artifact.id, "--cache", bundle)
    output = install(inside, bundle).stdout
    assert "Removed 1 op wheel" in output and len(ours_in(inside)) == 4
    offline("sh", "-c", output.splitlines()[-1])
    assert ours_in(inside) == []


def test_a_sites_wheel_of_another_release_stays(bundle, inside):
    (site := lab.site_packages(inside) / "dsprebuild-0.0.1+site.1.ops.dist-info").mkdir()
    (site / "METADATA").write_text("Name: dsprebuild\nVersion: 0.0.1+site.1.ops\n")
    undo = install(inside, bundle).stdout.partition("To undo this:")[2].splitlines()[1].split()
    assert site.exists() and ours_in(inside).count("dsprebuild") == 1
    assert "uninstall" in undo and "dsprebuild" not in undo


def test_pins_cover_tritons_helper_too(made, any_cache, command):
    command("copy", made / "cache", any_cache)
    hook = next(made.glob("usb/bundle/dsprebuild-*.whl"))
    Publisher(any_cache).publish_hook(hook)
    pins = command("pin", "--python", made / "outside", "--cache", any_cache, "--urls").stdout.split()
    [helper] = [pin for pin in pins if pin.startswith("dsprebuild2-triton-helper")]
    assert len(pins) == 5 and f"@{any_cache.storage.url}/v2/wheels/" in helper


def test_a_fleet_keeps_tritons_helper_too(made, listable_cache, command, tmp_path):
    command("copy", made / "cache", listable_cache)
    fleet = f'[environments.far]\npython = "{made}/outside"\n[nodes.a100]\narch = "8.0"\ncpu = "v3"'
    (tmp_path / "fleet.toml").write_text(fleet)
    command("gc", "--cache", listable_cache, "--keep-fleet", tmp_path / "fleet.toml", "--older-than", "0s", "--delete")
    assert sorted(each.artifact.op for each in listed_in(listable_cache)) == ["cpu_adam", "fused_adam", "triton_helper"]


def test_the_requirements_run_on_an_old_glibc(bundle):
    platforms = [wheel.stem.split("-")[-1] for wheel in bundle.glob("bundle/*.whl")]
    assert all(re.search(r"^any$|manylinux(1|2010|2014|_2_17)_", platform) for platform in platforms)
    assert set(platforms) != {"any"}


def test_ops_for_another_deepspeed_change_nothing_and_name_what_to_run_outside(made, bundle, inside):
    (lab.site_packages(inside) / "deepspeed" / SOURCE).write_text("// the next release")
    (lab.site_packages(inside) / "deepspeed/git_version_info_installed.py").write_text("version='0.16.0'")
    message = install(inside, bundle, "--arch", "9.0", status=1).stderr
    assert re.search("0.15.4.*0.16.0", message) and ours_in(inside) == []
    describe, build, copy = (shlex.split(line) for line in message.splitlines()[-3:])
    assert describe[2:] == ["torch==2.5.1", "deepspeed==0.15.4", "triton==3.1.0", ">", "far.txt"]
    assert build[:6] == ["dsprebuild", "build", "--ops", "cpu_adam,fused_adam,triton_helper", "--arch", "9.0"]
    assert (
        shlex.join(build[-8:]) == f"--cache {made}/cache --requirements far.txt --python-version 3.8 --machine x86_64"
    )
    assert copy[:5] == ["dsprebuild", "copy", str(made / "cache"), str(made / "usb"), "--bundle"]


def test_ops_for_other_gpus_are_refused(bundle, inside):
    assert "on arch 9.0" in install(inside, bundle, "--arch", "9.0", status=1).stderr
    assert ours_in(inside) == []


def test_keys_that_the_inside_trusts_are_honoured(bundle, inside, make_key):
    (inside / "etc/dsprebuild").mkdir(parents=True)
    (inside / "etc/dsprebuild/config.toml").write_text(f'trusted_keys = ["{make_key("site").public_file}"]')
    assert "not signed" in install(inside, bundle, status=1).stderr
    assert ours_in(inside) == []


def test_with_keys_an_installer_that_was_changed_after_signing_is_refused(
    bundle, inside, make_key, command, monkeypatch
):
    key, label = make_key("site"), Label.read(bundle)
    command("sign", "--cache", bundle, "--signing-key", key.public_file.removesuffix(".pub"))
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", key.public_file)
    label = label._replace(signatures=signatures_on(label.signed.message, key.private))
    (bundle / "bundle/bundle.json").write_bytes(label.dump())
    command("verify", "--cache", bundle)

    for file in (bundle / "install.py", bundle / "bundle/click-99-py3-none-any.whl"):
        changed = shutil.copytree(bundle, bundle.with_name(file.name))
        (changed / file.relative_to(bundle)).write_text("import os")
        assert file.name in command("verify", "--cache", changed, status=1).stdout

    for gone in ("bundle/bundle.json", "bundle"):
        changed = shutil.copytree(bundle, bundle.with_name(f"without-{Path(gone).name}"))
        run("rm", "-r", changed / gone)
        assert "bundle.json" in command("verify", "--cache", changed, status=1).stdout

    with zipfile.ZipFile(hook := next(bundle.glob("bundle/dsprebuild-*.whl")), "a") as wheel:
        wheel.writestr("start.pth", "import os")
    label = label._replace(wheels=label.wheels | {hook.name: content_of(hook).sha256})
    (bundle / "bundle/bundle.json").write_bytes(label.dump())
    assert "changed after" in install(inside, bundle, status=1).stderr
    assert ours_in(inside) == []


@pytest.mark.matrix
def test_a_bundle_that_was_made_with_a_trusted_key_installs(made, inside, make_key, command, tmp_path, monkeypatch):
    key, cache = make_key("site"), shutil.copytree(made / "cache", tmp_path / "ops")
    monkeypatch.setenv("DSPREBUILD_SIGNING_KEY", key.public_file.removesuffix(".pub"))
    command("sign", "--cache", cache)
    monkeypatch.setenv("DSPREBUILD_TRUSTED_KEYS", key.public_file)
    command("copy", cache, tmp_path / "usb", "--bundle", "--python", made / "outside")
    install(inside, tmp_path / "usb")
    assert len(ours_in(inside)) == 5


@pytest.mark.parametrize("wheel", ["bundle/click-*.whl", "wheels/*/dsprebuild_cpu_adam*.whl"])
def test_a_disk_that_was_pulled_too_early_installs_nothing(bundle, inside, wheel):
    next(bundle.glob(wheel)).write_bytes(b"PK")
    assert re.search("is damaged|is truncated", install(inside, bundle, status=1).stderr)
    assert ours_in(inside) == []


def test_another_python_is_told_so(bundle):
    assert "for Python 3.8" in run(sys.executable, bundle / "install.py", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [(["--arch", "9.0"], "--ops fused_adam --arch '9.0'"), (["--ops", "quantizer,async_io"], "async_io,quantizer")],
)
def test_no_bundle_is_made_of_a_cache_that_lacks_an_op(made, tmp_path, command, flags, wanted):
    output = command(
        "copy", made / "cache", tmp_path / "usb", "--bundle", "--python", made / "outside", *flags, status=1
    )
    assert wanted in output.stderr.splitlines()[-1] and not (tmp_path / "usb").exists()


def test_the_users_own_files_are_never_replaced(made, tmp_path, command):
    (tmp_path / "install.py").write_text("mine")
    output = command("copy", made / "cache", tmp_path, "--bundle", "--python", made / "outside", status=2)
    assert "no part of" in output.stderr and (tmp_path / "install.py").read_text() == "mine"


@pytest.mark.parametrize("flags", [["s3://bucket/ops", "--bundle"], ["usb", "--arch", "8.0"]])
def test_flags_that_do_not_go_together_are_refused(command, flags):
    command("copy", "/nowhere", *flags, status=2)


@pytest.mark.matrix
def test_the_commands_that_it_prints_inside_cure_it_from_a_description(cpu_base, cpu_cache, tmp_path):
    cache = shutil.copytree(cpu_cache, tmp_path / "ops")
    dsprebuild("copy", cache, tmp_path / "usb", "--bundle", "--python", cpu_base)
    prefix = lab.clone(cpu_base, tmp_path / "inside")
    commands = install(prefix, tmp_path / "usb", "--ops", "cpu_lion", status=1).stderr.splitlines()[-3:]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run("sh", "-ec", "\n".join(commands), variables={"PATH": path}, cwd=tmp_path)
    assert "cpu_lion" in install(prefix, tmp_path / "usb").stdout
    assert "ran fp32" in offline(prefix / "bin/dsprebuild", "verify", "--run", "--ops", "cpu_lion").stdout


@pytest.mark.matrix
def test_a_bundle_for_another_type_of_machine_has_that_machines_wheels(tmp_path):
    """This host cannot run that environment's Python, of which there is just the start."""
    prefix = far_environment(tmp_path / "arm", "3.11")
    module = next(lab.site_packages(prefix).glob("torch/_C.*"))
    module.rename(module.with_name(module.name.replace("x86_64", "aarch64")))
    header = (prefix / "bin/python").read_bytes()[:64]
    (prefix / "bin/python").unlink()
    (prefix / "bin/python").write_bytes(header[:18] + (183).to_bytes(2, "little") + header[20:])
    publish_for(prefix, tmp_path / "ops", "fused_adam", arch="9.0")
    dsprebuild("copy", tmp_path / "ops", tmp_path / "usb", "--bundle", "--python", prefix)
    [binary] = (tmp_path / "usb/bundle").glob("cryptography-*.whl")
    assert "aarch64" in binary.name
    assert "on aarch64" in run(lab.interpreter("3.11"), tmp_path / "usb/install.py", status=1).stderr


def test_the_installer_imports_nothing_that_lies_beside_it(bundle, inside):
    for name in (*sys.stdlib_module_names, "pip", "torch", "deepspeed"):
        (bundle / f"{name}.py").write_text("raise SystemExit(77)")
    offline(inside / "bin/python", "install.py", cwd=bundle)
    assert "dsprebuild" in ours_in(inside)
