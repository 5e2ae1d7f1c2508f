"""The fleet file, the matrix that it means, and its coverage."""

import sys
import zipfile

import pytest

import lab
from dsprebuild.accelerators.arch import Arch
from dsprebuild.cli.fleet import fleet_status
from dsprebuild.errors import UsageError
from dsprebuild.fleet import matrix
from dsprebuild.fleet.file import NodeType, read_fleet
from dsprebuild.fleet.matrix import coverage_of, jobs_of, lay_out
from dsprebuild.node import finding
from dsprebuild.settings import environment_file
from support import artifacts
from support.processes import dsprebuild, dsprebuild_json
from support.relabelled import relabelled

TRAIN = '[environments.train]\npython = "env/bin/python"\n'
NODE = '[nodes.a]\ncpu = "v3"\n'
MIXED = """
[nodes.a100]
arch = "A100"
cpu = "x86-64-v3"
[nodes.both]
arch = ["7.0", 8.0]
cpu = "x86-64-v4"
glibc = "2.17"
[nodes.h100]
arch = "9.0"
cpu = "v4"
driver = "12.2"
[nodes.b200]
arch = "10.0"
cpu = "v4"
[nodes.login]
cpu = "v3"
"""


@pytest.fixture
def fleet(tmp_path):
    def read(text):
        (tmp_path / "dsprebuild.toml").write_text(text)
        return read_fleet(tmp_path / "dsprebuild.toml")

    return read


@pytest.fixture
def cuda_env(tmp_path, monkeypatch):
    """Stands in for an environment with a CUDA 12.4 torch."""
    environment = artifacts.stand_in_environment(tmp_path / "env")
    (environment.roots["deepspeed"] / "accelerator").mkdir()
    (environment.roots["deepspeed"] / "accelerator/cpu_accelerator.py").write_text("CpuAdamBuilder")
    monkeypatch.setattr(finding, "_probe", lambda *_, **__: environment)


def test_it_reads_what_people_type(fleet, tmp_path):
    text = 'Cache = "ops"\nops = "Fused-Adam, cpu_adam"\n' + TRAIN + MIXED
    text += '[environments.next]\ntorch = "2.14.1"\ndeepspeed = "==0.20.3"\npackages = ["numpy<2"]\nnodes = "h100"\n'
    read = fleet(text)
    train, upgrade = read.environments
    assert (read.cache, train.python) == (f"{tmp_path}/ops", f"{tmp_path}/env/bin/python")
    assert train.nodes[1] == NodeType("both", 4, (Arch(7, 0), Arch(8, 0)), None, (2, 17))
    assert upgrade.requirements == ("torch==2.14.1", "deepspeed==0.20.3", "numpy<2")
    assert ([node.name for node in upgrade.nodes], upgrade.ops) == (["h100"], ("fused_adam", "cpu_adam"))


