"""The manual's recipe for a uv project, run by real uv. torch and DeepSpeed are stand-ins in wheels."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import lab
from dsprebuild.builder.packing import pack, pack_artifact, pack_own_wheel
from dsprebuild.cache.publisher import Publisher, describe_wheel
from dsprebuild.load.store import content_of
from dsprebuild.model.manifest import Artifact
from dsprebuild.model.wheel import Record
from dsprebuild.node.finding import find_environment
from released.site import contents
from released.stand_in import make_environment
from support.artifacts import SOURCE, make_artifact, open_cache
from support.processes import run
from support.server import serving

PROJECT = """
[project]
name = "train"
version = "1"
requires-python = ">=3.11"
dependencies = ["torch", "deepspeed"]

[tool.uv.sources]
torch = { path = "../torch-2.5.1-py3-none-any.whl" }
deepspeed = { path = "../deepspeed-0.15.4-py3-none-any.whl" }
"""


def recipes():
    page = (lab.CHECKOUT / "docs/how-to/install-with-pip-or-uv.md").read_text()
    return re.findall(r"(?s)```sh\n(.*?)```", page.split("## In a uv project")[1])


def publish_for(prefix, cache, folder):
    environment = find_environment(str(prefix))
    manifest = make_artifact("cpu_adam", stack=environment.stack("deepspeed")).manifest
    inputs = {SOURCE: content_of(environment.roots["deepspeed"] / SOURCE).sha256}
    artifact = Artifact.of(manifest._replace(identity=manifest.identity._replace(inputs=inputs)))
    (folder / "cpu_adam.so").write_bytes(b"binary")
    wheel = pack_artifact(artifact, folder, folder)
    Publisher(cache).publish(Record(artifact, describe_wheel(wheel)), wheel)
    return artifact


@pytest.mark.matrix
def test_the_ops_outlast_uv_sync_and_an_upgrade_replaces_them(tmp_path):
    (project := tmp_path / "project").mkdir()
    files = contents(lab.site_packages(make_environment(tmp_path / "stand-in", project)))
    for name, version in [("torch", "2.5.1"), ("deepspeed", "0.15.4"), ("deepspeed", "0.16.0")]:
        ours = {path: data for path, data in files.items() if path.startswith(name)}
        ours |= {f"deepspeed/{SOURCE}": version.encode()} if name == "deepspeed" else {}
        pack(tmp_path / f"{name}-{version}-py3-none-any.whl", ours)
    (project / "pyproject.toml").write_text(PROJECT)
    Publisher(cache := open_cache(tmp_path / "cache")).prepare()
    Publisher(cache).publish_hook(pack_own_wheel(tmp_path))

    def shell(script):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = {"PATH": path, "UV_SYSTEM_CERTS": 1, "UV_PYTHON": lab.interpreter("3.11"), "VIRTUAL_ENV": None}
        return run("sh", "-ec", script.replace("https://ops.example.org", url), variables=variables, cwd=project)

    def installed():
        return [folder.name for folder in lab.site_packages(project / ".venv").glob("dsprebuild_ops/*/*")]

    add, remove = recipes()
    with serving(tmp_path / "cache") as url:
        shell("uv sync")
        before = publish_for(project / ".venv", cache, tmp_path)
        shell(add)
        shutil.rmtree(project / ".venv")
        shell("uv sync")
        assert installed() == [before.id]

        shell("uv add ../deepspeed-0.16.0-py3-none-any.whl")
        after = publish_for(project / ".venv", cache, tmp_path)
        shell(f"{remove}{add}uv sync")
    assert installed() == [after.id] and before.project not in (project / "pyproject.toml").read_text()
    assert "in the installed wheel" in shell(".venv/bin/dsprebuild status --ops cpu_adam").stdout
