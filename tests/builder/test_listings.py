"""`--requirements` reads uv's lock, a pyproject.toml and the pip part of conda's file."""

import sys
from zipfile import ZipFile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsprebuild.errors import UsageError
from dsprebuild.fleet.requirements import read_requirements
from support.processes import run

DEFAULT, TORCHS = "https://index.example/simple", "https://wheels.example/cu126"


def package(name, version, source=f'registry = "{DEFAULT}"', more=""):
    return f'[[package]]\nname = "{name}"\nversion = "{version}"\nsource = {{ {source} }}\n{more}\n'


def on(machine):
    return f"""resolution-markers = ["platform_machine == '{machine}' and sys_platform == 'linux'"]\n"""


NEEDS_TRITON = """dependencies = [{ name = "triton", marker = "platform_machine == 'x86_64'" }]"""
HEAD = 'version = 1\nrevision = 3\nrequires-python = ">=3.10"\n'
LOCK = "".join(
    [
        HEAD,
        package("app", "1.0", 'editable = "."', 'optional-dependencies.train = [{ name = "deepspeed" }]'),
        package("deepspeed", "0.17.6"),
        package("numpy", "2.2.6", more="resolution-markers = [\"python_full_version < '3.11'\"]"),
        package("numpy", "2.3.1", more="resolution-markers = [\"python_full_version >= '3.11'\"]"),
        package("torch", "2.7.1", more=on("aarch64")),
        package("torch", "2.7.1+cu126", f'registry = "{TORCHS}"', on("x86_64") + NEEDS_TRITON),
        package("triton", "3.3.1"),
    ]
)
PROJECT = '[project]\nname = "app"\nversion = "1.0"\ndependencies = ["torch==2.6.0", "numpy==2.1.0", "trl"]\n'
CONDA = "name: sft\nchannels:\n  - conda-forge\ndependencies:\n  - python=3.11\n  - numpy==1.26.4\n"


@pytest.fixture
def read(tmp_path):
    def read(text, python="3.11", machine="x86_64", name="listed"):
        (tmp_path / name).write_bytes(text.encode())
        return read_requirements(tmp_path / name, python, machine)

    return read


@pytest.mark.parametrize("text", [LOCK, "\ufeff" + LOCK.replace("\n", "\r\n"), LOCK + "# x\n" * 400_000], ids=len)
def test_a_lock_gives_the_builds_of_this_python_and_machine(read, text):
    found = read(text)
    assert found.wanted == ("torch==2.7.1+cu126", "deepspeed==0.17.6", "triton==3.3.1")
    assert ("numpy==2.3.1" in found.pins, found.index_options) == (True, (f"--extra-index-url {TORCHS}",))


def test_another_machine_gets_its_own_part_of_the_lock(read):
    found = read(LOCK, "3.10", "aarch64")
    assert (found.pins, found.index_options) == (("deepspeed==0.17.6", "numpy==2.2.6", "torch==2.7.1"), ())


def test_a_commit_in_the_lock_is_kept(read):
    fork = package("deepspeed", "0.18.0", 'git = "https://code.example/ds?branch=dev#0a1b2c"')
    assert read(HEAD + package("torch", "2.6.0") + fork).wanted[1] == "deepspeed @ git+https://code.example/ds@0a1b2c"


def test_the_lock_that_uv_writes_is_read(tmp_path):
    (wheels := tmp_path / "wheels").mkdir()
    for name, version in [("torch", "2.6.0+cpu"), ("deepspeed", "0.16.9")]:
        with ZipFile(wheels / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
    (project := tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "app"\nversion = "1"\ndependencies = ["torch"]\n[dependency-groups]\ntrain = ["deepspeed"]'
    )
    only_ours = ["--offline", "--no-index", "--no-config", "--find-links", "wheels", "--python", sys.executable]
    run(sys.executable, "-m", "uv", "lock", *only_ours, cwd=tmp_path, variables={"UV_FIND_LINKS": "wheels"})
    found = read_requirements(project, "{}.{}".format(*sys.version_info), "x86_64")
    assert found.wanted == ("torch==2.6.0+cpu", "deepspeed==0.16.9")
    assert found.index_options == (f"--find-links {wheels.as_uri()}",)


@pytest.mark.parametrize(
    ("text", "pins"),
    [
        (PROJECT, "numpy==2.1.0 torch==2.6.0"),
        (PROJECT + 'optional-dependencies.a = ["DeepSpeed==0.16.9"]', "deepspeed==0.16.9 numpy==2.1.0 torch==2.6.0"),
        (PROJECT + '[dependency-groups]\na = [{include-group = "b"}]\nb = ["numpy==1.0"]', "numpy==2.1.0 torch==2.6.0"),
        (CONDA + "  - pip:\n    - 'torch==2.6.0'\n    - trl  # any\n  - scipy==1.15.0\n", "torch==2.6.0"),
        ("torch==2.6.0\n-e ./deepspeed-tools\n-e ./Megatron-DeepSpeed\n# was: ./DeepSpeed", "torch==2.6.0"),
    ],
)
def test_the_pins_of_other_files(read, text, pins):
    assert read(text).pins == tuple(pins.split())


@pytest.mark.parametrize(
    ("text", "step"),
    [
        (LOCK.replace(">=3.10", "==3.12.*"), "--python-version"),
        (LOCK.replace("revision = 3", 'conflicts = [[{ extra = "cpu" }, { extra = "gpu" }]]'), "uv export --extra"),
        (HEAD + package("numpy", "2.0"), "uv add torch"),
        (HEAD + package("torch", "2.6.0") + package("deepspeed", "0.16.9", 'editable = "../ds"'), "--python"),
        (HEAD + '[[package]]\nname = "torch"', "uv export"),
        (PROJECT.replace("torch==", "torch>="), "Pin torch with =="),
        (PROJECT + '[tool.uv.sources]\ntorch = { index = "gpu" }', "uv lock"),
        ('[tool.poetry.dependencies]\ntorch = "2.6.0"', "pip freeze"),
        (CONDA + "  - pytorch::pytorch>=2.4", "--python"),
        (CONDA + "  - pytorch-lightning", "`pip:` key"),
        ("# platform: linux-64\npytorch=2.5.1=py3.11_cuda12.4", "--python"),
        ("torch==2.6.0\n-e git+https://code.example/fork@0a1b#egg=deepspeed", "deepspeed==VERSION"),
        ("torch==2.6.0\n# Editable install with no version control (deepspeed==0.16.9)\n-e /src", "deepspeed==VERSION"),
    ],
)
def test_a_refusal_has_a_step_that_suits_the_file(read, text, step):
    with pytest.raises(UsageError) as refusal:
        read(text)
    assert step in refusal.value.fix


VALUES = st.sampled_from(["1", '""', '"\\u0000"', '"-x"', "[]", "[1]", "[{}]", "{}", "{ git = 1 }", '["a b"]'])


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([LOCK, PROJECT]), st.integers(0, 60), VALUES)
def test_any_value_is_read_or_refused(read, text, number, value):
    lines = text.splitlines()
    lines[number % len(lines)] = f"{lines[number % len(lines)].partition(' = ')[0]} = {value}"
    try:
        answer = read("\n".join(lines)).wanted[0]
    except UsageError as error:
        answer = error.fix
    assert answer