@pytest.mark.parametrize("arch", ['"NVIDIA H100 80GB HBM3, RTX 6000 Ada"', '["H100 NVL", "RTX 6000 Ada Generation"]'])
def test_gpus_may_be_named_as_nvidia_smi_prints_them(fleet, arch):
    [environment] = fleet(f"{TRAIN}{NODE}arch = {arch}").environments
    assert environment.nodes[0].gpus == (Arch(8, 9), Arch(9, 0))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TRAIN, "[nodes.NAME]"),
        (NODE, "[environments.NAME]"),
        (TRAIN + '[[nodes]]\ncpu = "v3"', "[nodes.NAME]"),
        ("version = 2\n" + TRAIN + NODE, "reads version 1"),
        (TRAIN + NODE + "arch = A100", "line 5"),
        (TRAIN + NODE + 'archs = "8.0"', "[nodes.a]: unknown key 'archs'"),
        (TRAIN + NODE + 'archs = "8.0"', "mean 'arch'?"),
        (TRAIN + NODE + 'arch = "A101"', "[nodes.a], key 'arch': 'A101'"),
        (TRAIN + NODE + "glibc = 2.30", "'glibc' must"),
        (TRAIN + NODE + 'driver = "535.104.05"', "CUDA Version"),
        (TRAIN + '[nodes.a]\ncpu = "v3,v4"', "needs one CPU level"),
        (TRAIN + '[nodes."../a"]\ncpu = "v3"', "is not a name"),
        (TRAIN + 'nodes = ["aa"]\n' + NODE, "no [nodes.aa]"),
        (TRAIN + 'nodes = ["aa"]\n' + NODE, "mean 'a'?"),
        (TRAIN + 'torch = "2.5.1"\n' + NODE, "both 'torch' and 'deepspeed'"),
        (TRAIN + 'torch = ">=2"\ndeepspeed = "0.15.4"\n' + NODE, "one exact version"),
        (TRAIN + 'torch = "2.5.1"\ndeepspeed = "0.15.4"\npackages = ["--pre"]\n' + NODE, "list of requirements"),
        ("ops = []\n" + TRAIN + NODE, "'ops' is empty"),
        ("ops = true\n" + TRAIN + NODE, "'ops' must"),
    ],
)
def test_a_mistake_is_named_with_its_place(fleet, text, words):
    with pytest.raises(UsageError, match=r"dsprebuild\.toml") as error:
        fleet(text)
    assert words in str(error.value)


def test_the_matrix_is_a_build_for_each_accelerator_less_what_cuda_cannot_build(fleet, cuda_env):
    cells, [gap] = lay_out(fleet(TRAIN + MIXED), None, may_install=False)
    assert gap.node == "b200" and "needs CUDA 12.8" in gap.reason
    assert {job.name: list(map(str, job.request.targets)) for job in jobs_of(cells, "auto", None)} == {
        "train-cuda": [
            "GPU 8.0 on x86-64-v3",
            *(f"GPU {gpus} on x86-64-v4" for gpus in ("7.0", "8.0", "7.0;8.0", "9.0")),
        ],
        "train-cpu": ["x86-64-v3"],
    }


def test_an_op_that_no_environment_has_is_a_mistake(fleet, cuda_env):
    with pytest.raises(UsageError, match="Did you mean 'fused_adam'"):
        lay_out(fleet('ops = "fused_adan"\n' + TRAIN + MIXED), None, may_install=False)


def test_what_would_fail_jobs_without_leaving_a_hole_is_said(fleet, tmp_path):
    relabelled(tmp_path, "'12.4'", "None")
    train = f'{TRAIN}{NODE}arch = "A100"\n'
    said = dsprebuild("status", "--fleet", fleet(f'ops = "cpu_adam"\n{train}').file, status=1).stderr
    for words in ("CPU-only torch", "loads deepspeed_shm_comm", "dsprebuild build --fleet"):
        assert words in said
    idle = fleet(f'ops = "fused_lamb"\n{train}').file
    assert "listed ops" in dsprebuild("status", "--fleet", idle, status=1).stderr


def test_a_hole_by_glibc_asks_for_the_managed_toolchain(fleet, cuda_env, tmp_path, capsys):
    artifacts.publish(artifacts.open_cache(tmp_path / "cache"), tmp_path, symbols={"GLIBC": (2, 36)})
    file = fleet(f'ops = "fused_adam"\n{TRAIN}{NODE}arch = "8.0"\nglibc = "2.28"\n').file
    assert not fleet_status(file, {"cache": None}, as_json=False)
    assert f"build --fleet {file} --toolchain managed" in capsys.readouterr().err


def test_the_command_that_fills_a_hole_names_the_cache_that_was_checked(fleet, cuda_env, tmp_path, capsys):
    file = fleet(f'ops = "fused_adam"\n{TRAIN}{NODE}arch = "8.0"\n').file
    assert not fleet_status(file, {"cache": f"{tmp_path}/other"}, as_json=False)
    assert f"build --fleet {file} --cache {tmp_path}/other\n" in capsys.readouterr().err


