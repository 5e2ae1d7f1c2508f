"""The toy package's way into another environment, and out of it after an upgrade of torch."""

import shlex
import shutil
import sys
from contextlib import contextmanager

import pytest
import requests

import lab
from dsprebuild_server.home import Query, read_coverage
from support import packages
from support.artifacts import open_cache
from support.index import add_wheel
from support.processes import dsprebuild, dsprebuild_json, run
from support.server import serving


@pytest.fixture
def prefix(tmp_path):
    return lab.clone(lab.environment("cu124"), tmp_path / "env")


def releases(prefix):
    return {each.name for each in lab.site_packages(prefix).glob("*.dist-info")}


@contextmanager
def another_torch(prefix, folder):
    """Let installers see an older torch, and yield a folder from which they could get the real one's version."""
    info, version = lab.site_packages(prefix) / "torch-2.5.1.dist-info", "2.4.0"
    add_wheel(folder, "torch", "2.5.1", {})
    info.rename(folder / "aside")
    (older := info.with_name(f"torch-{version}.dist-info")).mkdir()
    (older / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
    yield folder / "torch"
    shutil.rmtree(older)
    (folder / "aside").rename(info)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_an_installer_takes_it_from_the_server_and_it_runs_with_no_compiler(installer, toy_site, prefix, tmp_path):
    before, python = releases(prefix), prefix / "bin/python"
    program = [python, "-m", "pip"] if installer == "pip" else [sys.executable, "-m", "uv", "--no-cache", "pip"]
    with serving(toy_site / "cache") as url:
        pins = dsprebuild("pin", "--python", prefix, "--cache", url, "--package", "toy-kernels", "--arch", "A10").stdout
        (tmp_path / "pins.txt").write_text(pins)
        options = ["--python", python] if installer == "uv" else []
        install = [*program, "install", *options, "--index-url", f"{url}/simple", "-r", tmp_path / "pins.txt"]
        with another_torch(prefix, tmp_path / "links") as links:
            run(*install, "--dry-run", "--find-links", links, status=1)
        run(*install)
        [section] = read_coverage(open_cache(toy_site / "cache"), (), Query()).sections
        assert section.requirements in requests.get(url, timeout=60).text
        pin, option = requests.get(f"{url}/{section.requirements}", timeout=60).text.splitlines()
        assert pin.startswith(f"toy-kernels@{url}/v3/") and option in pins.splitlines()
    assert [name.partition("+")[0] for name in releases(prefix) ^ before] == ["toy_kernels-1.2"]
    assert packages.toy_answers(prefix) == {"scaled": 6, "int": "int", "standard": 201703, "major": 0}
    [row] = dsprebuild_json("status", "--python", prefix, "--package", "toy-kernels", "--arch", "9.0")["ops"]
    assert row["source"] == "installed wheel"


def test_nothing_is_pinned_for_another_torch_or_gpu(toy_site, cpu_base):
    wanted = ["pin", "--cache", toy_site / "cache", "--package", "toy-kernels", "--python"]
    assert dsprebuild(*wanted, cpu_base, status=1).stdout == ""
    assert dsprebuild(*wanted, lab.environment("cu124"), "--arch", "7.5", status=1).stdout == ""


def test_after_an_upgrade_of_torch_it_is_named_and_replaced(toy_site, prefix, cpu_base, toolchains, tmp_path):
    shutil.copytree(toy_site / "cache", tmp_path / "cache")
    assert (
        dsprebuild_json("fix", "--python", prefix, "--package", "toy-kernels", "--arch", "9.0", "--yes")["published"]
        == []
    )
    upgraded = lab.clone(cpu_base, tmp_path / "upgraded", without=["deepspeed"])
    for folder in lab.site_packages(prefix).glob("toy_kernels*"):
        shutil.copytree(folder, lab.site_packages(upgraded) / folder.name)

    def rows(status):
        found = dsprebuild_json("status", "--python", upgraded, status=status)["ops"]
        return [row for row in found if row["op"] == "package_toy_kernels"]

    [row] = rows(1)
    findings = dsprebuild_json("doctor", "--python", upgraded, status=1)["findings"]
    assert not row["hit"] and [each["level"] for each in findings if each["topic"] == "packages"] == ["problem"]
    before = releases(upgraded)
    dsprebuild(*shlex.split(row["cure"].splitlines()[-1])[1:], "--yes")
    assert [row["hit"] for row in rows(None)] == [True] and packages.toy_answers(upgraded)["scaled"] == 6
    assert {name.partition("+")[0] for name in releases(upgraded) ^ before} == {"toy_kernels-1.2"}


def test_a_package_that_only_a_log_names_is_built_once_the_user_confirms(cpu_base, toolchains, tmp_path):
    prefix, links = lab.clone(cpu_base, tmp_path / "env"), packages.toy_sdist(tmp_path / "links").parent
    (log := tmp_path / "job.out").write_text(
        "  Downloading toy_kernels-1.2.tar.gz (9 kB)\n"
        "  Building wheel for toy_kernels (setup.py) ... error\n"
        "  error: subprocess-exited-with-error\n"
        "      OSError: CUDA_HOME environment variable is not set. Please set it to your CUDA install root.\n"
    )
    before, variables = releases(prefix), {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": links}
    command = shlex.split(dsprebuild_json("doctor", "--log", log, "--python", prefix, status=None)["command"])[1:]
    dsprebuild(*command, "--yes", status=2, variables=variables)
    dsprebuild(*command, input="n\n", status=1, variables=variables)
    assert releases(prefix) == before and not any(tmp_path.glob("build/v3-*"))
    assert dsprebuild_json(*command, input="y\n", variables=variables)["packages"] == ["toy-kernels==1.2"]
    assert packages.toy_answers(prefix)["scaled"] == 6
    pip = [prefix / "bin/python", "-m", "pip"]
    [frozen] = [line for line in run(*pip, "freeze").stdout.splitlines() if line.startswith("Toy_Kernels")]
    run(*pip, "download", "--no-deps", "--no-index", "--dest", tmp_path / "again", frozen)
    dsprebuild("fix", "--undo", "--yes", "--python", prefix)
    assert releases(prefix) == before


@pytest.mark.matrix
def test_a_bundle_installs_it_with_no_network(toy_site, prefix, tmp_path):
    dsprebuild(
        "copy",
        toy_site / "cache",
        tmp_path / "bundle",
        "--bundle",
        "--python",
        prefix,
        "--package",
        "toy-kernels",
        "--arch",
        "9.0",
    )
    run("unshare", "--net", prefix / "bin/python", tmp_path / "bundle/install.py")
    assert packages.toy_answers(prefix)["scaled"] == 6