def test_coverage_goes_by_each_types_gpus_driver_and_glibc(fleet, cuda_env, tmp_path):
    cache = artifacts.open_cache(tmp_path / "cache")
    artifacts.publish(cache, tmp_path, "fused_adam", arch="7.0;8.0+PTX", symbols={"GLIBC": (2, 27)})
    cells, _ = lay_out(fleet('ops = "fused_adam"\n' + TRAIN + MIXED), None, may_install=False)
    reasons = {cell.node.name: answer.reason for cell in cells for answer in coverage_of(cell)}
    assert reasons["a100"] == ""
    assert "needs GLIBC_2.27" in reasons["both"] and "needs a CUDA 12.4 driver" in reasons["h100"]


def test_a_mixed_node_has_a_hole_until_a_job_on_each_of_its_gpus_is_served(fleet, cuda_env, tmp_path):
    cache = artifacts.open_cache(tmp_path / "cache")
    [cell], _ = lay_out(fleet(f'ops = "fused_adam"\n{TRAIN}{NODE}arch = "7.0;8.0"'), None, may_install=False)
    artifacts.publish(cache, tmp_path, "fused_adam", arch="7.0;8.0", mixed=True)
    [answer] = coverage_of(cell)
    assert "lacks newer GPUs' features" in answer.reason
    artifacts.publish(cache, tmp_path, "fused_adam", arch="8.0")
    [answer] = coverage_of(cell)
    assert answer.artifact.manifest.provenance.mixed


def test_a_missing_environment_is_a_hole_and_flags_do_not_mix_with_the_file(fleet):
    file = fleet(TRAIN + NODE).file
    status = dsprebuild("status", "--fleet", file, status=1)
    assert status.stdout.splitlines()[1].split() == ["train", "a", "-", "-", "all"] and "Cannot run" in status.stderr
    assert "Cannot run" in dsprebuild("build", "--fleet", file, status=1).stderr
    assert "--arch does not go" in dsprebuild("build", "--fleet", file, "--arch", "8.0", status=2).stderr


def test_an_environment_that_is_named_by_its_versions_has_our_own_settings(fleet, cuda_env, tmp_path, monkeypatch):
    (file := environment_file(tmp_path / "own")).parent.mkdir(parents=True)
    file.write_text('signing_key = "site"')
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "own"))
    monkeypatch.setattr(matrix, "install_described", lambda *_, **__: tmp_path / "env")
    described = '[environments.next]\ntorch = "2.5.1"\ndeepspeed = "0.15.4"\n'
    cells, _ = lay_out(fleet(TRAIN + described + NODE), None, may_install=True)
    assert {cell.name: cell.settings.signing_key for cell in cells} == {"train": None, "next": file.with_name("site")}


def pointer_wheel(folder, name, prefix):
    """Stands in for a download of gigabytes: it puts an existing environment on the path."""
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.pth", str(lab.site_packages(prefix)))
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")


@pytest.mark.matrix
def test_versions_are_installed_by_build_once_and_a_failed_install_is_tried_again(fleet, site, tmp_path):
    pip = {"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}
    variables = {**pip, "DSPREBUILD_BUILD_DIR": tmp_path / "build", "DSPREBUILD_CACHE": None}
    site.publish("cpu_adam", cpu=3)
    wanted = f'[environments.next]\npython = "{site.env}/bin/python"\ntorch = "1.0"\ndeepspeed = "1.0"\n'
    flags = ["--fleet", fleet(f'cache = "{site.cache}"\nops = "cpu_adam"\n{wanted}{NODE}').file]
    assert "not installed" in dsprebuild("status", *flags, variables=variables, status=1).stderr
    assert "torch==1.0" in dsprebuild("build", *flags, variables=variables, status=1).stderr

    for name in ("torch", "deepspeed", "setuptools"):
        pointer_wheel(tmp_path, name, site.env)
    assert "Installing torch==1.0 and deepspeed==1.0" in dsprebuild("build", *flags, variables=variables).stderr
    assert "Installing" not in dsprebuild("build", *flags, variables=variables).stderr
    [cell] = dsprebuild_json("status", *flags, variables=variables)["cells"]
    assert cell["python"].startswith(f"{tmp_path}/build/") and cell["ops"][0]["hit"]
